"""Reads a joined array, by loading each block from the array that its middle lies in.

What lies beyond that array's part arrives as zeros. Along the pixels a `borders.Border` can fill
that in. Along the channels no block may cross a seam.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.window import Copies, Window, align_channels, origin
from pallas_conv._src.spec.joined import Joined, Part, Source, along_pixels, seams


def window_on(copies: Copies, source: Source, spec: pl.BlockSpec, **placement: Any) -> Window:
    """Makes a window. A joined array must be aligned already."""
    if isinstance(source, Joined):
        return JoinedWindow(copies, source, spec, **placement)
    return Window(copies, align_channels(source), spec, **placement)


def sources(window: Window, index: Sequence[Any]) -> list[tuple[Window, bool | jax.Array]]:
    """Returns the window on each array that block `index` may come from, and whether it does."""
    if not isinstance(window, JoinedWindow):
        return [(window, True)]
    number = sum(map(jnp.int32, window.seams_passed(index)))
    return [(part, number == i) for i, part in enumerate(window.on_arrays)]


def locate(window: Window, element: Sequence[Index]) -> list[tuple[Window, list[Index], Any]]:
    """Returns each array's window, an element's coordinates in it, and whether it lies there."""
    if not isinstance(window, JoinedWindow):
        return [(window, list(element), True)]
    found, axis = [], window.axis
    for part, first in zip(window.on_arrays, [0, *window.seams], strict=True):
        own = list(element)
        own[axis] = own[axis] - first
        found.append((part, own, (own[axis] >= 0) & (own[axis] < part.shape[axis])))
    return found


class JoinedWindow(Window):
    parts = ("_windows",)

    def __init__(
        self, copies: Copies, joined: Joined, spec: pl.BlockSpec, **placement: Any
    ) -> None:
        super().__init__(
            copies, jax.ShapeDtypeStruct(joined.shape, joined.dtype), spec, **placement
        )
        placement.pop("shape", None)
        self.axis, self.seams = len(self.shape) + joined.axis, seams(joined.parts)
        is_thick = along_pixels(joined.parts) and self.box.block[self.axis] > 1
        self.crosses_seams = is_thick and bool(self.seams)
        ranges = zip(joined.arrays, joined.parts, [0, *self.seams], strict=True)
        self._windows = [_PartWindow(self, *each, spec, **placement) for each in ranges]

    @property
    def on_arrays(self) -> Sequence[Window]:
        return self._windows

    def load(self, index: Sequence[Any], tile: Tile, barriers: Any, barrier: Index) -> None:
        for window, holds_block in sources(self, index):

            @pl.when(holds_block)
            def _() -> None:
                window.load(index, tile, barriers, barrier)

    def seams_passed(self, index: Sequence[Any]) -> list[Any]:
        """Says of each seam whether block `index` is loaded from a part after it."""
        half = self.box.block[self.axis] // 2 * self.step[self.axis] if self.crosses_seams else 0
        start = origin(self, index)[self.axis]
        return [start >= seam - half for seam in self.seams]


class _PartWindow(Window):
    """This window has the part from position `first` on, and zeros on either side of it."""

    def __init__(
        self,
        joined: Window,
        array: jax.Array,
        part: Part,
        first: int,
        spec: pl.BlockSpec,
        **placement: Any,
    ) -> None:
        super().__init__(joined.copies, array, spec, **placement)
        shape, low = list(self.shape), list(self.low)
        shape[part.axis], low[part.axis] = part.size, low[part.axis] + first
        self.shape, self.low = tuple(shape), tuple(low)
        self.offset = part.start * self.strides[part.axis]
        self._joined, self._part = joined, part
        self.copies.check(self)

    def _start(self, index: Sequence[Any]) -> list[Index]:
        return self._joined._start(index)  # any padding repeats the pixels of the whole

    def _source(self, array: jax.Array) -> jax.Array:
        return super()._source(self._part.of(array) if interpreting() else array)
