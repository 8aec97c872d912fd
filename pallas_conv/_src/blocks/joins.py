"""Reads a joined array, by loading each block from the array that it lies in."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.window import Copies, Window, align_channels, origin
from pallas_conv._src.spec.joined import Joined, Part, Source, seams


def window_on(copies: Copies, source: Source, spec: pl.BlockSpec, **placement: Any) -> Window:
    """Makes a window. A joined array must be aligned already, and no block may cross a seam."""
    if isinstance(source, Joined):
        return _JoinedWindow(copies, source, spec, **placement)
    return Window(copies, align_channels(source), spec, **placement)


def sources(window: Window, index: Sequence[Any]) -> list[tuple[Window, bool | jax.Array]]:
    """Returns the window on each array that block `index` may lie in, and whether it does."""
    if not isinstance(window, _JoinedWindow):
        return [(window, True)]
    channel = origin(window, index)[-1]
    number = sum(jax.numpy.int32(channel >= seam) for seam in window._seams)
    return [(part, number == i) for i, part in enumerate(window._windows)]


class _JoinedWindow(Window):
    parts = ("_windows",)

    def __init__(
        self, copies: Copies, joined: Joined, spec: pl.BlockSpec, **placement: Any
    ) -> None:
        super().__init__(
            copies, jax.ShapeDtypeStruct(joined.shape, joined.dtype), spec, **placement
        )
        placement.pop("shape", None)
        self._seams = seams(joined.parts)
        ranges = zip(joined.arrays, joined.parts, [0, *self._seams], strict=True)
        self._windows = [_PartWindow(copies, *each, spec, **placement) for each in ranges]

    def load(self, index: Sequence[Any], tile: Tile, barriers: Any, barrier: Index) -> None:
        for window, holds_block in sources(self, index):

            @pl.when(holds_block)
            def _() -> None:
                window.load(index, tile, barriers, barrier)


class _PartWindow(Window):
    """This window has the part's channels from `first` on, and zeros after them."""

    def __init__(
        self,
        copies: Copies,
        array: jax.Array,
        part: Part,
        first: int,
        spec: pl.BlockSpec,
        **placement: Any,
    ) -> None:
        super().__init__(copies, array, spec, **placement)
        self.shape = (*self.shape[:-1], part.stop)
        self.low = (*self.low[:-1], first - part.start)

    def _source(self, array: jax.Array) -> jax.Array:
        return super()._source(array[..., : self.shape[-1]] if interpreting() else array)
