"""Finds which elements of a tile lie inside the array. A load gave zeros for the others."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Box, Layout, Tile


class Interval(NamedTuple):
    """These are the positions along one axis of a box that are inside the array."""

    start: Index
    stop: Index


type Bounds = Mapping[int, Interval]  # by the array's axis. One that is left out is all inside


def inside(view: Tile | Matrix, bounds: Bounds, layout: Layout) -> jax.Array | None:
    """Returns a mask for what `view.read(layout)` gives, unless all of it is known to be inside."""
    if isinstance(view, Tile):
        tests = _tile_tests(view, view.slot.box, bounds, layout)
    else:
        tests = _matrix_tests(view, view.slot.box, bounds, layout)
    return functools.reduce(operator.and_, tests) if tests else None


def masked(value: jax.Array, mask: jax.Array | None, layout: Layout) -> jax.Array:
    if mask is None:
        return value
    return lax.select(mask, value, zeros(value.shape, layout, value.dtype))


def _tile_tests(tile: Tile, box: Box, bounds: Bounds, layout: Layout) -> list[jax.Array]:
    def position(axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, tile.shape, box.order.index(axis), layout=layout)

    return [_within(position(axis), interval) for axis, interval in bounds.items()]


def _matrix_tests(matrix: Matrix, box: Box, bounds: Bounds, layout: Layout) -> list[jax.Array]:
    """A matrix's row number holds the position along each axis but the last, as its digits."""

    def iota(axis: int) -> jax.Array:
        axis = 1 - axis if matrix.transposed else axis
        return plgpu.broadcasted_iota(jnp.int32, matrix.shape, axis, layout=layout)

    *row_axes, column_axis = box.order
    outermost = next((axis for axis in row_axes if box.block[axis] > 1), row_axes[0])
    start, stop = bounds.get(outermost, Interval(0, box.block[outermost]))
    # The rows that only fill up an instruction lie past the outermost axis.
    first = matrix.first_row
    may_leave = outermost in bounds or (
        isinstance(first, int) and first + matrix.row_count > box.rows
    )

    tests = []
    for axis in bounds.keys() - {outermost, column_axis}:
        interval, pitch = bounds[axis], _pitch(box, axis)
        if box.block[axis] == 1:  # one test of a scalar serves the whole tile
            stop, may_leave = jnp.where(interval.stop > interval.start, stop, start), True
            continue
        # Counted from the interval's end, or the compiler would hoist every digit into a register.
        period = pitch * box.block[axis]
        digits = _remainder(iota(0) + (first + period - interval.stop * pitch), period)
        tests.append(digits >= period - (interval.stop - interval.start) * pitch)
    if may_leave:
        pitch = _pitch(box, outermost)
        tests.append(_within(iota(0), Interval(start * pitch - first, stop * pitch - first)))
    if column_axis in bounds:
        tests.append(iota(1) < bounds[column_axis].stop - matrix.first_column)
    return tests


def _pitch(box: Box, axis: int) -> int:
    """Returns the rows from one position along this axis to the next."""
    return math.prod(box.shape[box.order.index(axis) + 1 : -1])


def _within(position: jax.Array, interval: Interval) -> jax.Array:
    """Says whether a position is in the interval. One unsigned comparison tests both ends."""
    offset = (position - interval.start).astype(jnp.uint32)
    return offset < jnp.uint32(interval.stop - interval.start)


def _remainder(value: jax.Array, divisor: int) -> jax.Array:
    return lax.rem(value.astype(jnp.uint32), jnp.uint32(divisor)).astype(jnp.int32)
