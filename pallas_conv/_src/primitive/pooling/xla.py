"""The pooling primitive's meaning, in lax's operations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.spec.pooling import ARGMAX_DTYPE
from pallas_conv._src.spec.problem import Axis, span


def run(call: PoolCall, first: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    if call.operation == "sum":
        return [_sum_gradient(call, first) if call.computes == "dx" else _sum(call, first)]
    window = _window(call.axes)
    if call.computes == "dx":
        del window["base_dilation"], window["window_dilation"]
        return [lax.select_and_scatter_add_p.bind(first, rest[0], select_prim=lax.ge_p, **window)]
    if call.computes == "dy":
        return [lax.select_and_gather_add_p.bind(first, rest[0], select_prim=lax.ge_p, **window)]
    y = lax.reduce_window_max_p.bind(first, **window)
    return [y] if call.computes == "y" else [y, _argmax(call, first)]


def _window(axes: Sequence[Axis]) -> dict[str, Any]:
    return {
        "window_dimensions": tuple(axis.taps for axis in axes),
        "window_strides": tuple(axis.stride for axis in axes),
        "padding": tuple((axis.low, axis.high) for axis in axes),
        "base_dilation": (1,) * len(axes),
        "window_dilation": (1,) * len(axes),
    }


def _sum(call: PoolCall, x: jax.Array) -> jax.Array:
    return _divided(call, lax.reduce_window_sum_p.bind(x, **_window(call.axes)))


def _sum_gradient(call: PoolCall, dy: jax.Array) -> jax.Array:
    spacing = [
        (back.low, back.high, back.lhs_dilation - 1) for back in map(Axis.adjoint, call.axes)
    ]
    spread = lax.pad(_divided(call, dy), call.dtype.type(0), spacing)
    return lax.reduce_window_sum_p.bind(spread, **_window([Axis(taps=a.taps) for a in call.axes]))


def _divided(call: PoolCall, array: jax.Array) -> jax.Array:
    return array if call.divisor == 1 else array / call.divisor


def _argmax(call: PoolCall, x: jax.Array) -> jax.Array:
    """Computes the argmax, which XLA drops unless a kernel computes the gradient."""
    padded = lax.pad(x, call.dtype.type(-np.inf), [(a.low, a.high, 0) for a in call.axes])
    extents = [span(axis.outputs, axis.stride) for axis in call.axes]
    strides = [axis.stride for axis in call.axes]
    best, *others = (
        lax.slice(padded, start, np.add(start, extents).tolist(), strides)
        for start in np.ndindex(*(axis.taps for axis in call.axes))
    )
    argmax = jnp.zeros_like(best, ARGMAX_DTYPE)
    for tap, value in enumerate(others, 1):
        stays = best >= value
        best, argmax = jnp.where(stays, best, value), jnp.where(stays, argmax, np.uint8(tap))
    return argmax
