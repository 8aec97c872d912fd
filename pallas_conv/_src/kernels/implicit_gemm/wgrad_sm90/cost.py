"""Estimates the cycles of Hopper's weight gradient."""

import math
from typing import NamedTuple

from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sm90 import roles, wgmma
from pallas_conv._src.blocks.sm90.accumulators import Accumulator
from pallas_conv._src.kernels import cost, prologues
from pallas_conv._src.kernels.implicit_gemm.wgrad_geometry import partial_bytes
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90 import tiles
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90.tiles import Allocation, Config
from pallas_conv._src.spec.coefficients import Section
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


class Coefficients(Section, key="wgrad"):
    start: float
    left_operand: float
    right_column: float
    step: float
    serialised: float  # the time of such products over that of others
    ragged_row: float  # bytes, like the next two
    ragged_dy_row: float
    straddled_row: float
    byte: float
    split: float
    split_element: float
    split_sharing: float  # the transform stage shares the memory that it writes
    latency: float
    stored: float
    traffic: float
    partial_traffic: float


class StepTime(NamedTuple):
    """These are the cycles that each part of an SM spends on a step. They all work at once."""

    products: float
    transform: float
    tma: float
    latency: float  # of a load, shared among those that are on their way


def min_cycles(spec: Spec, config: Config) -> float:
    """Returns a lower bound, in which every load is hidden and free."""
    return _total(spec, config, step=_multiply_cycles(spec, config))


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    return _total(spec, config, step=cost.smooth_max(*step_time(spec, config, allocation)))


def step_time(spec: Spec, config: Config, allocation: Allocation) -> StepTime:
    coef = spec.coefficients[Coefficients]
    x, dy, ring = allocation.x, allocation.dy, allocation.loaded
    tma = coef.byte * (sum(box.bytes for box in ring.boxes) + _awkward_bytes(spec, x, dy))
    transform = prologue = prologues.cycles(spec, (x, dy))
    if allocation.transformed:
        elements = math.prod(x.block) + math.prod(dy.block)
        transform += coef.split + coef.split_element * elements * tiles.parts(spec.problem)
    lost = spec.coefficients[prologues.Coefficients].sharing * prologue
    latency = (coef.latency + tma) / (ring.count - tiles.stages_in_use(spec))
    return StepTime(_multiply_cycles(spec, config) + lost, transform, tma, latency)


def _total(spec: Spec, config: Config, step: float) -> float:
    problem, coef = spec.problem, spec.coefficients[Coefficients]
    if tiles.parts(problem) > 1:
        step *= coef.split_sharing
    steps = config.split_steps(problem)
    tile = steps * step + coef.stored * config.consumers * config.features * config.tile_n
    waves = cdiv(math.prod(config.grid(problem)), spec.device.sms)
    total = cost.smooth_max(waves * tile, coef.traffic * cost.memory_cycles(spec)) + coef.start
    if config.split_k > 1:
        partials = config.split_k * partial_bytes(problem)
        total += cost.pass_cycles(spec, coef.partial_traffic * partials)
    return total


def _multiply_cycles(spec: Spec, config: Config) -> float:
    problem, coef, n = spec.problem, spec.coefficients[Coefficients], config.tile_n
    products = math.comb(tiles.parts(problem) + 1, 2)
    instructions = products * config.consumers * config.features // wgmma.M * config.tile_k // 16
    total = instructions * max(n / 2, coef.left_operand + coef.right_column * n) + coef.step
    if _is_serialised(spec, config):
        total *= coef.serialised
    if problem.exact_float32:
        total += n / config.consumers  # promoting the accumulator
    return total


def _is_serialised(spec: Spec, config: Config) -> bool:
    """Says whether ptxas, with too few registers to spare, runs one product at a time."""
    registers = roles.consumer_registers(config.consumers, tiles.helpers(spec))
    is_tight = config.features * config.tile_n // THREADS + wgmma.SPARE_REGISTERS > registers
    return is_tight and tiles.accumulator_type(spec.problem) is Accumulator


def _awkward_bytes(spec: Spec, x: Box, dy: Box) -> float:
    """Estimates what rows cost beyond their size, if they end in zeros or cross cache lines."""
    problem, coef, total = spec.problem, spec.coefficients[Coefficients], 0.0
    if problem.group_channels < x.block[-1]:
        total += coef.ragged_row * x.rows
    if problem.group_features < dy.block[-1]:
        total += coef.ragged_dy_row * dy.rows
    for box, channels in ((x, problem.channels), (dy, problem.features)):
        row = min(box.block[-1], tiles.WIDE)
        if channels > row and channels % row:
            total += coef.straddled_row * math.prod(box.block) / row
    return total
