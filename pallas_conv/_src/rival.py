"""An estimate of XLA's time, by which "auto" leaves a layer to it."""

import math

from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.kernels import tiling
from pallas_conv._src.problem import Problem

_CORE_MULTIPLY_ADDS_PER_CYCLE = 128  # of one multiprocessor, without its tensor cores
_LAUNCH_CYCLES = 14_000


def is_faster(problem: Problem, epilogue: Epilogue, our_cycles: float, cores: int) -> bool:
    """cuDNN is near the limit on ordinary dense layers, and several times off it on the others."""
    if problem.dtype.itemsize == 1:  # XLA has no fast path for most of these
        return False
    slack = 2 if problem.computes == "dw" else 1.6
    multiply = slack * problem.dtype.itemsize / 2 / tiling.MULTIPLY_ADDS_PER_CYCLE
    if problem.exact_float32:  # cuDNN's transforms save it some products, the more in a gradient
        multiply = (0.5 if problem.computes == "dw" else 0.85) / _CORE_MULTIPLY_ADDS_PER_CYCLE
    elif problem.group_channels == 1:
        multiply = 1 / _CORE_MULTIPLY_ADDS_PER_CYCLE
    memory = tiling.memory_cycles(problem, epilogue)
    limit = tiling.soft_max(multiply * problem.multiply_adds / cores, 1.35 * memory)

    unusual = any(axis.dilation > 1 or axis.lhs_dilation > 1 for axis in problem.axes)
    thin = min(problem.channels, problem.features) < 32 or problem.groups > 1
    handicap = 2 ** (unusual + 2 * thin + (len(problem.axes) == 3))
    result_bytes = math.prod(problem.result_shape) * problem.out_dtype.itemsize
    finish = tiling.pass_cycles(2 * result_bytes) if epilogue.steps else 0
    finish += tiling.apart_cycles(problem, epilogue)
    return handicap * limit + finish + _LAUNCH_CYCLES < our_cycles
