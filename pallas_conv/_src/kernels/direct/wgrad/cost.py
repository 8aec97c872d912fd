"""Estimates the cycles of the direct weight gradient."""

import math

from pallas_conv._src.kernels import cost
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.direct.cost import (
    box_cycles,
    prologue_instructions,
    run_bytes,
    step_cycles,
)
from pallas_conv._src.kernels.direct.geometry import Allocation
from pallas_conv._src.kernels.direct.wgrad.tiles import Config, Sm80Config, boxes, partial_bytes
from pallas_conv._src.kernels.resources_sm80 import Work
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


def min_cycles(spec: Spec, config: Config) -> float:
    """With every load hidden and free."""
    rate = spec.rates.direct
    issue = rate.issue + rate.lone_issue / config.consumers
    return _total(spec, config, step=issue * step_instructions(spec, config))


def cycles(spec: Spec, config: Config, allocation: Allocation) -> float:
    stages, instructions = allocation.stages, step_instructions(spec, config)
    for prologue, box in zip(spec.prologues, boxes(spec.problem, config), strict=True):
        instructions += prologue_instructions(spec, prologue, box)
    multiply = step_cycles(spec, config.consumers, stages.count, instructions)
    copy = spec.rates.direct_wgrad.copy * sum(box_cycles(spec, b) for b in stages.boxes)
    return _total(spec, config, step=cost.smooth_max(multiply, copy))


def step_instructions(spec: Spec, config: Config) -> float:
    rate, products = spec.rates.direct_wgrad, config.columns * config.tap_columns
    row = 2 * products + rate.read * min(config.x_columns(spec.problem), products)
    return config.tap_rows * row + rate.step


def _total(spec: Spec, config: Config, step: float) -> float:
    problem, rate, memory = spec.problem, spec.rates.direct_wgrad, cost.memory_cycles(spec)
    tile = config.split_steps(problem) * step
    tiles = max(cdiv(math.prod(config.grid(problem)), spec.device.cores), config.consumers)
    if problem.features > config.features:  # CTAs far apart in time share lines of memory
        straddles = problem.features * problem.dtype.itemsize % 128 > 0
        wasted = rate.straddled_line if straddles else rate.shared_line
        memory *= 1 + wasted / (config.features * problem.dtype.itemsize)
    partials = rate.partial_traffic * config.split_k * partial_bytes(problem, config)
    partials /= spec.rates.physical.memory_bytes
    return cost.smooth_max(tiles * tile, memory) + partials + rate.start


def sm80_min_cycles(spec: Spec, config: Sm80Config) -> float:
    return resources.min_cycles(spec, _sm80_work(spec, config))


def sm80_cycles(spec: Spec, config: Sm80Config, allocation: resources.Allocation) -> float:
    problem = spec.problem
    work, run = _sm80_work(spec, config), run_bytes(problem, config)
    partials = config.split_k * partial_bytes(problem, config)
    total = resources.cycles(spec, work, allocation, [], run)
    return total + resources.partials_cycles(spec, partials)


def _sm80_work(spec: Spec, config: Sm80Config) -> Work:
    problem = spec.problem
    steps, each = config.split_steps(problem), step_instructions(spec, config)
    for prologue, box in zip(spec.prologues, boxes(problem, config), strict=True):
        each += prologue_instructions(spec, prologue, box)
    multiply_adds = 2 * steps * config.columns * config.tap_rows * config.tap_columns
    return Work(math.prod(config.grid(problem)), steps, steps * each, multiply_adds=multiply_adds)
