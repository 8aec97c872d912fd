"""Judges whether a fusion that `accelerate` has found to be legal is worth offering to a kernel.

These questions come up while a function is traced, before its GPU is known, so their limits are
measured on Hopper and serve every card. They concern work that several launches share. What one
launch can decide alone is left to the search, which may still hand a prologue or a sum to XLA.
"""

import math
from collections.abc import Sequence

import numpy as np

from pallas_conv._src.spec.problem import Problem

# With so many products for each output, a layer waits for them, and one more store is hidden.
_PRODUCTS_THAT_HIDE_A_STORE = 1024
# With more products for each element, a weight gradient loads it so often that a pass costs less.
_MAX_PRODUCTS_AFTER_A_DW_PROLOGUE = 768
# With fewer channels, XLA is faster on one sum over a whole image than on one for each channel.
_MIN_CHANNELS_TO_SUM_APART = 8
# A `foreach` of fewer jobs is not worth compiling, and a larger job outlasts its own launch.
_MIN_JOBS, _MAX_JOB_BYTES = 4, 8 * 2**20


def why_store_input(layers: Sequence[Problem], loads: int, elements: int | None) -> str | None:
    """Returns why an input of these layers is better stored than computed in each one's prologue.

    The prologue would have so many full-size `loads`, and do arithmetic on so many `elements`.
    That is None if it only joins arrays.
    """
    in_prologues = loads * len(layers)
    if_stored = loads + 1 + len(layers)  # one pass makes it, and each layer reads it
    if in_prologues >= if_stored:
        return f"it would read {loads} arrays in {len(layers)} kernels"
    products = max(
        (each.useful_multiply_adds for each in layers if each.computes == "dw"), default=0
    )
    if elements is not None and products > _MAX_PRODUCTS_AFTER_A_DW_PROLOGUE * elements:
        return "the weight gradient is faster on the stored value"
    return None


def hides_a_store(problem: Problem) -> bool:
    """Returns whether a layer stores one more result for less than a prologue would cost."""
    outputs = max(1, math.prod(problem.result_shape))
    return problem.useful_multiply_adds / outputs >= _PRODUCTS_THAT_HIDE_A_STORE


def is_worth_storing(dtype: np.dtype, layer_dtype: np.dtype, is_free_to_xla: bool) -> bool:
    """Returns whether an epilogue should end in a value of this dtype.

    A value `is_free_to_xla` if it is only widened or reduced, which XLA does as it reads.
    """
    return dtype.itemsize <= layer_dtype.itemsize or not is_free_to_xla


def transfers(are_in_memory: Sequence[bool]) -> int:
    """Returns the cost of full-size loads. An array that is not stored anyway is written too."""
    return sum(1 if is_in_memory else 2 for is_in_memory in are_in_memory)


def is_worth_folding_upsampling(problem: Problem) -> bool:
    """Returns whether the weights should take the repeats. With a stride, `dw` would be slower."""
    return not any(axis.upsampling > 1 and axis.stride > 1 for axis in problem.axes)


def is_worth_summing_apart(channels: int) -> bool:
    """Returns whether a sum over pixels and channels should first be made for each channel."""
    return isinstance(channels, int) and channels >= _MIN_CHANNELS_TO_SUM_APART


def is_worth_gathering(result_bytes: int) -> bool:
    """Returns whether work on parameters is so short that its launch matters."""
    return result_bytes <= _MAX_JOB_BYTES


def is_worth_a_launch(jobs: int) -> bool:
    return jobs >= _MIN_JOBS
