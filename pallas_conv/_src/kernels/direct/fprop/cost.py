"""Estimates the cycles of the direct kernel."""

import math
from typing import NamedTuple

from pallas_conv._src.blocks.registers import ADDRESS_REGISTERS, SM_REGISTERS
from pallas_conv._src.blocks.shared import Box, Stages, buffer_room
from pallas_conv._src.kernels import cost, cost_sm80, prologues, sinks
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.cost_sm80 import Work
from pallas_conv._src.kernels.direct.cost import Direct, box_cycles, step_cycles
from pallas_conv._src.kernels.direct.fprop import tiles
from pallas_conv._src.kernels.direct.fprop.tiles import Config, Sm80Config
from pallas_conv._src.kernels.direct.geometry import SMEM_ORDER, Allocation
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv

_FULL_DRIFT = 75_000  # cycles, after which persistent CTAs are as far out of step as they get
_REGROUPING = 3  # XLA's time to regroup the channels of `x`, over that of the kernel's traffic
_OTHER_BYTES = 4096  # of a short CTA: its weights and its barriers


class TileTime(NamedTuple):
    """These are the cycles that each part of an SM spends on a tile. They all work at once."""

    issue: float
    tma: float
    short_cta: float  # it starts and ends with nothing to do
    operands: float  # a consumer asks for the epilogue's only one tile ahead


def min_cycles(spec: Spec, config: Config) -> float:
    """Returns a lower bound, in which loads are free and the schedulers never wait."""
    coef = spec.coefficients[Direct]
    tile = coef.issue * (mainloop_instructions(spec, config) + epilogue_instructions(spec, config))
    rounds = cdiv(math.prod(tiles.grid(spec.problem, config)), spec.device.sms)
    return _total(spec, config, rounds * tile)


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    ctas = _resident_ctas(spec, config, allocation)
    rounds: float = cdiv(math.prod(tiles.grid(spec.problem, config)), spec.device.sms)
    rounds += spec.coefficients[Direct].tail * ctas * (config.tiles_per_cta or config.consumers)
    busy = tile_time(spec, config, allocation.stages, ctas)
    return _total(spec, config, rounds * cost.smooth_max(*busy))


def tile_time(spec: Spec, config: Config, ring: Stages, ctas: int) -> TileTime:
    coef, steps = spec.coefficients[Direct], math.prod(config.steps(spec.problem))
    finish, consumers = epilogue_instructions(spec, config), ctas * config.consumers
    instructions = mainloop_instructions(spec, config) + finish
    instructions += steps * prologues.instructions(spec, ring.boxes[:1])
    tma = steps * sum(box_cycles(spec, box) for box in ring.boxes[:-1])
    tma += sum(box_cycles(spec, box) for box in _output_boxes(spec, config))
    is_short, waits = config.tiles_per_cta > 0, cost.tiles_read(spec.epilogue, config.images) > 0
    return TileTime(
        issue=steps * step_cycles(spec, consumers, ctas * ring.count, instructions / steps),
        tma=tma,
        short_cta=(coef.cta / config.tiles_per_cta + tma + instructions) / ctas if is_short else 0,
        operands=(coef.operand_latency + finish) / consumers if waits else 0,
    )


def _output_boxes(spec: Spec, config: Config) -> list[Box]:
    """Lists the boxes that a tile's epilogue stores or loads."""
    count = 1 + len(spec.epilogue.saved) + cost.tiles_read(spec.epilogue, config.images)
    return [Box(config.y_block, SMEM_ORDER, spec.problem.out_dtype, None)] * count


def _total(spec: Spec, config: Config, compute: float) -> float:
    problem, coef, memory = spec.problem, spec.coefficients[Direct], cost.memory_cycles(spec)
    traffic = coef.traffic + coef.narrow_traffic / config.columns
    traffic += coef.phase_traffic * _line_cuts(problem, config)
    if config.tiles_per_cta:
        traffic += coef.tile_drift * config.tiles_per_cta
    else:
        traffic += coef.drift * min(1, memory / _FULL_DRIFT)
    total = cost.smooth_max(compute, traffic * memory) + coef.start
    if config.group_channels < problem.group_channels:  # XLA regroups the channels of `x` first
        total += _REGROUPING * traffic * memory
    return total + sinks.cycles(spec, config.y_block)


def mainloop_instructions(spec: Spec, config: Config) -> float:
    problem, coef = spec.problem, spec.coefficients[Direct]
    products = config.columns * config.tap_columns
    reads = min(config.x_columns(problem), products) * (2 if problem.is_depthwise else 1)
    row = 2 * products + reads + coef.weight * config.tap_columns + coef.tap_row
    return math.prod(config.steps(problem)) * config.tap_rows * config.group_channels * row


def epilogue_instructions(spec: Spec, config: Config) -> float:
    coef = spec.coefficients[Direct]
    each = coef.instruction * config.columns * sinks.instructions(spec, config.y_block)
    return coef.finish + each + coef.stat * spec.epilogue.stat_count


def _line_cuts(problem: Problem, config: Config) -> int:
    """Says how often, at worst, a cache line of the output is cut between the phases' CTAs."""
    if config.tiles_per_cta >= tiles.interleaved_tiles(problem, config):
        return 0
    piece = math.gcd(problem.features, config.features) * problem.out_dtype.itemsize
    return 128 // math.gcd(128, piece) - 1


def _resident_ctas(spec: Spec, config: Config, allocation: Allocation) -> int:
    """Counts how many fit on an SM at one time, by their shared memory and their registers."""
    if not config.tiles_per_cta:
        return 1
    size = Stages(allocation.stages.boxes[:-1], allocation.stages.count).bytes + _OTHER_BYTES
    size += tiles.output_bytes(spec, config)
    tiles_held = 2 if spec.epilogue.stats else 1
    registers = 2 * (config.columns * tiles_held + config.tap_columns) + ADDRESS_REGISTERS
    by_registers = SM_REGISTERS // allocation.warpgroups // registers
    return max(1, min(buffer_room(spec.architecture) // size, by_registers))


def sm80_min_cycles(spec: Spec, config: Sm80Config) -> float:
    return cost_sm80.min_cycles(spec, _sm80_work(spec, config))


def sm80_cycles(spec: Spec, config: Sm80Config, allocation: resources.Allocation) -> float:
    problem, work = spec.problem, _sm80_work(spec, config)
    run = cost_sm80.run_length(problem.features, config.features, config.columns)
    total = cost_sm80.cycles(spec, work, allocation, _output_boxes(spec, config), run)
    if not config.tiles_per_cta:  # persistent CTAs drift apart in the array
        total *= 1 + spec.coefficients[Direct].drift
    if config.group_channels < problem.group_channels:  # XLA regroups the channels of `x` first
        total += _REGROUPING * cost.memory_cycles(spec)
    return total + sinks.cycles(spec, config.y_block)


def _sm80_work(spec: Spec, config: Sm80Config) -> Work:
    problem, coef = spec.problem, spec.coefficients[cost.Sm80]
    steps, x_box = math.prod(config.steps(problem)), config.x_box(problem)
    instructions = mainloop_instructions(spec, config)
    instructions += coef.direct_finish * epilogue_instructions(spec, config)
    instructions += steps * prologues.instructions(spec, [x_box])
    multiply_adds = 2 * steps * config.columns * math.prod(config.w_block[:-1])
    count = math.prod(tiles.grid(problem, config))
    return Work(count, steps, instructions, multiply_adds=multiply_adds)
