"""Defines what both filter kernels share: a tile, its box, and the sliding window.

Positions are (image, plane, row, column), with the channel last if they have one.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.sm80 import elements, views
from pallas_conv._src.blocks.sm80.views import Shape, View
from pallas_conv._src.spec.problem import Axis, Problem, span
from pallas_conv._src.util.integers import cdiv

type Accumulators = list[jax.Array]  # a register tile for each of a group's features

COLUMN_AXIS = 3
_MAX_UNROLLED = 32  # taps, times the features
_MAX_SPAN = 64  # of those taps. A larger dilation leaves them no input to share


@dataclasses.dataclass(frozen=True, slots=True)
class TileShape:
    images: int  # of outputs, like the next three
    planes: int
    rows: int
    columns: int
    axis: int  # of a position, along which the window slides
    run: int  # a thread's outputs along that axis
    tap_planes: int  # one box serves so many taps
    tap_rows: int
    tap_columns: int

    @property
    def outputs(self) -> Shape:
        return self.images, self.planes, self.rows, self.columns

    @property
    def taps(self) -> Shape:
        return 1, self.tap_planes, self.tap_rows, self.tap_columns

    @property
    def runs(self) -> Shape:
        return tuple(map(cdiv, self.outputs, self.along(self.run)))

    def along(self, count: int) -> Shape:
        """Returns the shape of so many neighbours along the window's axis."""
        return tuple(count if axis == self.axis else 1 for axis in range(4))

    def grid(self, problem: Problem) -> Shape:
        return tuple(map(cdiv, problem.y_shape, self.outputs))

    def y_box(self, problem: Problem) -> Shape:
        return (*self.outputs, groups_together(problem) * problem.group_features)

    def tap_grid(self, problem: Problem) -> Shape:
        return tuple(map(cdiv, (axis.taps for axis in axes_of(problem)), self.taps))

    def unrolled(self, problem: Problem) -> int:
        """Counts one window's taps. A longer row takes several windows, so the code stays short."""
        taps, dilation = self.taps[self.axis], axes_of(problem)[self.axis].dilation
        most = min(_MAX_UNROLLED // problem.group_features, cdiv(_MAX_SPAN, dilation))
        return cdiv(taps, cdiv(taps, most))

    def x_box(self, problem: Problem, taps: Shape) -> Shape:
        axes = zip(axes_of(problem), self.outputs, taps, strict=True)
        sizes = (span(n, axis.stride) + span(k, axis.dilation) - 1 for axis, n, k in axes)
        return (*sizes, groups_together(problem) * problem.group_channels)


def groups_together(problem: Problem) -> int:
    """Counts the groups that one CTA takes, which are all that lie side by side in memory."""
    return 1 if problem.channels_first else problem.groups


def bands(problem: Problem) -> int:
    """Counts the bands. A band is the groups that one CTA takes."""
    return problem.groups // groups_together(problem)


def axes_of(problem: Problem) -> tuple[Axis, ...]:
    """Returns the spatial axes, behind one for the batch that has a single tap."""
    return Axis(problem.batch), *problem.axes


def x_position(problem: Problem, output: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
    """Returns what an output reads with a tap, in the padded input."""
    axes = zip(axes_of(problem), output, tap, strict=True)
    return [i * axis.stride + j * axis.dilation for axis, i, j in axes]


def corners(
    problem: Problem, output: Sequence[Index], tap: Sequence[Index], band: Index
) -> tuple[list[Index], list[Index]]:
    """Returns where the boxes of a first output and a first tap start, in `x` and in `y`."""
    axes = zip(x_position(problem, output, tap), axes_of(problem), strict=True)
    in_x = [padded - axis.low for padded, axis in axes]
    return [*in_x, band * problem.group_channels], [*output, band * problem.group_features]


def scaled(index: Sequence[Any], sizes: Shape) -> list[Any]:
    return [i * size for i, size in zip(index, sizes, strict=True)]


def reader(
    smem: View, position: Sequence[Index], axis: int
) -> Callable[[int, int, int], jax.Array]:
    """Makes `slide`'s `read`, along an axis from a position on. The features share each read."""
    start = views.offset(position, smem.strides)

    @functools.cache
    def read(first: int, count: int, step: int) -> jax.Array:
        offsets = [(first + i * step) * smem.strides[axis] for i in range(count)]
        return elements.gather(smem.ref, start, offsets)

    return read
