"""What every estimate of time shares. All times are in cycles."""

import functools
import math
from collections.abc import Sequence

from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.spec import Spec

_FREE_STEPS = ("constant", "convert_element_type", "neg", "abs", "operand")
_SLOW_STEPS = ("logistic", "tanh", "exp", "erf", "erfc", "div", "log", "log1p", "expm1", "pow")


def smooth_max(*times: float) -> float:
    """The time of activities that overlap, but not perfectly."""
    total = 0.0
    for time in times:
        total += time**5
    return total**0.2


@functools.lru_cache(maxsize=256)
def memory_cycles(spec: Spec) -> float:
    """The time to read every input and write every result once."""
    problem, epilogue = spec.problem, spec.epilogue
    result = math.prod(problem.result_shape)
    lhs, rhs = map(math.prod, problem.input_shapes)
    touched = math.prod(min(1, axis.taps / axis.stride) for axis in problem.axes)
    touched *= (problem.pixel_pitch or problem.channels) / problem.channels
    traffic = (lhs * touched + rhs) * problem.dtype.itemsize
    traffic += sum(result * dtype.itemsize for dtype in (problem.out_dtype, *epilogue.saved_dtypes))
    traffic += sum(operand.bytes for operand in epilogue.operands)
    uncached = max(traffic / 2, traffic - spec.rates.common.cached_bytes)
    return uncached / spec.rates.physical.memory_bytes


def pass_cycles(spec: Spec, traffic: float) -> float:
    """The time of one more kernel, which XLA writes and which only moves bytes."""
    rate = spec.rates.common
    return rate.pass_start + rate.pass_traffic * traffic / spec.rates.physical.memory_bytes


@functools.lru_cache(maxsize=256)
def epilogue_instructions(spec: Spec, images: int, is_ragged: bool) -> float:
    """Roughly, for each output of a tile of so many images."""
    epilogue, rate = spec.epilogue, spec.rates.common
    steps = [*epilogue.steps, *(epilogue.stats.steps if epilogue.stats else ())]
    slow = sum(step.operation in _SLOW_STEPS for step in steps)
    plain = sum(step.operation not in _FREE_STEPS for step in steps) - slow + epilogue.stat_count
    if is_ragged and epilogue.stats:  # each term is masked
        plain += epilogue.stat_count + 1
    operands = rate.operand * tiles_read(epilogue, images)
    return rate.store + rate.step * plain + rate.slow_step * slow + operands


def tiles_read(epilogue: Epilogue, images: int = 1) -> int:
    """The operands that are more than a value for each feature."""
    return sum(not operand.is_vector(images) for operand in epilogue.operands)


def partials_cycles(spec: Spec, tile: Sequence[int]) -> float:
    """The time to write each (image, plane, row, column) tile's partial stats, and to add them."""
    if not spec.epilogue.stats:
        return 0
    partials = spec.epilogue.stat_count * math.prod(spec.problem.y_shape) / math.prod(tile[:4])
    return pass_cycles(spec, 2 * 4 * partials)


def separate_stats_cycles(spec: Spec) -> float:
    """The time of the two kernels in which XLA would make the stats, from the stored result."""
    problem, epilogue = spec.problem, spec.epilogue
    if not epilogue.stats:
        return 0
    loads = (step for step in epilogue.stats.steps if step.operation == "operand")
    traffic = math.prod(problem.result_shape) * problem.out_dtype.itemsize
    traffic += sum(epilogue.operands[int(step.detail)].bytes for step in loads)
    return pass_cycles(spec, traffic) + pass_cycles(spec, 0)
