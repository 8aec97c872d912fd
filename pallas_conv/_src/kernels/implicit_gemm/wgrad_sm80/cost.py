"""Estimates the cycles of the weight gradient on `mma.sync`."""

import math

from pallas_conv._src.blocks.sm80 import mma
from pallas_conv._src.kernels import prologues
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.implicit_gemm.wgrad_geometry import partial_bytes
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm80.tiles import Config, boxes, subtile_box
from pallas_conv._src.kernels.resources_sm80 import Allocation, Work
from pallas_conv._src.spec.spec import Spec


def min_cycles(spec: Spec, config: Config) -> float:
    return resources.min_cycles(spec, _work(spec, config)) + _partials_cycles(spec, config)


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    problem, work = spec.problem, _work(spec, config)
    prologue = work.steps * prologues.instructions(spec, boxes(problem, config))
    work = work._replace(instructions=work.instructions + prologue)
    stored = [subtile_box(problem, config)] * (config.features // mma.SIDE)
    run = resources.run_bytes(problem.dtype, problem.channels, config.channels, config.columns)
    return resources.cycles(spec, work, allocation, stored, run) + _partials_cycles(spec, config)


def _work(spec: Spec, config: Config) -> Work:
    problem, steps = spec.problem, config.split_steps(spec.problem)
    work = resources.product(spec, config.tile_n, config.features, steps * config.tile_k)
    return work._replace(tiles=config.split_k * math.prod(config.tiles(problem)), steps=steps)


def _partials_cycles(spec: Spec, config: Config) -> float:
    if config.split_k == 1:
        return 0
    return resources.partials_cycles(spec, config.split_k * partial_bytes(spec.problem))
