"""Estimates the cycles of the direct kernel."""

import math

from pallas_conv._src.blocks.shared import Box, Stages, buffer_room
from pallas_conv._src.kernels import cost, prologues, sinks, tiling
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.direct.cost import (
    Direct,
    box_cycles,
    run_bytes,
    step_cycles,
)
from pallas_conv._src.kernels.direct.fprop.tiles import (
    Config,
    Sm80Config,
    grid,
    interleaved_tiles,
    output_bytes,
)
from pallas_conv._src.kernels.direct.geometry import SMEM_ORDER, Allocation
from pallas_conv._src.kernels.resources_sm80 import Work
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


def min_cycles(spec: Spec, config: Config) -> float:
    """With every load hidden and free, and the schedulers never waiting."""
    coef = spec.coefficients[Direct]
    tile = coef.issue * (mainloop_instructions(spec, config) + epilogue_instructions(spec, config))
    rounds = cdiv(math.prod(grid(spec.problem, config)), spec.device.sms)
    return _total(spec, config, rounds * tile)


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    problem, epilogue, coef = spec.problem, spec.epilogue, spec.coefficients[Direct]
    steps, tiles_read = math.prod(config.steps(problem)), cost.tiles_read(epilogue, config.images)
    finish = epilogue_instructions(spec, config)
    x_box = allocation.stages.boxes[0]
    prologue = prologues.instructions(spec, [x_box])
    instructions = mainloop_instructions(spec, config) + steps * prologue + finish
    y_box = Box(config.y_block, SMEM_ORDER, problem.out_dtype, None)
    copy = steps * sum(box_cycles(spec, box) for box in allocation.stages.boxes[:-1])
    copy += (1 + len(epilogue.saved) + tiles_read) * box_cycles(spec, y_box)

    ctas = _resident_ctas(spec, config, allocation)
    consumers = ctas * config.consumers
    step = step_cycles(spec, consumers, ctas * allocation.stages.count, instructions / steps)
    waits = [steps * step, copy]
    if config.tiles_per_cta:  # a CTA starts and ends with nothing to do
        waits.append((coef.cta / config.tiles_per_cta + copy + instructions) / ctas)
    if tiles_read:  # a consumer asks for them only one tile ahead
        waits.append((coef.operand_latency + finish) / consumers)
    rounds: float = cdiv(math.prod(grid(problem, config)), spec.device.sms)
    rounds += coef.tail * ctas * (config.tiles_per_cta or config.consumers)
    return _total(spec, config, rounds * cost.smooth_max(*waits))


def _total(spec: Spec, config: Config, compute: float) -> float:
    problem, coef, memory = spec.problem, spec.coefficients[Direct], cost.memory_cycles(spec)
    traffic = coef.traffic + coef.narrow_traffic / config.columns
    traffic += coef.phase_traffic * _line_cuts(problem, config)
    if config.tiles_per_cta:
        traffic += coef.tile_drift * config.tiles_per_cta
    else:
        traffic += coef.drift * min(1, memory / 75_000)
    total = cost.smooth_max(compute, traffic * memory) + coef.start
    if config.group_channels < problem.group_channels:  # XLA regroups the channels of `x` first
        total += 3 * traffic * memory
    return total + sinks.cycles(spec, config.y_block)


def mainloop_instructions(spec: Spec, config: Config) -> float:
    problem, coef = spec.problem, spec.coefficients[Direct]
    products = config.columns * config.tap_columns
    reads = min(config.x_columns(problem), products) * (2 if problem.is_depthwise else 1)
    row = 2 * products + reads + coef.weight * config.tap_columns + coef.tap_row
    return math.prod(config.steps(problem)) * config.tap_rows * config.group_channels * row


def epilogue_instructions(spec: Spec, config: Config) -> float:
    coef = spec.coefficients[Direct]
    is_ragged = bool(tiling.ragged_axes(spec.problem, config.y_block))
    each_output = cost.epilogue_instructions(spec, config.images, is_ragged)
    each = coef.instruction * config.columns * each_output
    return coef.finish + each + coef.stat * spec.epilogue.stat_count


def _line_cuts(problem: Problem, config: Config) -> int:
    """How often, at worst, a cache line of the output is cut between the phases' CTAs."""
    if config.tiles_per_cta >= interleaved_tiles(problem, config):
        return 0
    piece = math.gcd(problem.features, config.features) * problem.out_dtype.itemsize
    return 128 // math.gcd(128, piece) - 1


def _resident_ctas(spec: Spec, config: Config, allocation: Allocation) -> int:
    """How many fit on a multiprocessor at one time, by their shared memory and their registers."""
    if not config.tiles_per_cta:
        return 1
    size = Stages(allocation.stages.boxes[:-1], allocation.stages.count).bytes + 4096
    size += output_bytes(spec, config)
    tiles_held = 2 if spec.epilogue.stats else 1
    registers = 2 * (config.columns * tiles_held + config.tap_columns) + 24
    return max(1, min(buffer_room(spec.architecture) // size, 256 // registers))


def sm80_min_cycles(spec: Spec, config: Sm80Config) -> float:
    return resources.min_cycles(spec, _sm80_work(spec, config))


def sm80_cycles(spec: Spec, config: Sm80Config, allocation: resources.Allocation) -> float:
    problem, epilogue = spec.problem, spec.epilogue
    y_box = Box(config.y_block, SMEM_ORDER, problem.out_dtype, None)
    stored = [y_box] * (1 + len(epilogue.saved) + cost.tiles_read(epilogue, config.images))
    work, run = _sm80_work(spec, config), run_bytes(problem, config)
    total = resources.cycles(spec, work, allocation, stored, run)
    if not config.tiles_per_cta:  # persistent CTAs drift apart in the array
        total *= 1 + spec.coefficients[Direct].drift
    if config.group_channels < problem.group_channels:  # XLA regroups the channels of `x` first
        total += 3 * cost.memory_cycles(spec)
    return total + sinks.cycles(spec, config.y_block)


def _sm80_work(spec: Spec, config: Sm80Config) -> Work:
    problem, coef = spec.problem, spec.coefficients[cost.Sm80]
    steps, x_box = math.prod(config.steps(problem)), config.x_box(problem)
    instructions = mainloop_instructions(spec, config)
    instructions += coef.direct_finish * epilogue_instructions(spec, config)
    instructions += steps * prologues.instructions(spec, [x_box])
    multiply_adds = 2 * steps * config.columns * math.prod(config.w_block[:-1])
    tiles = math.prod(grid(problem, config))
    return Work(tiles, steps, instructions, multiply_adds=multiply_adds)
