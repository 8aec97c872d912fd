"""Padding with the input's own pixels. A `Problem` pads with zeros, so this is a copy before it.

`jnp.pad` would slice a sharded batch, and takes a step for each reflection of a wide padding.
"""

import dataclasses
import enum
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.api import deferred
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.util import mesh_types
from pallas_conv._src.util.integers import cdiv


class Mode(enum.StrEnum):
    ZEROS = "zeros"
    REFLECT = "reflect"
    EDGE = "edge"
    CIRCULAR = "circular"


def apply(mode: Mode, call: Call, x: deferred.Input) -> tuple[Call, deferred.Input]:
    """The call and the input that give a channels-last `call` with its padding in this mode."""
    if mode == Mode.ZEROS:
        return call, x
    pads = [n for axis in call.problem.axes for n in (axis.low, axis.high)]
    if any(map(jax.export.is_symbolic_dim, pads)):
        raise ValueError(
            f"padding_mode='{mode}' needs a padding that does not depend on a symbolic size, "
            "as 'SAME' does with a stride. Give the padding as numbers"
        )
    try:
        return _with_copy(mode, call, x)
    except jax.errors.InconclusiveDimensionOperation as error:
        raise ValueError(
            f"padding_mode='{mode}' needs a symbolic size to be known to exceed its padding, "
            f"as 'h + 8' is; got x of shape {call.problem.x_shape}"
        ) from error


def _with_copy(mode: Mode, call: Call, x: deferred.Input) -> tuple[Call, deferred.Input]:
    """Negative padding stays in the call, so it crops only after the other end has been padded."""
    axes = list(call.problem.axes)
    for index, axis in enumerate(call.problem.axes):
        low, high = max(axis.low, 0), max(axis.high, 0)
        if low == high == 0:
            continue
        if axis.size == 0:
            raise ValueError(
                f"padding_mode='{mode}' needs a pixel along each axis that it pads; "
                f"got x of shape {call.problem.x_shape}"
            )
        if isinstance(x, deferred.Deferred):  # XLA runs it in the pass that makes the copy
            call, x = deferred.noting(call, "the padding is a copy of its result"), x.compute()
        x = _padded(mode, x, 1 + index, low, high)
        axes[index] = dataclasses.replace(
            axis, size=low + axis.size + high, low=axis.low - low, high=axis.high - high
        )
    return call.with_problem(axes=tuple(axes)), x


def _padded(mode: Mode, x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    if sharding := mesh_types.explicit_sharding(jax.typeof(x)):  # a split axis cannot be sliced
        splits = mesh_types.mesh_axes(sharding, x.ndim)
        splits[axis] = ()
        x = jax.reshard(x, sharding.update(spec=mesh_types.spec(splits)))
    parts = [x]
    if low:
        parts.insert(0, jnp.flip(_continuation(mode, jnp.flip(x, axis), axis, low), axis))
    if high:
        parts.append(_continuation(mode, x, axis, high))
    return lax.concatenate(parts, axis)


def _continuation(mode: Mode, x: jax.Array, axis: int, count: int) -> jax.Array:
    """The `count` pixels that follow the last one."""
    size, pixels = x.shape[axis], functools.partial(lax.slice_in_dim, x, axis=axis)
    if mode == Mode.EDGE or size == 1:
        period = pixels(size - 1, size)
    elif mode == Mode.CIRCULAR:
        period = pixels(0, min(count, size))
    elif count < size:
        period = jnp.flip(pixels(size - 1 - count, size - 1), axis)
    else:  # back to the first pixel, and forward again
        period = lax.concatenate([jnp.flip(pixels(0, size - 1), axis), pixels(1, size)], axis)
    repeats = [1] * x.ndim
    repeats[axis] = cdiv(count, period.shape[axis])
    return lax.slice_in_dim(jnp.tile(period, repeats), 0, count, axis=axis)
