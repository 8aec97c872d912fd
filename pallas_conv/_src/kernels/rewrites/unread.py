"""Keeps the pixels that no output reads out of a weight gradient.

A ragged tile multiplies `x` by the zeros beyond `dy`, and zero times NaN is NaN. So the pixels that
only such outputs would read are set to zero first. Few layers have any: a stride that leaves a
remainder gives some, and so does a crop.
"""

import math

import jax
import jax.numpy as jnp

from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite
from pallas_conv._src.kernels.rewrites.upsampling import folded_axis
from pallas_conv._src.spec.problem import Axis, Problem, span


def zero_unread(problem: Problem) -> Rewrite:
    if problem.computes != "dw":
        return Rewrite(problem)
    axes = enumerate(map(folded_axis, problem.axes), start=1)
    exposed = {index: axis for index, axis in axes if exposes_unread(axis)}
    if not exposed:
        return Rewrite(problem)

    def inputs(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        for index, axis in exposed.items():
            x = jnp.where(jnp.expand_dims(_is_read(axis), range(1, x.ndim - index)), x, 0)
        return x, dy

    traffic = 2 * math.prod(problem.x_shape) * problem.dtype.itemsize
    copy = Copy("the pixels that no output reads are set to zero", traffic)
    return Rewrite(problem, inputs, copies=(copy,), sources=(None, 1))


def exposes_unread(axis: Axis) -> bool:
    """Says whether an output past either end would read a pixel that no real output reads."""
    if axis.low < 0:
        return True
    # Taps that are `period` apart read the same pixels, for different outputs.
    period = axis.stride // math.gcd(axis.stride, axis.dilation)
    for tap in range(axis.taps):
        start = axis.outputs * axis.stride + tap * axis.dilation - axis.low
        stop = axis.extent
        if tap + period < axis.taps:
            stop = min(stop, (tap + period) * axis.dilation - axis.low)
        if max(start, 0) < stop:
            return True
    return False


def reads_every_pixel(axis: Axis) -> bool:
    """Says whether every pixel is sure to be read. A padding mode may lead a tile to any pixel."""
    has_no_gaps = axis.stride == 1 or (axis.dilation == 1 and axis.stride <= axis.taps)
    return has_no_gaps and not exposes_unread(axis)


def _is_read(axis: Axis) -> jax.Array:
    """Returns a flag for each pixel. A plain stride's gaps count as read, as no tile meets them."""
    positions = jnp.arange(axis.size) * axis.lhs_dilation + axis.low
    reach = span(axis.outputs, axis.stride)
    if axis.dilation == 1:
        return (positions >= 0) & (positions < reach + axis.taps - 1)
    offsets = positions[:, None] - jnp.arange(axis.taps) * axis.dilation
    return ((offsets >= 0) & (offsets < reach) & (offsets % axis.stride == 0)).any(1)
