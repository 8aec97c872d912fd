"""Defines sinks, which take what the epilogue makes of a work tile, and the one that stores it."""

import abc
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.joins import window_on
from pallas_conv._src.blocks.launch import Resource
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.masks import Bounds
from pallas_conv._src.blocks.matrix import MATRIX_LAYOUT, MATRIX_ROWS, Matrix
from pallas_conv._src.blocks.shared import Buffer, Layout, Tile
from pallas_conv._src.blocks.window import Copies, Window
from pallas_conv._src.spec.dtypes import traits
from pallas_conv._src.spec.problem import channel_multiple
from pallas_conv._src.util.integers import round_up

_PIECE_PIXELS = 32

type View = Callable[[Tile], Any]  # finds a piece in an output-shaped tile, as a `Tile` or `Matrix`
type Pieces = Iterable[tuple[jax.Array, View]]


class Arrangement(NamedTuple):
    """This says how an accumulator lies in registers, and cuts it into pieces to spare them."""

    pieces: Callable[[jax.Array], Pieces]
    feature_axis: int
    layout: Layout = MATRIX_LAYOUT
    row_multiple: int = 1  # the pieces may reach past a tile's end, up to a multiple of this


def _row_pieces(acc: jax.Array) -> Pieces:
    for first in range(0, len(acc), MATRIX_ROWS):
        yield acc[first : first + MATRIX_ROWS], lambda t: Matrix.of(t).rows(first, MATRIX_ROWS)


def _column_pieces(acc: jax.Array) -> Pieces:
    for first in range(0, acc.shape[1], _PIECE_PIXELS):
        part = acc[:, first : first + _PIECE_PIXELS]
        yield part, lambda tile: Matrix.of(tile).rows(first, part.shape[1]).T


AS_MATRIX = Arrangement(lambda acc: [(acc, Matrix.of)], feature_axis=1)
AS_TRANSPOSED = Arrangement(lambda acc: [(acc, lambda tile: Matrix.of(tile).T)], feature_axis=0)
PIXELS_BY_FEATURES = Arrangement(_row_pieces, feature_axis=1, row_multiple=MATRIX_ROWS)
FEATURES_BY_PIXELS = Arrangement(_column_pieces, feature_axis=0)


def in_lanes(layout: Layout, feature_axis: int) -> Arrangement:
    """Describes an accumulator that has the shape of its tile, in a `lane_layout`."""
    return Arrangement(lambda acc: [(acc, lambda tile: tile)], feature_axis, layout)


class OutputBlocks(NamedTuple):
    """This says how a kernel cuts its result, and any array like it, into blocks."""

    copies: Copies
    shape: tuple[int, ...]
    spec: pl.BlockSpec
    swizzled: bool
    placement: dict[str, Any]  # a window's `step` and `order`

    @property
    def block(self) -> tuple[Any, ...]:
        return tuple(self.spec.block_shape or ())

    def starts(self, *index: Any) -> tuple[Index, ...]:
        index_map: Any = self.spec.index_map
        return index_map(*index)

    def aligned(self, dtype: np.dtype) -> tuple[int, ...]:
        return (*self.shape[:-1], round_up(self.shape[-1], channel_multiple(dtype)))

    def window(self, array: Any) -> Window:
        swizzle = swizzle_for(self.block[-1], array.dtype) if self.swizzled else None
        options = {"swizzle": swizzle, "shape": self.aligned(array.dtype), **self.placement}
        return window_on(self.copies, array, self.spec, **options)


def swizzle_for(width: int, dtype: np.dtype) -> int:
    """Returns the widest swizzle that divides a row."""
    return math.gcd(128, width * dtype.itemsize)


class Piece(NamedTuple):
    """This is part of a subtile, in registers, after the epilogue."""

    values: Sequence[jax.Array]  # the result, and then the saved values
    operands: Sequence[jax.Array]
    view: View
    staging: Tile  # of the result
    in_array: Bounds


class Staged(NamedTuple):
    """This is a whole subtile in shared memory, for a sink that reads it with `per_thread`."""

    result: Tile
    operand: Callable[[int, Index, Index, int], jax.Array]  # by number, row, column and length


class Sink(Resource):
    """A sink owns its shared memory and one output array. `Output` calls it in this order."""

    reads_bounds: ClassVar[bool] = False  # if no sink does, `Piece.in_array` is left empty

    def begin(self, index: Sequence[Any], accs: Sequence[jax.Array]) -> None:
        """Sees a work tile's accumulators before the epilogue."""

    def add(self, consumer: Index, piece: Piece) -> None:
        """Takes in each piece of each subtile."""

    def end_subtile(self, index: Sequence[Any], consumer: Index, staged: Staged) -> None:
        """Runs after a subtile's last piece. A sink that reads `staged` must end in a store."""

    def end(self, index: Sequence[Any], consumer: Index) -> None:
        """Runs after a work tile's last subtile."""

    @abc.abstractmethod
    def result(self, launched: jax.Array) -> jax.Array:
        """Makes the sink's result from the array that it wrote, outside the kernel."""


class Store(Sink):
    """A store writes the epilogue's value `number` to a consumer's tile, and on to any `window`."""

    parts = ("_window", "staging")

    def __init__(
        self,
        number: int,
        window: Window | None,
        staging: Buffer,
        blocks: OutputBlocks,
        layout: Layout,
    ) -> None:
        self._window, self.staging = window, staging
        self._number, self._blocks, self._layout = number, blocks, layout

    def add(self, consumer: Index, piece: Piece) -> None:
        tile = self.staging[consumer]
        piece.view(tile).write(_fit(piece.values[self._number], tile.dtype), self._layout)

    def end_subtile(self, index: Sequence[Any], consumer: Index, staged: Staged) -> None:
        if self._window:
            self._window.store(index, self.staging[consumer])
        else:
            self._blocks.copies.sync()  # as a store does, before any other sink reads the tile

    def result(self, launched: jax.Array) -> jax.Array:
        return launched[..., : self._blocks.shape[-1]]  # without the channels that align it


class WorkTiles(NamedTuple):
    """This describes a kernel's work tiles to a sink that keeps a partial for each."""

    grid: Sequence[int]  # (image, *pixels, group, feature)
    position: Callable[..., Sequence[Index]]  # in that grid, from a work tile's index
    width: int  # the features of a tile
    features: int  # of a group
    consumers: int
    arrangement: Arrangement
    images: int = 1  # of a tile, if they are among `images.COUNTS` and are to be told apart
    batch: int | None = None  # where the last tile's images then end


def _fit(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """Makes a float8 overflow NaN, as XLA does. The GPU would round it to the largest number."""
    if (limit := traits(dtype).nan_above) is None:
        return value
    return lax.select(abs(value) > limit, value * np.nan, value)
