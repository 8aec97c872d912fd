"""What the filter kernel and its weight gradient share: a tile, its box, and the sliding window.

Positions are (image, plane, row, column), with the channel last if they have one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sm80 import elements, views
from pallas_conv._src.blocks.sm80.threads import THREADS, WARP
from pallas_conv._src.blocks.sm80.views import Shape, View
from pallas_conv._src.spec.problem import (
    FEW_CHANNELS,
    MAX_ELEMENTS,
    Axis,
    PaddingMode,
    Problem,
    span,
)
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv, round_up

type Accumulators = list[jax.Array]  # a register tile for each of a group's features

COLUMN_AXIS = 3
_MIN_PLANE = 256  # pixels of a channel, if there are many channels
_MAX_STRIDE = 4  # a box holds the pixels that a stride skips too
_MAX_UNROLLED = 32  # taps, times the features
_MAX_SPAN = 64  # of those taps. A larger dilation leaves them no input to share


@dataclasses.dataclass(frozen=True, slots=True)
class Tile:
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
    def fields(self) -> tuple[int, int, int, int, int, int, int, int, int]:
        outputs = self.images, self.planes, self.rows, self.columns
        return *outputs, self.axis, self.run, self.tap_planes, self.tap_rows, self.tap_columns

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
        """The shape of so many neighbours along the window's axis."""
        return tuple(count if axis == self.axis else 1 for axis in range(4))

    def grid(self, problem: Problem) -> Shape:
        return tuple(map(cdiv, problem.y_shape, self.outputs))

    def y_box(self, problem: Problem) -> Shape:
        return (*self.outputs, groups_together(problem) * problem.group_features)

    def tap_grid(self, problem: Problem) -> Shape:
        return tuple(map(cdiv, (axis.taps for axis in axes_of(problem)), self.taps))

    def unrolled(self, problem: Problem) -> int:
        """The taps of one window. A longer row of taps takes several, so the code stays short."""
        taps, dilation = self.taps[self.axis], axes_of(problem)[self.axis].dilation
        most = min(_MAX_UNROLLED // problem.group_features, cdiv(_MAX_SPAN, dilation))
        return cdiv(taps, cdiv(taps, most))

    def x_box(self, problem: Problem, taps: Shape) -> Shape:
        axes = zip(axes_of(problem), self.outputs, taps, strict=True)
        sizes = (span(n, axis.stride) + span(k, axis.dilation) - 1 for axis, n, k in axes)
        return (*sizes, groups_together(problem) * problem.group_channels)


def why_not(spec: Spec) -> str | None:
    problem = spec.problem
    has_planes = math.prod(problem.y_shape[1:-1]) >= _MIN_PLANE
    groups = groups_together(problem) if has_planes else problem.groups
    if groups * max(problem.group_channels, problem.group_features) > FEW_CHANNELS:
        return f"it takes at most {FEW_CHANNELS} channels and features"
    if problem.padding_mode != PaddingMode.ZEROS and any(map(_may_overflow, problem.axes)):
        return "an axis is too long for its padding to be computed"
    if problem.dtype.itemsize == 1:
        return f"it does not take {problem.dtype}"
    axes = [axis.adjoint() if problem.computes == "dx" else axis for axis in problem.axes]
    if any(axis.lhs_dilation > 1 or axis.stride > _MAX_STRIDE for axis in axes):
        return f"it takes no transposed layer, and no stride over {_MAX_STRIDE}"
    return "it makes no stats" if spec.epilogue.stats else None


def _may_overflow(axis: Axis) -> bool:
    return 4 * (axis.size + abs(axis.low) + abs(axis.high)) > MAX_ELEMENTS


def groups_together(problem: Problem) -> int:
    """Those that one CTA takes: all that lie side by side in memory."""
    return 1 if problem.channels_first else problem.groups


def bands(problem: Problem) -> int:
    """The sets of groups that CTAs take."""
    return problem.groups // groups_together(problem)


def as_stored(problem: Problem, images: jax.Array) -> jax.Array:
    """This transpose undoes the caller's, and XLA drops both."""
    return jnp.moveaxis(images, -1, 1) if problem.channels_first else images


def strides_of(problem: Problem, shape: Shape) -> Shape:
    """Those of images of this channels-last shape, `as_stored`."""
    if not problem.channels_first:
        return views.row_major(shape)
    image, channel, *pixels = views.row_major((shape[0], shape[-1], *shape[1:-1]))
    return image, *pixels, channel


def y_view(problem: Problem, ref: Any) -> View:
    return View(ref, problem.y_shape, strides_of(problem, problem.y_shape))


def x_view(problem: Problem, ref: Any) -> View:
    """With its padding."""
    view = View(ref, problem.x_shape, strides_of(problem, problem.x_shape))
    mode = problem.padding_mode
    if mode == PaddingMode.ZEROS:
        return view

    def source(axis: int, coordinate: Index) -> Index:
        size = view.shape[axis]
        if mode == PaddingMode.EDGE or size == 1 or axis not in (1, 2, 3):
            return jnp.clip(coordinate, 0, size - 1)
        if mode == PaddingMode.CIRCULAR:
            low = max(0, problem.axes[axis - 1].low)
            return divide(coordinate + round_up(low, size), size)[1]
        _, phase = divide(jnp.abs(coordinate), 2 * (size - 1))
        return jnp.minimum(phase, 2 * (size - 1) - phase)

    return view._replace(source=source)


def axes_of(problem: Problem) -> tuple[Axis, ...]:
    """The batch is one more axis, with a single tap."""
    return Axis(problem.batch), *problem.axes


def x_position(problem: Problem, output: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
    """What an output reads with a tap, in the padded input."""
    axes = zip(axes_of(problem), output, tap, strict=True)
    return [i * axis.stride + j * axis.dilation for axis, i, j in axes]


def corners(
    problem: Problem, output: Sequence[Index], tap: Sequence[Index], band: Index
) -> tuple[list[Index], list[Index]]:
    """Where the boxes of a first output and a first tap start, in `x` and in `y`."""
    axes = zip(x_position(problem, output, tap), axes_of(problem), strict=True)
    in_x = [padded - axis.low for padded, axis in axes]
    return [*in_x, band * problem.group_channels], [*output, band * problem.group_features]


def scaled(index: Sequence[Any], sizes: Shape) -> list[Any]:
    return [i * size for i, size in zip(index, sizes, strict=True)]


def reader(
    smem: View, position: Sequence[Index], axis: int
) -> Callable[[int, int, int], jax.Array]:
    """For `slide`: the elements along an axis from a position on. The features share each read."""
    start = views.offset(position, smem.strides)

    @functools.cache
    def read(first: int, count: int, step: int) -> jax.Array:
        offsets = [(first + i * step) * smem.strides[axis] for i in range(count)]
        return elements.gather(smem.ref, start, offsets)

    return read


class Planar(NamedTuple):
    """How a box lies in shared memory."""

    shape: Shape
    strides: Shape
    conflicts: float = 1  # its time to read over the least

    @property
    def size(self) -> int:
        return views.offset([n - 1 for n in self.shape], self.strides) + 1

    def view(self, ref: Any) -> View:
        return View(ref, self.shape, self.strides)


def storage(*boxes: Planar) -> Box:
    """Shared memory that holds any one of these."""
    return Box((max(box.size for box in boxes),), (0,), np.dtype(np.float32), None)


def every_thread(counts: Shape) -> tuple[np.ndarray, ...]:
    """`elements.coordinates`, for the planner."""
    return np.unravel_index(np.minimum(np.arange(THREADS), math.prod(counts) - 1), counts)


def planar(box: Shape, readers: Sequence[Any]) -> Planar:
    """Pads the rows and the channels, so that the threads' positions fall in different banks."""
    images, planes, rows, columns, channels = box
    pads, copiers = np.arange(WARP)[:, None], every_thread(views.strips(box)[0].block)

    def strides(row_pad: Any, channel_pad: Any) -> tuple[Any, ...]:
        row = columns + row_pad
        return planes * rows * row, rows * row, row, 1, images * planes * rows * row + channel_pad

    def best(choices: tuple[Any, ...]) -> int:
        reading, copying = (_conflicts(views.offset(each, choices)) for each in (readers, copiers))
        return int(np.argmin(4 * reading + copying + pads[:, 0] / columns))

    # Until the channels have their own padding, it is what suits the copy.
    row_pad = best(strides(pads, (cdiv(WARP, channels) - strides(pads, 0)[-1]) % WARP))
    chosen = strides(row_pad, best(strides(row_pad, pads)) if channels > 1 else 0)
    return Planar(box, chosen, float(_conflicts(views.offset(readers, chosen))[0]))


def _conflicts(addresses: np.ndarray) -> np.ndarray:
    """For each row of the threads' addresses, the most in one bank, as a mean over the warps."""
    warps = np.sort(addresses.reshape(-1, WARP))
    is_new = np.diff(warps, prepend=-1) != 0  # threads with one address share a read
    banks = warps % WARP + WARP * np.arange(len(warps))[:, None]
    counts = np.bincount(banks[is_new], minlength=warps.size)
    return counts.reshape(-1, THREADS // WARP, WARP).max(-1).mean(-1)
