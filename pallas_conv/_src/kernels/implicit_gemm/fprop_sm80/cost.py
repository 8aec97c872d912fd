"""Estimates the cycles of the forward kernel on `mma.sync`."""

import functools
import math

from pallas_conv._src.blocks.matrix import MATRIX_ROWS
from pallas_conv._src.blocks.output import Staging
from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.kernels import cost, cost_sm80, prologues, sinks
from pallas_conv._src.kernels.implicit_gemm import fprop_split_k, geometry
from pallas_conv._src.kernels.implicit_gemm.fprop_sm80 import tiles
from pallas_conv._src.kernels.implicit_gemm.geometry import SMEM_ORDER, Halo
from pallas_conv._src.kernels.resources_sm80 import Allocation
from pallas_conv._src.kernels.taps import phase_count
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import round_up


def min_cycles(spec: Spec, config: tiles.Config) -> float:
    launched = fprop_split_k.launched(spec, config)
    return cost_sm80.min_cycles(launched, _work(launched, config))


def cycles(spec: Spec, config: tiles.Config, allocation: Allocation) -> float:
    launched = fprop_split_k.launched(spec, config)
    problem, epilogue, work = launched.problem, launched.epilogue, _work(launched, config)
    work = work.plus(work.steps * prologues.instructions(spec, allocation.stages.boxes[:1]))
    subtile = config.subtile_block, SMEM_ORDER, problem.out_dtype
    moved = Staging.of(*subtile, epilogue, swizzled=True, row_multiple=MATRIX_ROWS).results
    moved += moved[:1] * cost.tiles_read(epilogue, config.images)
    run = cost_sm80.run_length(problem.features, config.features, config.columns)
    total = cost_sm80.cycles(launched, work, allocation, moved * config.epilogue_subtiles, run)
    if geometry.features_lead(problem) and not problem.mirrored:  # XLA transposes the weights first
        total += cost.pass_cycles(spec, 0)
    return total + sinks.cycles(spec, config.y_block) + fprop_split_k.finish_cycles(spec, config)


def _work(spec: Spec, config: tiles.Config) -> cost_sm80.Work:
    shape = config.features, config.images, config.rows, config.columns, config.tile_k
    return _work_of(spec, shape, config.halo, config.tap_rows, config.split_k)


@functools.lru_cache(maxsize=4096)
def _work_of(
    spec: Spec, shape: tuple[int, int, int, int, int], halo: Halo, tap_rows: int, split_k: int
) -> cost_sm80.Work:
    """Counts a tile's work. It is cached, since stages and subtiles make no difference to it."""
    config = tiles.Config(*shape, halo, split_k=split_k, tap_rows=tap_rows)
    problem, coef = spec.problem, spec.coefficients[cost.Sm80]
    taps = config.boxes(problem).taps / phase_count(problem)
    depth = geometry.split_steps(problem, config) * config.tile_k * taps
    conflicts = 1.0
    if halo == Halo.ROWS_AND_COLUMNS:
        conflicts = tiles.bank_conflicts(config.images * config.columns)
    count, steps = math.prod(tiles.grid(problem, config)), math.prod(tiles.steps(problem, config))
    product = config.pixels, config.features, depth

    outputs = round_up(config.pixels, MATRIX_ROWS) * config.features // THREADS
    finish = coef.gemm_finish * outputs * sinks.instructions(spec, config.y_block)
    finish *= cost.unrolling_penalty(spec.epilogue, outputs)
    finish += coef.stat * spec.epilogue.stat_count * config.features
    return cost_sm80.products(spec, count, steps, product, conflicts).plus(finish)
