"""Sums of 8-bit products that are too long for int32, and so are added as float32 pieces."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from pallas_conv._src.primitive.call import Call

type Convolve = Callable[[Call, jax.Array, jax.Array], jax.Array]

# The largest magnitude of one product.
UNSIGNED_PRODUCT = 255 * 255
_LARGEST_PRODUCT = {np.dtype(np.int8): 128 * 128, np.dtype(np.uint8): UNSIGNED_PRODUCT}


def may_overflow(call: Call, largest_product: int | None = None) -> bool:
    """Says whether a forward convolution's int32 sums could wrap, by default for any values."""
    largest_product = largest_product or _LARGEST_PRODUCT.get(call.problem.dtype)
    terms = math.prod(call.problem.w_shape[:-1])
    if largest_product is None or call.problem.computes != "y" or not isinstance(terms, int):
        return False
    return terms * largest_product > np.iinfo(np.int32).max


def in_pieces(
    convolve: Convolve, call: Call, x: jax.Array, w: jax.Array, largest_product: int | None = None
) -> jax.Array:
    """Sums `convolve`, which gives floats, over parts of the filter that cannot overflow."""
    if not may_overflow(call, largest_product):
        return convolve(call, x, w)
    halves = _channel_halves if call.problem.group_channels > 1 else _tap_halves
    first, second = (in_pieces(convolve, *half, largest_product) for half in halves(call, x, w))
    return first + second


def _channel_halves(
    call: Call, x: jax.Array, w: jax.Array
) -> Iterator[tuple[Call, jax.Array, jax.Array]]:
    groups, count = call.problem.groups, call.problem.group_channels
    x_axis, w_axis = call.layout.lhs_spec[1], call.layout.rhs_spec[1]
    grouped = x.reshape(*x.shape[:x_axis], groups, count, *x.shape[x_axis + 1 :])
    for start, stop in ((0, count // 2), (count // 2, count)):
        half = call.with_problem(channels=groups * (stop - start))
        x_half = jax.lax.slice_in_dim(grouped, start, stop, axis=x_axis + 1)
        w_half = jax.lax.slice_in_dim(w, start, stop, axis=w_axis)
        yield half, x_half.reshape(half.shape("x")), w_half


def _tap_halves(
    call: Call, x: jax.Array, w: jax.Array
) -> Iterator[tuple[Call, jax.Array, jax.Array]]:
    axes = list(call.problem.axes)
    index, axis = max(enumerate(axes), key=lambda entry: entry[1].taps)
    for start, stop in ((0, axis.taps // 2), (axis.taps // 2, axis.taps)):
        axes[index] = dataclasses.replace(
            axis,
            taps=stop - start,
            low=axis.low - start * axis.dilation,
            high=axis.high - (axis.taps - stop) * axis.dilation,
        )
        w_half = jax.lax.slice_in_dim(w, start, stop, axis=call.layout.rhs_spec[2 + index])
        yield call.with_problem(axes=tuple(axes)), x, w_half
