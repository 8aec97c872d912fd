"""The input gradient of a patch embedding is one matrix product, whose rows XLA puts in place.

As a strided layer's, it would read all of `dy` again for each of many phases. On large images that
is more than the L2 cache holds.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.kernels.rewrites.adjoint import as_adjoint
from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite, linear
from pallas_conv._src.spec.problem import Axis, Problem, channel_multiple
from pallas_conv._src.util.integers import round_up

_MIN_PIXELS = 64  # of a patch
_COPY = 8  # elements that are read from the L2 cache in the time that one is copied


def fold_patches(problem: Problem) -> Rewrite | None:
    """Folds such a gradient, or the transposed layer that turns tokens back into patches."""
    if problem.computes == "dw":
        return None
    as_gradient = as_adjoint(problem) if problem.computes == "y" else Rewrite(problem)
    return as_gradient.then(_fold) if _gains(as_gradient.problem) else None


def _gains(problem: Problem) -> bool:
    axes, pixels = problem.axes, math.prod(axis.taps for axis in problem.axes)
    are_disjoint = all(a.taps == a.stride and a.dilation == a.lhs_dilation == 1 for a in axes)
    if not are_disjoint or pixels < _MIN_PIXELS or problem.groups > 1:
        return False
    # A thin layer's row of taps would be folded into its channels, and so be one phase.
    is_thin = problem.channels < channel_multiple(problem.dtype)
    phases = pixels // axes[-1].taps if is_thin else pixels
    return phases * problem.features >= _COPY * pixels * problem.channels


def _fold(problem: Problem) -> Rewrite:
    axes, rank, patch_size = problem.axes, len(problem.axes), math.prod(problem.w_shape[:-1])
    channels = round_up(patch_size, channel_multiple(problem.dtype))
    tokens = tuple(Axis(axis.outputs) for axis in axes)
    folded = replace(problem, axes=tokens, channels=channels, channels_first=False)

    def fold_input(x: jax.Array) -> jax.Array:
        """Only its transpose runs, which puts the rows of the product in place."""
        edges = [(axis.low, axis.exact_high(axis.outputs), 0) for axis in axes]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
        x = x.reshape(len(x), *(n for axis in axes for n in (axis.outputs, axis.taps)), -1)
        x = jnp.moveaxis(x, range(1, 2 * rank, 2), range(1, rank + 1)).reshape(-1, patch_size)
        return jnp.pad(x, [(0, 0), (0, channels - patch_size)]).reshape(folded.x_shape)

    def fold_weights(w: jax.Array) -> jax.Array:
        w = jnp.pad(w.reshape(patch_size, -1), [(0, channels - patch_size), (0, 0)])
        return w.reshape(folded.w_shape)

    size = math.prod(folded.x_shape)
    copy = Copy("XLA puts the patches in place", 2 * size * problem.out_dtype.itemsize)
    rewrite = linear(problem, folded, fold_input, fold_weights)
    largest = max(size, math.prod(folded.w_shape))
    return replace(rewrite, copies=(copy,), largest=largest, moves_result=True)
