"""Folds runs of neighbouring pixels into channels, for long filters on few channels.

A run starts wherever an output does, which leaves a stride of 1, and the filter has one tap for
each run in its window. If the runs are as long as the stride, as in most Fourier transforms, that
is only a reshape. A transposed layer is the adjoint of such a one, so its runs become features.

The filter is never padded to a whole number of runs, as a zero tap would spread a NaN to outputs
that do not read it. The runs overlap instead, and two that share a tap each take half of it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.kernels.rewrites.adjoint import as_adjoint
from pallas_conv._src.kernels.rewrites.dilation import in_rows
from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite, linear, not_kept
from pallas_conv._src.spec.problem import FEW_CHANNELS, Axis, Problem, channel_multiple
from pallas_conv._src.util.integers import cdiv, round_up

_MIN_TAPS = 40
_MIN_STRIDE = 8
_STEP = 32  # channels that keep the tensor cores busy
_TILE = 64  # features
_SECTOR = 8  # float32 sums that the cache moves as one
_MAX_SHARED_HALO = 128  # pixels. With more, each tap loads a box of its own
# Rough costs of an element, in the tensor cores' products.
_COPY = 512  # to write it and read it again
_LOAD = 160  # to read it from the L2 cache


class _Runs(NamedTuple):
    """These runs cover one window. The last ends where the filter does."""

    taps: int  # one for each run
    spacing: int  # in pixels, and a multiple of the stride
    length: int  # under twice the spacing

    @classmethod
    def of(cls, taps: int, spacing: int) -> "_Runs":
        count = max(1, taps // spacing)
        return cls(count, spacing, taps - (count - 1) * spacing)


def fold_long_filter(problem: Problem) -> Rewrite | None:
    """Folds the last real axis, if the tensor cores gain by it."""
    index = max((i for i, axis in enumerate(problem.axes) if axis != Axis()), default=0)
    axis = problem.axes[index]
    if problem.groups > 1 or axis.taps < _MIN_TAPS or axis.dilation > 1:
        return None
    if problem.traits.is_quantised:  # half a tap would be rounded
        return None
    if axis.lhs_dilation == 1 and _is_thin(problem.channels, problem.features, axis.stride):
        return _fold(problem, index)
    if axis.stride == 1 and _is_thin(problem.features, problem.channels, axis.lhs_dilation):
        return as_adjoint(problem).then(_fold, index)
    return None


def _is_thin(channels: int, features: int, stride: int) -> bool:
    if stride >= _MIN_STRIDE:
        return channels < _STEP
    # With fewer filters the copy would be most of the work.
    return channels <= FEW_CHANNELS and features >= 16


def _fold(problem: Problem, index: int) -> Rewrite:
    axis, runs = problem.axes[index], _cheapest_runs(problem, problem.axes[index])
    dilation = runs.spacing // axis.stride if runs.taps > 1 else 1
    in_place = _is_reshape(problem, axis, runs)
    if in_place:
        channels = runs.length * problem.channels
        new = Axis(axis.size // axis.stride, runs.taps, low=axis.low // axis.stride)
        new = replace(new, high=new.exact_high(axis.outputs))
    else:
        channels = round_up(runs.length * problem.channels, _STEP)
        new = Axis(axis.outputs + (runs.taps - 1) * dilation, runs.taps, dilation=dilation)
    axes = (*problem.axes[:index], new, *problem.axes[index + 1 :])
    folded = replace(problem, axes=axes, channels=channels, channels_first=False)
    if problem.computes != "y" and runs.length > axis.stride:  # what overlaps is still to be added
        folded = replace(folded, out_dtype=problem.acc_dtype)

    def fold_input(x: jax.Array) -> jax.Array:
        if not in_place:
            x = _gather(x.reshape(-1, axis.size, problem.channels), axis, runs, new.size, channels)
        return x.reshape(folded.x_shape)

    def unfold_input(dx: jax.Array) -> jax.Array:
        dx = dx.reshape(-1, new.size, channels)[..., : runs.length * problem.channels]
        dx = _overlap_add(dx.reshape(-1, new.size, runs.length, problem.channels), axis)
        return dx.reshape(problem.x_shape).astype(problem.out_dtype)

    def fold_weights(w: jax.Array) -> jax.Array:
        w = _weights(w.reshape(-1, axis.taps, problem.channels, problem.features), runs)
        w = w.reshape(-1, runs.length * problem.channels, problem.features)
        return jnp.pad(w, [(0, 0), (0, channels - w.shape[1]), (0, 0)]).reshape(folded.w_shape)

    rewrite = linear(problem, folded, fold_input, fold_weights)
    rewrite = replace(rewrite, moves_result=problem.computes == "dx")
    if in_place:
        return replace(rewrite, copies=(Copy("the stride is folded into channels", 0),))
    if problem.computes == "dx":
        rewrite = replace(rewrite, result=unfold_input)
    itemsize = (folded.out_dtype if problem.computes == "dx" else problem.dtype).itemsize
    moved = (math.prod(problem.x_shape) + math.prod(folded.x_shape)) * itemsize
    copy = Copy(f"runs of {runs.length} pixels are copied into channels", moved)
    padded = math.prod(problem.x_shape) // axis.size * (new.size * axis.stride + runs.length)
    largest = max(padded, math.prod(folded.x_shape), math.prod(folded.w_shape))
    rewrite = replace(not_kept(rewrite), copies=(copy,), largest=largest)
    if _has_long_halo(axis, runs) and _fills_rows(problem, axis, runs):
        return rewrite.then(in_rows, dilation)
    return rewrite


def _cheapest_runs(problem: Problem, axis: Axis) -> _Runs:
    """Picks the runs. Long ones make a larger copy, and short ones waste more and load more."""

    def cost(runs: _Runs) -> int:
        channels = round_up(runs.length * problem.channels, _STEP)
        tap = channels * round_up(problem.features, _TILE)
        if _has_long_halo(axis, runs) and not _fills_rows(problem, axis, runs):
            tap = max(tap, _LOAD * (problem.features if problem.computes == "dx" else channels))
        return runs.taps * tap + (0 if _is_reshape(problem, axis, runs) else _COPY * channels)

    strides = range(1, min(cdiv(axis.taps, axis.stride), 2 * _STEP) + 1)
    return min((_Runs.of(axis.taps, count * axis.stride) for count in strides), key=cost)


def _has_long_halo(axis: Axis, runs: _Runs) -> bool:
    return runs.spacing > axis.stride and axis.taps - runs.length > _MAX_SHARED_HALO * axis.stride


def _fills_rows(problem: Problem, axis: Axis, runs: _Runs) -> bool:
    """Says whether the dilation of the runs can become an axis, with no further copy."""
    has_spare_axis = len(problem.axes) < 3 and axis == problem.axes[-1]
    return has_spare_axis and axis.outputs % (runs.spacing // axis.stride) == 0


def _is_reshape(problem: Problem, axis: Axis, runs: _Runs) -> bool:
    is_aligned = axis.stride * problem.channels % channel_multiple(problem.dtype) == 0
    is_whole = axis.size % axis.stride == axis.low % axis.stride == 0
    return runs.length == runs.spacing == axis.stride and is_aligned and is_whole


def _gather(x: jax.Array, axis: Axis, runs: _Runs, starts: int, width: int) -> jax.Array:
    """Lays each row's runs of (row, pixel, channel) end to end, with zeros up to their `width`."""
    rows, _, channels = x.shape
    read = (starts - 1) * axis.stride + runs.length
    edges = [(0, 0, 0), (axis.low, read - axis.low - axis.size, 0), (0, 0, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), edges).reshape(rows, -1)
    # XLA is fastest on one gather along the last axis.
    start, within = jnp.divmod(jnp.arange(starts * width, dtype=jnp.uint32), width)
    real = within < runs.length * channels
    source = jnp.where(real, start * (axis.stride * channels) + within, 0)
    return jnp.where(real, x.at[:, source].get(mode="promise_in_bounds"), 0)


def _overlap_add(runs: jax.Array, axis: Axis) -> jax.Array:
    """Transposes `_gather`, without a scatter. `runs` is (row, start, pixel, channel)."""
    rows, _, length, channels = runs.shape
    # Neighbouring sums of short hops lie a whole run apart. So a first pass adds whole sectors.
    hops = _SECTOR // (axis.stride * channels)
    if 1 < hops < cdiv(length, axis.stride):
        runs = lax.optimization_barrier(_shorten(runs, hops * axis.stride, hops))
    total = _shorten(runs, axis.stride, 1).reshape(rows, -1, channels)
    crop = (-axis.low, axis.low + axis.size - total.shape[1], 0)
    return lax.pad(total, jnp.zeros((), runs.dtype), [(0, 0, 0), crop, (0, 0, 0)])


def _shorten(runs: jax.Array, length: int, hops: int) -> jax.Array:
    """Cuts the runs into pieces of `length`, and adds piece `i` to the run `i * hops` later."""
    count, total = cdiv(runs.shape[2], length), jnp.zeros((), runs.dtype)
    for i in range(count):
        piece = runs[:, :, i * length : (i + 1) * length]
        shift = (i * hops, (count - 1 - i) * hops)
        total += jnp.pad(piece, [(0, 0), shift, (0, length - piece.shape[2]), (0, 0)])
    return total


def _weights(w: jax.Array, runs: _Runs) -> jax.Array:
    """Turns (row, tap, channel, feature) into (row, run, pixel, channel, feature)."""
    rows, taps, *rest = w.shape
    if taps == runs.taps * runs.length:
        return w.reshape(rows, runs.taps, runs.length, *rest)
    run, within = jnp.divmod(jnp.arange(taps, dtype=jnp.uint32), runs.spacing)
    shared = (run > 0) & (run < runs.taps) & (within < runs.length - runs.spacing)
    w = w * jnp.where(shared, 0.5, 1).astype(w.dtype)[:, None, None]
    w = jnp.pad(w, [(0, 0), (0, (runs.taps + 1) * runs.spacing - taps), (0, 0), (0, 0)])
    w = w.reshape(rows, runs.taps + 1, runs.spacing, *rest)
    return jnp.concatenate([w[:, :-1], w[:, 1:, : runs.length - runs.spacing]], axis=2)
