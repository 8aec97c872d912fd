"""Estimates the cycles of the Winograd kernel."""

import functools
import math
from typing import NamedTuple

from pallas_conv._src.blocks.sm90 import wgmma
from pallas_conv._src.kernels import cost, sinks
from pallas_conv._src.kernels.winograd.fprop_sm90 import tiles
from pallas_conv._src.kernels.winograd.fprop_sm90.tiles import Allocation, Config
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


class ProductTime(NamedTuple):
    """These are the cycles that each part of an SM spends on one product of a box, all at once."""

    tensor_cores: float
    shared_memory: float
    weights: float  # the wait for them
    transform: float


def min_cycles(spec: Spec, config: Config) -> float:
    shape = config.axis, config.consumers, config.images, config.pairs, config.width, config.tile_k
    return _min_cycles(spec, (*shape, config.halo))


@functools.lru_cache(maxsize=16)
def _min_cycles(spec: Spec, tile: tuple[int, int, int, int, int, int, bool]) -> float:
    """Returns a lower bound, in which every ring is as deep as it can be."""
    return _cycles(spec, Config(*tile), input_stages=2, weight_stages=tiles.MAX_WEIGHT_STAGES)


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    return _cycles(spec, config, allocation.inputs.count, allocation.weights.count)


def _cycles(spec: Spec, config: Config, input_stages: int, weight_stages: int) -> float:
    problem, coef = spec.problem, spec.coefficients[Coefficients]
    product = cost.smooth_max(*product_time(spec, config, input_stages, weight_stages))
    if problem.traits.is_tf32:
        product *= coef.float32
    y_block = config.y_block(problem)
    subtile = coef.subtile_with_operands if spec.epilogue.operands else coef.subtile
    epilogue = coef.finish + coef.instruction * config.pixels * sinks.instructions(spec, y_block)
    epilogue += spec.epilogue.stat_count * coef.stat + config.epilogue_subtiles * subtile
    tile = 4 * math.prod(config.boxes(problem)) * product + epilogue  # a box gives four products

    waves = cdiv(math.prod(config.grid(problem)), spec.device.sms)
    weights = cost.pass_cycles(spec, 2 * math.prod(problem.w_shape) * problem.dtype.itemsize)
    steady_state = cost.smooth_max(waves * tile, cost.memory_cycles(spec))
    return weights + coef.start + steady_state + sinks.cycles(spec, y_block)


def product_time(spec: Spec, config: Config, input_stages: int, weight_stages: int) -> ProductTime:
    problem, coef = spec.problem, spec.coefficients[Coefficients]
    row_bytes, served = config.tile_k * problem.dtype.itemsize, config.served(problem)
    rows, weight_rows = config.operand_box(problem).rows, served * config.consumers * tiles.FEATURES
    instructions = served * config.consumers * row_bytes // wgmma.K_BYTES
    # The operands are written by TMA, read by the transform, written again, and read by wgmma.
    staged = (3.5 * rows + weight_rows) * row_bytes
    multiplied = instructions * (wgmma.M + config.pixels) * wgmma.K_BYTES
    loading = (coef.input_latency + coef.input_row * rows) / input_stages
    return ProductTime(
        tensor_cores=coef.product * instructions * config.pixels,
        shared_memory=coef.shared * (staged + multiplied) / cost.BANK_BYTES,
        weights=coef.weight_latency * served / (weight_stages - 1),
        transform=loading + coef.transformed_row * rows,
    )
