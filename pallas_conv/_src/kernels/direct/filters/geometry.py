"""What the filter kernel and its weight gradient share: a tile, its box, and the sliding window.

Positions are (image, plane, row, column), with the channel last if they have one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sm80 import elements, views
from pallas_conv._src.blocks.sm80.threads import THREADS, WARP
from pallas_conv._src.blocks.sm80.views import Shape, View
from pallas_conv._src.spec.problem import Axis, Problem, span
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv

MAX_CHANNELS = 4
COLUMN_AXIS = 3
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
        return (*sizes, problem.channels)


def why_not(spec: Spec) -> str | None:
    problem = spec.problem
    if max(problem.channels, problem.features) > MAX_CHANNELS:
        return f"it takes at most {MAX_CHANNELS} channels and features"
    if problem.dtype.itemsize == 1:
        return f"it does not take {problem.dtype}"
    axes = [axis.adjoint() if problem.computes == "dx" else axis for axis in problem.axes]
    if any(axis.lhs_dilation > 1 or axis.stride > _MAX_STRIDE for axis in axes):
        return f"it takes no transposed layer, and no stride over {_MAX_STRIDE}"
    return "it makes no stats" if spec.epilogue.stats else None


def axes_of(problem: Problem) -> tuple[Axis, ...]:
    """The batch is one more axis, with a single tap."""
    return Axis(problem.batch), *problem.axes


def x_position(problem: Problem, output: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
    """What an output reads with a tap, in the padded input."""
    axes = zip(axes_of(problem), output, tap, strict=True)
    return [i * axis.stride + j * axis.dilation for axis, i, j in axes]


def x_origin(problem: Problem, output: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
    """Where the box of a first output and a first tap starts in the array."""
    axes = zip(x_position(problem, output, tap), axes_of(problem), strict=True)
    return [*(padded - axis.low for padded, axis in axes), 0]


def scaled(index: Sequence[Any], sizes: Shape) -> list[Any]:
    return [i * size for i, size in zip(index, sizes, strict=True)]


def reader(smem: View, start: Index, axis: int) -> Callable[[int, int, int], jax.Array]:
    """For `slide`: the elements along an axis from `start` on. Each feature's window shares them."""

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
