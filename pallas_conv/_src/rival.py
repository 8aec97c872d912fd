"""An estimate of XLA's time, by which "auto" leaves a layer to it."""

import math

import jax.numpy as jnp

from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.kernels import tiling
from pallas_conv._src.problem import Problem

# Multiply-adds in a cycle of one multiprocessor, by the size of the dtype, and in true float32.
_RATES, _EXACT_RATE = {1: 4096, 2: 2048, 4: 1024}, 160
_SLACK = 1.35  # cuDNN is seldom nearer to the hardware's limit, nor our own estimates to the truth
_LAUNCH_CYCLES = 10_000


def is_faster(problem: Problem, epilogue: Epilogue, our_cycles: float, cores: int) -> bool:
    """cuDNN is near the limit on ordinary dense layers, and several times off it on the others."""
    unusual = any(axis.dilation > 1 or axis.lhs_dilation > 1 for axis in problem.axes)
    thin = min(problem.channels, problem.features) < 32
    handicap = 2 ** (unusual + 2 * (thin or problem.groups > 1) + (len(problem.axes) == 3))
    if problem.dtype == jnp.float32 and problem.computes == "dw" and not problem.exact_float32:
        handicap *= 1.5
    rate = _EXACT_RATE if problem.exact_float32 else _RATES[problem.dtype.itemsize]
    limit = max(problem.multiply_adds / rate / cores, tiling.memory_cycles(problem, epilogue))
    finish = 0.0
    if epilogue.steps:  # one more pass over the result
        finish = tiling.pass_cycles(
            2 * math.prod(problem.result_shape) * problem.out_dtype.itemsize
        )
    slack = 1 if problem.exact_float32 else _SLACK
    return handicap * slack * limit + finish + _LAUNCH_CYCLES < our_cycles
