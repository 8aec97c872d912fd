"""A large dilation becomes an axis of its own.

A signal that is cut into rows as long as its dilation has each output's taps in one column, in
neighbouring rows. So the halo of a tile is a few rows, where it would be many times the tile.
"""

import dataclasses
import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite, Shape, not_kept
from pallas_conv._src.spec.problem import Axis, Problem, span
from pallas_conv._src.util.integers import cdiv

_MAX_PLAIN_DILATION = 16
_MIN_ROW = 8  # pixels, which fill the narrowest tile
_MAX_PLAIN_HALO = 384  # bytes for each channel. With more, no wide tile fits in shared memory


def split_dilation(problem: Problem) -> Rewrite | None:
    """Splits a depthwise layer's last axis, if the kernels have an axis to spare."""
    axis = problem.axes[-1]
    if not problem.is_depthwise or len(problem.axes) == 3 or axis.stride * axis.lhs_dilation > 1:
        return None
    if axis.taps == 1 or axis.dilation <= _MAX_PLAIN_DILATION:
        return None
    even = math.gcd(axis.dilation, axis.size, axis.low, axis.outputs)
    if even >= _MIN_ROW:
        return in_rows(problem, even)
    halo = math.prod(span(each.taps, each.dilation) for each in problem.axes) - 1
    if halo * problem.dtype.itemsize > _MAX_PLAIN_HALO and axis.outputs >= axis.dilation:
        return in_rows(problem, axis.dilation)  # which is worth two copies only then
    return None


def in_rows(problem: Problem, length: int) -> Rewrite:
    """Cuts the last axis into rows of a `length` that divides the dilation, padding if need be."""
    *others, axis = problem.axes
    rows_before, before = divmod(axis.low, length)
    size = cdiv(before + axis.size, length)
    rows = Axis(size, axis.taps, dilation=axis.dilation // length, low=rows_before)
    rows = replace(rows, high=rows.exact_high(cdiv(axis.outputs, length)))
    split = replace(problem, axes=(*others, rows, Axis(length)))

    x = _Array(problem.x_shape, split.x_shape, before)
    y = _Array(problem.y_shape, split.y_shape, 0)
    w = _Array(problem.w_shape, split.w_shape, 0)
    lhs, rhs, result = {"y": (x, w, y), "dx": (y, w, x), "dw": (x, y, w)}[problem.computes]

    def operand_shape(shape: Shape) -> Shape:
        *leading, pixels, channels = shape
        return (*leading, *((pixels // length, length) if pixels > 1 else (1, 1)), channels)

    note = "the dilation becomes an axis"
    padded = [math.prod(each.split_shape) for each in (x, y) if each.is_padded]
    copies = [Copy(f"{note}, of padded copies", 2 * n * problem.dtype.itemsize) for n in padded]
    rewrite = Rewrite(
        split,
        lambda a, b: (lhs.split(a), rhs.split(b)),
        result.join,
        copies=tuple(copies) or (Copy(note, 0),),
        largest=max(padded, default=0),
        sources=(None if lhs.is_padded else 0, None if rhs.is_padded else 1),
        operand_shape=operand_shape,
        moves_result=result.is_padded,
    )
    return not_kept(rewrite) if padded else rewrite


@dataclasses.dataclass(frozen=True)
class _Array:
    """This is `x`, `w` or `y`, as the caller has it and in rows."""

    shape: Shape
    split_shape: Shape
    before: int  # zeros in front of its pixels

    @property
    def is_padded(self) -> bool:
        return math.prod(self.split_shape) > math.prod(self.shape)

    def split(self, array: jax.Array) -> jax.Array:
        if self.is_padded:
            after = math.prod(self.split_shape[-3:-1]) - self.before - self.shape[-2]
            array = jnp.pad(array, [*[(0, 0)] * (array.ndim - 2), (self.before, after), (0, 0)])
        return array.reshape(self.split_shape)

    def join(self, array: jax.Array) -> jax.Array:
        if self.is_padded:
            array = array.reshape(*self.shape[:-2], -1, self.shape[-1])
            array = array[..., self.before : self.before + self.shape[-2], :]
        return array.reshape(self.shape)
