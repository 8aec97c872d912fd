"""Estimates the cycles of the direct weight gradient."""

import math

from pallas_conv._src.kernels import cost, cost_sm80, prologues
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.cost_sm80 import Work
from pallas_conv._src.kernels.direct.cost import Direct, box_cycles, step_cycles
from pallas_conv._src.kernels.direct.geometry import Allocation
from pallas_conv._src.kernels.direct.wgrad.tiles import Config, Sm80Config, boxes, partial_bytes
from pallas_conv._src.spec.coefficients import Section
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


class Coefficients(Section, key="direct_wgrad"):
    start: float
    read: float  # instructions, like the next
    step: float
    copy: float
    shared_line: float  # bytes, like the next
    straddled_line: float
    partial_traffic: float


def min_cycles(spec: Spec, config: Config) -> float:
    """Returns a lower bound, in which every load is hidden and free."""
    coef = spec.coefficients[Direct]
    issue = coef.issue + coef.lone_issue / config.consumers
    return _total(spec, config, step=issue * step_instructions(spec, config))


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    stages, instructions = allocation.stages, step_instructions(spec, config)
    instructions += prologues.instructions(spec, boxes(spec.problem, config))
    issue = step_cycles(spec, config.consumers, stages.count, instructions)
    tma = spec.coefficients[Coefficients].copy * sum(box_cycles(spec, b) for b in stages.boxes)
    return _total(spec, config, step=cost.smooth_max(issue, tma))


def step_instructions(spec: Spec, config: Config) -> float:
    coef, products = spec.coefficients[Coefficients], config.columns * config.tap_columns
    row = 2 * products + coef.read * min(config.x_columns(spec.problem), products)
    return config.tap_rows * row + coef.step


def _total(spec: Spec, config: Config, step: float) -> float:
    problem, coef, memory = spec.problem, spec.coefficients[Coefficients], cost.memory_cycles(spec)
    tile = config.split_steps(problem) * step
    tiles = max(cdiv(math.prod(config.grid(problem)), spec.device.sms), config.consumers)
    if problem.features > config.features:  # CTAs far apart in time share lines of memory
        straddles = problem.features * problem.dtype.itemsize % 128 > 0
        wasted = coef.straddled_line if straddles else coef.shared_line
        memory *= 1 + wasted / (config.features * problem.dtype.itemsize)
    partials = coef.partial_traffic * config.split_k * partial_bytes(problem, config)
    partials /= spec.coefficients.physical.memory_bytes
    return cost.smooth_max(tiles * tile, memory) + partials + coef.start


def sm80_min_cycles(spec: Spec, config: Sm80Config) -> float:
    return cost_sm80.min_cycles(spec, _sm80_work(spec, config))


def sm80_cycles(spec: Spec, config: Sm80Config, allocation: resources.Allocation) -> float:
    problem = spec.problem
    run = cost_sm80.run_length(problem.features, config.features, config.columns)
    partials = config.split_k * partial_bytes(problem, config)
    total = cost_sm80.cycles(spec, _sm80_work(spec, config), allocation, stored=[], run=run)
    return total + cost_sm80.partials_cycles(spec, partials)


def _sm80_work(spec: Spec, config: Sm80Config) -> Work:
    problem = spec.problem
    steps, each = config.split_steps(problem), step_instructions(spec, config)
    each += prologues.instructions(spec, boxes(problem, config))
    multiply_adds = 2 * steps * config.columns * config.tap_rows * config.tap_columns
    return Work(math.prod(config.grid(problem)), steps, steps * each, multiply_adds=multiply_adds)
