"""Folds nearest upsampling into the weights, so that the larger image is never made.

To repeat each pixel `f` times is to insert zeros, and then to convolve with `f` ones. That second
convolution moves onto the taps. For 3×3 taps after 2×2 upsampling, 4/9 of the products are left.

The sums of taps are rounded to the layer's dtype. So that this is the weights' only rounding, an
upsampled 16-bit layer may be given them in float32.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite, linear
from pallas_conv._src.spec.problem import Axis, Problem, span


def why_not(problem: Problem) -> str | None:
    upsampled = [axis for axis in problem.axes if axis.upsampling > 1]
    if upsampled and problem.traits.is_quantised:
        return f"sums of taps, which stand for the upsampling, do not fit in {problem.dtype}"
    # The folded weights would have zeros among them, which spread an infinity as NaNs.
    if any(a.lhs_dilation > 1 or (a.taps > 1 and a.dilation > a.upsampling) for a in upsampled):
        return "the kernels take upsampling with no lhs_dilation, and no dilation over its factor"
    return None


def loses_accuracy(problem: Problem, weights: np.dtype) -> bool:
    """Says whether folding adds a rounding or an overflow, on weights that come from this dtype."""
    adds_taps = any(axis.taps > 1 and axis.dilation < axis.upsampling for axis in problem.axes)
    if not adds_taps or problem.computes == "dw":
        return False
    return weights.itemsize < problem.acc_dtype.itemsize or problem.dtype == jnp.float16


def folded_axis(axis: Axis) -> Axis:
    if not (extra := axis.upsampling - 1):
        return axis
    return Axis(
        size=axis.size,
        taps=span(axis.taps, axis.dilation) + extra,
        stride=axis.stride,
        low=axis.low + extra,
        high=axis.high + extra,
        lhs_dilation=axis.upsampling,
    )


def fold_upsampling(problem: Problem) -> Rewrite:
    if not problem.is_upsampled:
        return Rewrite(problem)
    folded = replace(problem, axes=tuple(map(folded_axis, problem.axes)))
    if problem.computes == "dw":  # its taps are still to be added
        folded = replace(folded, out_dtype=problem.acc_dtype)

    def sum_taps(w: jax.Array) -> jax.Array:
        sums = w.astype(jnp.float32)
        for index, axis in enumerate(problem.axes):
            sums = _sum_neighbours(sums, index, axis)
        return sums.astype(w.dtype if problem.computes == "dw" else problem.dtype)

    elements = math.prod(folded.w_shape)
    copy = Copy("the upsampling is folded into the weights", 2 * elements * problem.dtype.itemsize)
    return replace(linear(problem, folded, None, sum_taps), copies=(copy,), largest=elements)


def _sum_neighbours(w: jax.Array, index: int, axis: Axis) -> jax.Array:
    def shifted(shift: int) -> jax.Array:
        edges = [(0, 0, 0)] * w.ndim
        edges[index] = (shift, axis.upsampling - 1 - shift, axis.dilation - 1)
        return lax.pad(w, jnp.zeros((), w.dtype), edges)

    if axis.upsampling == 1:
        return w
    return sum(map(shifted, range(1, axis.upsampling)), start=shifted(0))
