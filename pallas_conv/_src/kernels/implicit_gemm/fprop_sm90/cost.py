"""How many cycles Hopper's forward kernel would take with a tile."""

import functools
import math
from typing import NamedTuple

from pallas_conv._src.blocks.sm90 import wgmma
from pallas_conv._src.blocks.sm90.accumulators import HalvedAccumulator
from pallas_conv._src.kernels import cost, prologues, sinks, tiling
from pallas_conv._src.kernels.implicit_gemm import fprop_split_k, geometry
from pallas_conv._src.kernels.implicit_gemm.fprop_sm90 import tiles
from pallas_conv._src.kernels.implicit_gemm.geometry import Config, Halo, Weights
from pallas_conv._src.kernels.taps import taps_of
from pallas_conv._src.spec.coefficients import Section
from pallas_conv._src.spec.problem import ALIGNMENT, Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv, round_up

_MAX_UNSPILLED = 176  # pixels of a float8 tile, beyond which its registers run out


class Coefficients(Section, key="fprop"):
    start: float
    product: float  # its time over the tensor cores' least
    left_operand: float  # to read it for one instruction
    right_column: float
    tap: float  # of the producer, like the next
    copy: float
    latency: float
    busy_latency: float  # added when memory is the bound
    box_byte: float
    transformed_byte: float
    transform_byte: float
    refill: float  # from a box's release to the arrival of the next in its slot
    phase: float
    pause: float
    spilling: float
    row: float  # of TMA, like the next three
    row_byte: float
    ragged_row: float
    outside_row: float
    straddling: float  # the time of a row that lies across cache lines, over that of others
    stored_byte: float
    finish: float
    instruction: float
    subtile: float
    subtile_with_operands: float
    stat: float
    stat_across_warps: float
    resident_byte: float  # of the weights, which must all arrive before the first product
    last_finish: float  # nothing hides it
    traffic: float  # its time over that of a copy
    narrow_traffic: float
    split_sector_traffic: float


class _Work(NamedTuple):
    """What a tile costs whatever its halo, its weights' place and its rings."""

    products: float  # of one tap
    epilogue: float
    store: float  # TMA's time
    memory: float  # of the whole call, like the next
    fixed: float


def min_cycles(spec: Spec, config: Config) -> float:
    shape = config.features, config.images, config.rows, config.columns, config.tile_k
    kernel = _min_cycles(fprop_split_k.launched(spec, config), config.split_k, *shape)
    return kernel + fprop_split_k.finish_cycles(spec, config)


@functools.lru_cache(maxsize=16)
def _min_cycles(spec: Spec, split_k: int, *shape: int) -> float:
    """With every load hidden and free."""
    problem, (features, images, rows, columns, tile_k) = spec.problem, shape
    config = Config(features, images, rows, columns, tile_k, Halo.NONE, split_k=split_k)
    work, coef = _work(spec, config), spec.coefficients[Coefficients]
    taps = geometry.split_steps(problem, config) * geometry.boxes_of(problem, Halo.NONE).taps
    mainloop = taps * cost.smooth_max(work.products, coef.tap)
    both = (mainloop + _phases(problem) * work.epilogue) / tiles.CONSUMERS
    waves = cdiv(math.prod(geometry.grid(problem, config)), spec.device.sms)
    tile = cost.smooth_max(mainloop, work.store, both)
    return (
        cost.smooth_max(waves * tile, work.memory) + coef.last_finish * work.epilogue + work.fixed
    )


def cycles(spec: Spec, config: Config, allocation: tiles.Allocation) -> float:
    kernel = _cycles(fprop_split_k.launched(spec, config), config, allocation)
    return kernel + fprop_split_k.finish_cycles(spec, config)


def _cycles(spec: Spec, config: Config, allocation: tiles.Allocation) -> float:
    problem, coef, work = spec.problem, spec.coefficients[Coefficients], _work(spec, config)
    streams, accumulator = config.weights == Weights.STREAMED, tiles.accumulator_type(problem)
    steps = geometry.split_steps(problem, config)
    each_step = geometry.boxes_of(problem, config.halo)
    boxes, taps = steps * each_step.boxes, steps * each_step.taps
    boxes_per_tap = boxes / max(taps, 1)
    waves = cdiv(math.prod(geometry.grid(problem, config)), allocation.ctas)

    # A tap takes as long as its products, unless the producer is slower.
    tap = cost.smooth_max(work.products, coef.tap + coef.copy * (streams + boxes_per_tap))

    # A box must arrive while the taps before it run, and a busy memory answers later.
    x_block = allocation.x.boxes[0].block
    box_bytes = math.prod(x_block) * problem.dtype.itemsize
    transformed_bytes = box_bytes if problem.traits.is_tf32 else 0
    prologue = prologues.box_cycles(spec, spec.prologues[0], x_block)
    arrays = 1 + cost.tiles_read(spec.prologues[0].program)
    busy = min(1, cost.memory_cycles(spec) / (waves * max(taps, 1) * tap))
    latency = coef.latency + coef.busy_latency * busy
    latency += coef.box_byte * arrays * box_bytes + coef.transformed_byte * transformed_bytes
    lookahead = tiles.lookahead(spec, config, allocation.x.count, allocation.w.count)
    waits = [(latency + prologue) / lookahead]
    if tiles.loads_early(spec, config, allocation.x.count):  # then the weights may be late first
        waits.append(coef.latency / (allocation.w.count - 1))
    if streams:  # a stage is free only once the next product has started
        waits.append(coef.refill * boxes_per_tap / (allocation.x.count - 1))

    mainloop = taps * cost.smooth_max(tap, *waits) + coef.phase * _phases(problem)
    mainloop += spec.coefficients[prologues.Coefficients].sharing * boxes * prologue
    if accumulator.pauses:
        mainloop += coef.pause * boxes
    if accumulator is HalvedAccumulator and tiles.pixels(problem, config) > _MAX_UNSPILLED:
        mainloop *= coef.spilling

    subtile = coef.subtile_with_operands if spec.epilogue.operands else coef.subtile
    epilogue = work.epilogue + (config.epilogue_subtiles - 1) * subtile
    copies = work.store + arrays * boxes * math.prod(x_block[:-1]) * _row_cycles(
        spec, config.tile_k, problem.channels
    )
    if streams:
        copies += taps * accumulator.parts * _weight_tap_cycles(spec, config)
    transform = boxes * (coef.transform_byte * transformed_bytes + prologue)
    ping_pong = (mainloop + _phases(problem) * epilogue) / tiles.CONSUMERS
    tile = cost.smooth_max(mainloop, copies, transform, ping_pong)

    total = cost.smooth_max(waves * tile, work.memory) + coef.last_finish * epilogue
    total += latency + prologue
    if not streams:
        weight_bytes = math.prod(tiles.w_block(problem, config)) * problem.dtype.itemsize
        total += coef.resident_byte * weight_bytes
    return total + work.fixed


def _work(spec: Spec, config: Config) -> _Work:
    problem, coef = spec.problem, spec.coefficients[Coefficients]

    # An instruction takes a cycle for two columns, unless reading its operands takes longer.
    m, n = tiles.product_shape(problem, config)
    k_instructions = tiles.used_k(problem, config) * problem.dtype.itemsize // wgmma.K_BYTES
    instructions = (2 * tiles.accumulator_type(problem).parts - 1) * m // wgmma.M * k_instructions
    products = coef.product * instructions * max(n / 2, coef.left_operand + coef.right_column * n)

    is_ragged = bool(tiling.ragged_axes(problem, config.y_block))
    each_output = cost.epilogue_instructions(spec, config.images, is_ragged)
    each_output *= cost.unrolling_penalty(spec.epilogue, m * n // 128)
    epilogue = coef.finish + coef.instruction * m * n * each_output
    epilogue += spec.epilogue.stat_count * (coef.stat_across_warps if config.swap_ab else coef.stat)
    store = coef.stored_byte * _phases(problem) * m * n * problem.out_dtype.itemsize

    # Wide tiles touch longer runs of addresses.
    traffic = coef.traffic + coef.narrow_traffic / config.columns
    if _splits_sectors(problem, config):
        traffic += coef.split_sector_traffic

    fixed = coef.start + sinks.cycles(spec, config.y_block)
    if problem.traits.is_tf32:  # XLA rounds the weights first
        fixed += cost.pass_cycles(spec, 0)
    return _Work(products, epilogue, store, traffic * cost.memory_cycles(spec), fixed)


def _phases(problem: Problem) -> int:
    planes, rows, columns = taps_of(problem)
    return planes.phases * rows.phases * columns.phases


def _splits_sectors(problem: Problem, config: Config) -> bool:
    """Whether two tiles each write a part of the same 32 bytes, which L2 must then merge."""
    pixel_bytes = round_up(problem.group_features * problem.out_dtype.itemsize, ALIGNMENT)
    if pixel_bytes % 32 == 0:
        return False
    return geometry.weight_tiles(problem, config) * taps_of(problem)[-1].phases > 1


def _weight_tap_cycles(spec: Spec, config: Config) -> float:
    problem = spec.problem
    if geometry.features_lead(problem):
        rows = config.features * _row_cycles(spec, config.tile_k, problem.channels)
    else:
        rows = config.tile_k * _row_cycles(spec, config.features, problem.features)
    outside = 1 - problem.group_features / round_up(problem.group_features, config.features)
    return rows + spec.coefficients[Coefficients].outside_row * outside * config.features


def _row_cycles(spec: Spec, width: int, channels: int) -> float:
    """TMA's time goes by rows, and a row that it must fill with zeros costs more."""
    problem, coef = spec.problem, spec.coefficients[Coefficients]
    size = tiling.row_bytes(width * problem.dtype.itemsize)
    row = coef.row + coef.row_byte * size
    if channels * problem.dtype.itemsize % size:
        row *= coef.straddling
    total = width * problem.dtype.itemsize // size * row
    return total + coef.ragged_row if channels // problem.groups < width else total
