"""The direct kernel's tiles: which fit, and how long each would take."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

from pallas_conv._src.blocks.output import Staging
from pallas_conv._src.blocks.shared import Box, Stages, buffer_room
from pallas_conv._src.blocks.sm90 import roles
from pallas_conv._src.kernels import cost, prologues, tiling
from pallas_conv._src.kernels.direct import geometry
from pallas_conv._src.kernels.direct.geometry import SMEM_ORDER, Allocation, TileShape
from pallas_conv._src.kernels.taps import taps_of
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv

_MAX_SHORT_STAGES = 3  # in a CTA that takes only a few tiles


@dataclasses.dataclass(frozen=True, slots=True)
class Config(TileShape):
    tiles_per_cta: int = 0  # with none, one persistent CTA stays on each multiprocessor


def grid(problem: Problem, config: Config) -> tuple[int, ...]:
    """The work tiles along (image, plane, row, column, phase, feature)."""
    *pixels, features = config.tiles(problem)
    return (*pixels, math.prod(taps.phases for taps in taps_of(problem)), features)


def shapes(spec: Spec, consumers: Iterable[int]) -> Iterator[TileShape]:
    """Those that can take the spec's fusions."""
    # A step's channels divide a group's: past its end lie the next group's, which may hold a NaN.
    divisors = [n for n in range(1, 33) if spec.problem.group_channels % n == 0]
    for shape in geometry.tile_shapes(spec, dict.fromkeys((1, divisors[-1])), consumers):
        if (
            tiling.keeps_images_apart(spec, shape.images)
            and prologues.box_fits(spec.prologues[0], shape.images, shape.features)
            and prologues.tile_fits(spec.epilogue, shape.features)
        ):
            yield shape


def candidates(spec: Spec) -> Iterator[Config]:
    problem = spec.problem
    for shape in shapes(spec, consumers=(1, 2, 3)):
        if shape.consumers > 1:
            yield Config(*shape.fields)
            continue
        # Persistent CTAs drift apart in the array, so DRAM serves them from more pages at a time.
        # Short ones start in order.
        counts = [2, 3]
        if 3 < (interleaved := interleaved_tiles(problem, shape)) <= 16:
            counts.append(interleaved)
        yield from (Config(*shape.fields, tiles_per_cta=count) for count in counts)


def interleaved_tiles(problem: Problem, shape: TileShape) -> int:
    """The consecutive tiles whose outputs interleave in memory: all the phases of one row."""
    phases = taps_of(problem)[-1].phases
    return phases * cdiv(problem.features, shape.features) if phases > 1 else 0


def allocate(spec: Spec, config: Config) -> Allocation | None:
    problem = spec.problem
    boxes = stage_boxes(spec, config)
    room = buffer_room(spec.architecture) - staging_bytes(spec, config.y_block, config.consumers)
    if not (stages := geometry.deepest_ring(config, boxes, room)):
        return None
    tiles = math.prod(grid(problem, config))
    ctas = min(spec.device.cores, tiles)
    if config.tiles_per_cta:
        if (count := min(config.tiles_per_cta, _MAX_SHORT_STAGES)) > stages.count:
            return None
        stages, ctas = Stages(boxes, count), cdiv(tiles, config.tiles_per_cta)
    return Allocation(ctas, roles.warpgroups(config.consumers), stages)


def stage_boxes(spec: Spec, config: Config) -> tuple[Box, ...]:
    w = Box(config.w_block, (0, 1, 2, 3, 4), spec.problem.dtype, None)
    return *geometry.loaded_boxes(config.x_box(spec.problem), spec.prologues[0]), w


@functools.lru_cache(maxsize=256)
def staging_bytes(spec: Spec, block: tuple[int, ...], consumers: int) -> int:
    staging = Staging.of(block, SMEM_ORDER, spec.problem.out_dtype, spec.epilogue, swizzled=False)
    return staging.bytes(consumers)


def min_cycles(spec: Spec, config: Config) -> float:
    """With every load hidden and free, and the schedulers never waiting."""
    rate = spec.rates.direct
    tile = rate.issue * (mainloop_instructions(spec, config) + epilogue_instructions(spec, config))
    rounds = cdiv(math.prod(grid(spec.problem, config)), spec.device.cores)
    return _total(spec, config, rounds * tile)


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    problem, epilogue, rate = spec.problem, spec.epilogue, spec.rates.direct
    steps, tiles_read = math.prod(config.steps(problem)), cost.tiles_read(epilogue, config.images)
    finish = epilogue_instructions(spec, config)
    x_box = allocation.stages.boxes[0]
    prologue = geometry.prologue_instructions(spec, spec.prologues[0], x_box)
    instructions = mainloop_instructions(spec, config) + steps * prologue + finish
    y_box = Box(config.y_block, SMEM_ORDER, problem.out_dtype, None)
    copy = steps * sum(box_cycles(spec, box) for box in allocation.stages.boxes[:-1])
    copy += (1 + len(epilogue.saved) + tiles_read) * box_cycles(spec, y_box)

    ctas = _resident_ctas(spec, config, allocation)
    consumers = ctas * config.consumers
    step = step_cycles(spec, consumers, ctas * allocation.stages.count, instructions / steps)
    waits = [steps * step, copy]
    if config.tiles_per_cta:  # a CTA starts and ends with nothing to do
        waits.append((rate.cta / config.tiles_per_cta + copy + instructions) / ctas)
    if tiles_read:  # a consumer asks for them only one tile ahead
        waits.append((rate.operand_latency + finish) / consumers)
    rounds: float = cdiv(math.prod(grid(problem, config)), spec.device.cores)
    rounds += rate.tail * ctas * (config.tiles_per_cta or config.consumers)
    return _total(spec, config, rounds * cost.smooth_max(*waits))


def _total(spec: Spec, config: Config, compute: float) -> float:
    problem, rate, memory = spec.problem, spec.rates.direct, cost.memory_cycles(spec)
    traffic = rate.traffic + rate.narrow_traffic / config.columns
    traffic += rate.phase_traffic * _line_cuts(problem, config)
    if config.tiles_per_cta:
        traffic += rate.tile_drift * config.tiles_per_cta
    else:
        traffic += rate.drift * min(1, memory / 75_000)
    total = cost.smooth_max(compute, traffic * memory) + rate.start
    if config.group_channels < problem.group_channels:  # XLA regroups the channels of `x` first
        total += 3 * traffic * memory
    return total + cost.partials_cycles(spec, config.y_block)


def mainloop_instructions(spec: Spec, config: Config) -> float:
    problem, rate = spec.problem, spec.rates.direct
    products = config.columns * config.tap_columns
    reads = min(config.x_columns(problem), products) * (2 if problem.is_depthwise else 1)
    row = 2 * products + reads + rate.weight * config.tap_columns + rate.tap_row
    return math.prod(config.steps(problem)) * config.tap_rows * config.group_channels * row


def epilogue_instructions(spec: Spec, config: Config) -> float:
    rate = spec.rates.direct
    is_ragged = bool(tiling.ragged_axes(spec.problem, config.y_block))
    each_output = cost.epilogue_instructions(spec, config.images, is_ragged)
    each = rate.instruction * config.columns * each_output
    return rate.finish + each + rate.stat * spec.epilogue.stat_count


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
    size += staging_bytes(spec, config.y_block, config.consumers)
    tiles_held = 2 if spec.epilogue.stats else 1
    registers = 2 * (config.columns * tiles_held + config.tap_columns) + 24
    return max(1, min(buffer_room(spec.architecture) // size, 256 // registers))


def box_cycles(spec: Spec, box: Box) -> float:
    rate = spec.rates.direct
    return box.rows * (rate.row + rate.row_byte * box.block[-1] * box.dtype.itemsize)


def step_cycles(spec: Spec, consumers: int, stages: int, instructions: float) -> float:
    """One scheduler issues a step's `instructions`; few consumers or stages leave it waiting."""
    rate, working = spec.rates.direct, min(consumers, stages)
    issue = instructions * (rate.issue + rate.lone_issue / working)
    return cost.smooth_max(issue, (rate.held * working * issue + rate.latency) / stages, 150)
