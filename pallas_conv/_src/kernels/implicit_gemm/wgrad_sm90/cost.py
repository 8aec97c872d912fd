"""How many cycles Hopper's weight gradient would take with a tile."""

import math

from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sm90 import roles, wgmma
from pallas_conv._src.blocks.sm90.accumulators import Accumulator
from pallas_conv._src.kernels import cost, prologues
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90 import tiles
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90.tiles import Allocation, Config
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


def min_cycles(spec: Spec, config: Config) -> float:
    """With every load hidden and free."""
    return _total(spec, config, step=_multiply_cycles(spec, config))


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    problem, rate = spec.problem, spec.rates.wgrad
    x, dy, stages = allocation.x, allocation.dy, allocation.loaded
    elements = math.prod(x.block) + math.prod(dy.block)
    loaded = sum(math.prod(box.block) * box.dtype.itemsize for box in stages.boxes)
    copy = (loaded + _awkward_bytes(spec, x, dy)) * rate.byte
    waits = [copy, (rate.latency + copy) / (stages.count - tiles.stages_in_use(spec))]
    pairs = zip(spec.prologues, (x, dy), strict=True)
    prologue = sum(prologues.box_cycles(spec, each, box.block) for each, box in pairs)
    transform = prologue
    if allocation.transformed:
        transform += rate.split + rate.split_element * elements * tiles.parts(problem)
    multiply = _multiply_cycles(spec, config) + spec.rates.prologue.sharing * prologue
    return _total(spec, config, step=cost.smooth_max(multiply, transform, *waits))


def _total(spec: Spec, config: Config, step: float) -> float:
    problem, rate = spec.problem, spec.rates.wgrad
    if tiles.parts(problem) > 1:
        step *= rate.split_sharing
    steps = config.split_steps(problem)
    tile = steps * step + rate.stored * config.consumers * config.features * config.tile_n
    waves = cdiv(config.split_k * math.prod(config.tiles(problem)), spec.device.cores)
    total = cost.smooth_max(waves * tile, rate.traffic * cost.memory_cycles(spec)) + rate.start
    if config.split_k > 1:
        partials = config.split_k * tiles.partial_bytes(problem)
        total += cost.pass_cycles(spec, rate.partial_traffic * partials)
    return total


def _multiply_cycles(spec: Spec, config: Config) -> float:
    problem, rate, n = spec.problem, spec.rates.wgrad, config.tile_n
    products = math.comb(tiles.parts(problem) + 1, 2)
    instructions = products * config.consumers * config.features // wgmma.M * config.tile_k // 16
    total = instructions * max(n / 2, rate.left_operand + rate.right_column * n) + rate.step
    if _is_serialised(spec, config):
        total *= rate.serialised
    if problem.exact_float32:
        total += n / config.consumers  # promoting the accumulator
    return total


def _is_serialised(spec: Spec, config: Config) -> bool:
    """With under 32 registers to spare, ptxas spills, and runs one product at a time."""
    registers = roles.consumer_registers(config.consumers, tiles.helpers(spec))
    is_tight = config.features * config.tile_n // 128 + 32 > registers
    return is_tight and tiles.accumulator_type(spec.problem) is Accumulator


def _awkward_bytes(spec: Spec, x: Box, dy: Box) -> float:
    """What rows cost beyond their size, if they end in zeros or lie across cache lines."""
    problem, rate, total = spec.problem, spec.rates.wgrad, 0.0
    if problem.group_channels < x.block[-1]:
        total += rate.ragged_row * x.rows
    if problem.group_features < dy.block[-1]:
        total += rate.ragged_dy_row * dy.rows
    for box, channels in ((x, problem.channels), (dy, problem.features)):
        row = min(box.block[-1], tiles.WIDE)
        if channels > row and channels % row:
            total += rate.straddled_row * math.prod(box.block) / row
    return total
