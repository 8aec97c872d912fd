"""Estimates the cycles of the weight gradient on `mma.sync`."""

import math

from pallas_conv._src.blocks.sm80 import mma
from pallas_conv._src.kernels import cost_sm80, prologues
from pallas_conv._src.kernels.implicit_gemm.wgrad_geometry import partial_bytes
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm80.tiles import Config, boxes, subtile_box
from pallas_conv._src.kernels.resources_sm80 import Allocation
from pallas_conv._src.spec.spec import Spec


def min_cycles(spec: Spec, config: Config) -> float:
    return cost_sm80.min_cycles(spec, _work(spec, config)) + _partials_cycles(spec, config)


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    problem, work = spec.problem, _work(spec, config)
    work = work.plus(work.steps * prologues.instructions(spec, boxes(problem, config)))
    stored = [subtile_box(problem, config)] * (config.features // mma.SIDE)
    run = cost_sm80.run_length(problem.channels, config.channels, config.columns)
    return cost_sm80.cycles(spec, work, allocation, stored, run) + _partials_cycles(spec, config)


def _work(spec: Spec, config: Config) -> cost_sm80.Work:
    tiles, steps = math.prod(config.grid(spec.problem)), config.split_steps(spec.problem)
    product = config.tile_n, config.features, steps * config.tile_k
    return cost_sm80.products(spec, tiles, steps, product)


def _partials_cycles(spec: Spec, config: Config) -> float:
    size = config.split_k * partial_bytes(spec.problem)
    return cost_sm80.partials_cycles(spec, size) if config.split_k > 1 else 0
