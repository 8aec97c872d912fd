"""Estimates the cycles of the forward kernel on `mma.sync`."""

import functools
import math

from pallas_conv._src.blocks.matrix import MATRIX_ROWS
from pallas_conv._src.blocks.output import Staging
from pallas_conv._src.kernels import cost, prologues, sinks, tiling
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.implicit_gemm import fprop_split_k, geometry
from pallas_conv._src.kernels.implicit_gemm.fprop_sm80.tiles import (
    Config,
    bank_conflicts,
    grid,
    steps,
)
from pallas_conv._src.kernels.implicit_gemm.geometry import Halo
from pallas_conv._src.kernels.resources_sm80 import Allocation, Work
from pallas_conv._src.kernels.taps import taps_of
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import round_up


def min_cycles(spec: Spec, config: Config) -> float:
    launched = fprop_split_k.launched(spec, config)
    return resources.min_cycles(launched, _work(launched, config))


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    launched = fprop_split_k.launched(spec, config)
    problem, epilogue, work = launched.problem, launched.epilogue, _work(launched, config)
    prologue = prologues.instructions(spec, allocation.stages.boxes[:1])
    instructions = work.instructions + work.steps * prologue

    block, dtype = config.subtile_block, problem.out_dtype
    results = Staging.of(block, geometry.SMEM_ORDER, dtype, epilogue, True, MATRIX_ROWS).results
    stored = (
        results + results[:1] * cost.tiles_read(epilogue, config.images)
    ) * config.epilogue_subtiles
    run = resources.run_bytes(problem.dtype, problem.features, config.features, config.columns)
    total = resources.cycles(
        launched, work._replace(instructions=instructions), allocation, stored, run
    )
    total += sinks.cycles(spec, config.y_block)
    if geometry.features_lead(problem) and not problem.mirrored:  # XLA transposes the weights first
        total += cost.pass_cycles(spec, 0)
    return total + fprop_split_k.finish_cycles(spec, config)


def _work(spec: Spec, config: Config) -> Work:
    shape = config.features, config.images, config.rows, config.columns, config.tile_k
    return _work_of(spec, config.halo, config.tap_rows, config.split_k, *shape)


@functools.lru_cache(maxsize=4096)
def _work_of(spec: Spec, halo: Halo, tap_rows: int, split_k: int, *shape: int) -> Work:
    """It is the same whatever the stages, the subtiles and the tiles of a CTA."""
    features, images, rows, columns, tile_k = shape
    config = Config(
        features, images, rows, columns, tile_k, halo, split_k=split_k, tap_rows=tap_rows
    )
    problem, coef, tile_grid = (
        spec.problem,
        spec.coefficients[cost.Sm80],
        grid(spec.problem, config),
    )
    phases = math.prod(taps.phases for taps in taps_of(problem))
    depth = (
        geometry.split_steps(problem, config) * config.tile_k * config.boxes(problem).taps / phases
    )
    conflicts = 1.0
    if config.halo == Halo.ROWS_AND_COLUMNS:
        conflicts = bank_conflicts(config.images * config.columns)
    work = resources.product(spec, config.pixels, config.features, depth, conflicts)

    is_ragged = bool(tiling.ragged_axes(problem, config.y_block))
    outputs = round_up(config.pixels, MATRIX_ROWS) * config.features / 128
    finish = coef.gemm_finish * outputs * cost.epilogue_instructions(spec, config.images, is_ragged)
    finish *= cost.unrolling_penalty(spec.epilogue, int(outputs))
    finish += coef.stat * spec.epilogue.stat_count * config.features
    count = math.prod(steps(problem, config))
    return work._replace(
        tiles=math.prod(tile_grid), steps=count, instructions=work.instructions + finish
    )
