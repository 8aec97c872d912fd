"""The direct kernels on `cp.async`: their tiles, and how long each would take."""

import dataclasses
import math
from collections.abc import Iterator

from pallas_conv._src.blocks.shared import Box, Stages
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC
from pallas_conv._src.blocks.sm80.pipeline import Ring, pipeline
from pallas_conv._src.kernels import cost
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.direct import fprop, fprop_tiles, geometry, wgrad, wgrad_tiles
from pallas_conv._src.kernels.direct.geometry import SMEM_ORDER, TileShape
from pallas_conv._src.kernels.direct.inputs import Blocks
from pallas_conv._src.kernels.kernel import Kernel
from pallas_conv._src.kernels.resources_sm80 import Allocation, Work
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec

_BLOCKS = Blocks("sm80", CP_ASYNC, lambda windows, stages, consumers: Ring(stages), pipeline)
_MAX_REGISTERS = 232
# Each CTA's tiles and stages. With no count of tiles it is persistent, as a NaN fallback must be.
_SCHEDULES = ((1, 1), (1, 2), (4, 2), (0, 2), (0, 1))


@dataclasses.dataclass(frozen=True, slots=True)
class FpropConfig(fprop_tiles.Config):
    stages: int = 2


@dataclasses.dataclass(frozen=True, slots=True)
class WgradConfig(wgrad_tiles.Config):
    stages: int = 2


def _fprop_candidates(spec: Spec) -> Iterator[FpropConfig]:
    for shape in fprop_tiles.shapes(spec, consumers=[1]):
        steps = math.prod(shape.steps(spec.problem))
        for tiles_per_cta, stages in _SCHEDULES:
            if not tiles_per_cta or stages <= tiles_per_cta * steps:
                yield FpropConfig(*shape.fields, tiles_per_cta, stages)


def _allocate_fprop(spec: Spec, config: FpropConfig) -> Allocation | None:
    return resources.allocate(
        spec,
        Stages(fprop_tiles.stage_boxes(spec, config), config.stages),
        fprop_tiles.staging_bytes(spec, config.y_block, config.consumers),
        _fprop_registers(spec.problem, config),
        math.prod(fprop_tiles.grid(spec.problem, config)),
        config.tiles_per_cta,
    )


def _fprop_registers(problem: Problem, config: FpropConfig) -> int:
    """With no limit on them, the compiler loads a whole row before it multiplies."""
    row = min(config.x_columns(problem), config.columns * config.tap_columns)
    return 2 * (config.columns + row + config.tap_columns) + 24


def _fprop_work(spec: Spec, config: FpropConfig) -> Work:
    problem, rate = spec.problem, spec.rates.sm80
    steps, x_box = math.prod(config.steps(problem)), config.x_box(problem)
    instructions = fprop_tiles.mainloop_instructions(spec, config)
    instructions += rate.direct_finish * fprop_tiles.epilogue_instructions(spec, config)
    instructions += steps * geometry.prologue_instructions(spec, spec.prologues[0], x_box)
    multiply_adds = 2 * steps * config.columns * math.prod(config.w_block[:-1])
    tiles = math.prod(fprop_tiles.grid(problem, config))
    return Work(tiles, steps, instructions, multiply_adds=multiply_adds)


def _fprop_min_cycles(spec: Spec, config: FpropConfig) -> float:
    return resources.min_cycles(spec, _fprop_work(spec, config))


def _fprop_cycles(spec: Spec, config: FpropConfig, allocation: Allocation) -> float:
    problem, epilogue = spec.problem, spec.epilogue
    y_box = Box(config.y_block, SMEM_ORDER, problem.out_dtype, None)
    stored = [y_box] * (1 + len(epilogue.saved) + cost.tiles_read(epilogue, config.images))
    work, run = _fprop_work(spec, config), _run_bytes(problem, config)
    total = resources.cycles(spec, work, allocation, stored, run)
    if not config.tiles_per_cta:  # persistent CTAs drift apart in the array
        total *= 1 + spec.rates.direct.drift
    if config.group_channels < problem.group_channels:  # XLA regroups the channels of `x` first
        total += 3 * cost.memory_cycles(spec)
    return total + cost.partials_cycles(spec, config.y_block)


def _wgrad_candidates(spec: Spec) -> Iterator[WgradConfig]:
    for shape in wgrad_tiles.shapes(spec, consumers=[1]):
        if wgrad_tiles.registers(shape) > _MAX_REGISTERS:
            continue
        for stages in (2, 3):
            if allocation := _allocate_wgrad(spec, WgradConfig(*shape.fields, stages=stages)):
                workers = spec.device.cores * max(2, allocation.resident)
                for split_k in wgrad_tiles.split_k_choices(spec, shape, workers)[:3]:
                    yield WgradConfig(*shape.fields, split_k, stages)


def _allocate_wgrad(spec: Spec, config: WgradConfig) -> Allocation | None:
    return resources.allocate(
        spec,
        Stages(wgrad_tiles.stage_boxes(spec, config), config.stages),
        wgrad_tiles.staging_bytes(config),
        wgrad_tiles.registers(config),
        math.prod(config.grid(spec.problem)),
    )


def _wgrad_work(spec: Spec, config: WgradConfig) -> Work:
    problem = spec.problem
    steps, each = config.split_steps(problem), wgrad_tiles.step_instructions(spec, config)
    for prologue, box in zip(spec.prologues, wgrad_tiles.boxes(problem, config), strict=True):
        each += geometry.prologue_instructions(spec, prologue, box)
    multiply_adds = 2 * steps * config.columns * config.tap_rows * config.tap_columns
    return Work(math.prod(config.grid(problem)), steps, steps * each, multiply_adds=multiply_adds)


def _wgrad_min_cycles(spec: Spec, config: WgradConfig) -> float:
    return resources.min_cycles(spec, _wgrad_work(spec, config))


def _wgrad_cycles(spec: Spec, config: WgradConfig, allocation: Allocation) -> float:
    problem = spec.problem
    work, run = _wgrad_work(spec, config), _run_bytes(problem, config)
    partials = config.split_k * wgrad_tiles.partial_bytes(problem, config)
    total = resources.cycles(spec, work, allocation, [], run)
    return total + resources.partials_cycles(spec, partials)


def _run_bytes(problem: Problem, shape: TileShape) -> int:
    return resources.run_bytes(problem.dtype, problem.features, shape.features, shape.columns)


FPROP: Kernel[FpropConfig, Allocation] = fprop.kernel(
    _BLOCKS,
    config_type=FpropConfig,
    candidates=_fprop_candidates,
    allocate=_allocate_fprop,
    min_cycles=_fprop_min_cycles,
    cycles=_fprop_cycles,
    implied={"consumers": 1},
)

WGRAD: Kernel[WgradConfig, Allocation] = wgrad.kernel(
    _BLOCKS,
    config_type=WgradConfig,
    candidates=_wgrad_candidates,
    allocate=_allocate_wgrad,
    min_cycles=_wgrad_min_cycles,
    cycles=_wgrad_cycles,
    implied={"consumers": 1},
)
