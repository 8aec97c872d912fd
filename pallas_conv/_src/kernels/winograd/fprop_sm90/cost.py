"""Estimates the cycles of the Winograd kernel."""

import functools
import math

from pallas_conv._src.kernels import cost, sinks, tiling
from pallas_conv._src.kernels.winograd.fprop_sm90.tiles import (
    FEATURES,
    MAX_WEIGHT_STAGES,
    Allocation,
    Config,
)
from pallas_conv._src.spec.coefficients import Section
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


class Coefficients(Section, key="winograd"):
    start: float
    product: float
    shared: float
    float32: float
    weight_latency: float
    input_latency: float
    input_row: float
    transformed_row: float
    finish: float
    instruction: float
    subtile: float
    subtile_with_operands: float
    stat: float


def min_cycles(spec: Spec, config: Config) -> float:
    shape = config.axis, config.consumers, config.images, config.pairs, config.width, config.tile_k
    return _min_cycles(spec, (*shape, config.halo))


@functools.lru_cache(maxsize=16)
def _min_cycles(spec: Spec, tile: tuple[int, int, int, int, int, int, bool]) -> float:
    """With rings as deep as they can be, and room for them all."""
    return _cycles(spec, Config(*tile), input_stages=2, weight_stages=MAX_WEIGHT_STAGES)


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    return _cycles(spec, config, allocation.inputs.count, allocation.weights.count)


def _cycles(spec: Spec, config: Config, input_stages: int, weight_stages: int) -> float:
    problem, coef = spec.problem, spec.coefficients[Coefficients]
    row_bytes, served = config.tile_k * problem.dtype.itemsize, config.served(problem)
    rows, weight_rows = config.operand_box(problem).rows, served * config.consumers * FEATURES
    instructions = served * config.consumers * row_bytes // 32
    # One product of one box. Its operands are written, read by the transform, and written again.
    smem = instructions * (16 + config.pixels / 4) + (3.5 * rows + weight_rows) * row_bytes / 128
    weights = coef.weight_latency * served / (weight_stages - 1)
    transform = (coef.input_latency + coef.input_row * rows) / input_stages
    transform += coef.transformed_row * rows
    multiply = coef.product * instructions * config.pixels
    product = cost.smooth_max(multiply, coef.shared * smem, weights, transform)
    if problem.traits.is_tf32:
        product *= coef.float32
    subtile = coef.subtile_with_operands if spec.epilogue.operands else coef.subtile
    y_block = config.y_block(problem)
    is_ragged = bool(tiling.ragged_axes(problem, y_block))
    each_output = cost.epilogue_instructions(spec, config.images, is_ragged)
    epilogue = coef.finish + coef.instruction * config.pixels * each_output
    epilogue += spec.epilogue.stat_count * coef.stat
    epilogue += config.epilogue_subtiles * subtile
    tile = 4 * math.prod(config.boxes(problem)) * product + epilogue
    total = cdiv(math.prod(config.grid(problem)), spec.device.sms) * tile
    weight_transform = cost.pass_cycles(
        spec, 2 * math.prod(problem.w_shape) * problem.dtype.itemsize
    )
    fixed = weight_transform + coef.start + sinks.cycles(spec, y_block)
    return cost.smooth_max(total, cost.memory_cycles(spec)) + fixed
