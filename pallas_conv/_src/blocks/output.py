"""The end of every kernel: the epilogue on the accumulator, and the store."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import masks, pointwise, stats
from pallas_conv._src.blocks.joins import window_on
from pallas_conv._src.blocks.launch import Resource
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.matrix import MATRIX_ROWS, Matrix
from pallas_conv._src.blocks.shared import Box, Buffer, Layout, Tile
from pallas_conv._src.blocks.window import Copies, Window, bounds
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.joined import Source, whole
from pallas_conv._src.spec.problem import channel_multiple
from pallas_conv._src.util.integers import round_up

_FLOAT8_OVERFLOW = 464
_PIECE_PIXELS = 32

# Part of an accumulator, and its view (a `Tile` or a `Matrix`) of an output-shaped tile.
type Piece = tuple[jax.Array, Callable[[Tile], Any]]


class Staging(NamedTuple):
    """The tiles in shared memory that each consumer's epilogue needs."""

    results: list[Box]  # the result's, then each saved value's
    operands: list[Box | None]  # none for one that arrives in the result's tile
    has_stats: bool

    @classmethod
    def of(
        cls,
        block: tuple[int, ...],
        order: tuple[int, ...],
        dtype: np.dtype,
        epilogue: Elementwise,
        swizzled: bool,
        row_multiple: int = 1,
    ) -> "Staging":
        def tile(dtype: np.dtype) -> Box:
            swizzle = swizzle_for(block[-1], dtype) if swizzled else None
            return Box(block, order, dtype, swizzle, row_multiple)

        operands: list[Box | None] = [
            Box((1, 1, block[-1]), (0, 1, 2), kind.dtype, None)
            if kind.is_vector(images=block[0])
            else tile(kind.dtype)
            for kind in epilogue.operands
        ]
        if (in_place := _in_place_operand(epilogue, dtype, block[0])) is not None:
            operands[in_place] = None
        results = [tile(each) for each in (dtype, *epilogue.saved_dtypes)]
        return cls(results, operands, epilogue.stats is not None)

    def bytes(self, consumers: int) -> int:
        boxes = [*self.results, *filter(None, self.operands)]
        if self.has_stats:
            boxes.append(stats.SCRATCH)
        return sum(box.buffer_bytes(consumers) for box in boxes)


class Output(Resource):
    """The output array, the epilogue's operands, and a tile of each for every consumer.

    `y` is the output in the kernel's shape, and each operand has its rank and broadcasts to it.
    Tiles may reach past its end along the `ragged` axes, which the stats must know. Pieces
    may reach past a tile's end, up to a `row_multiple`.
    """

    parts = ("_results", "_staging", "_windows", "_buffers", "_arrived")

    def __init__(
        self,
        copies: Copies,
        y: jax.ShapeDtypeStruct,
        spec: pl.BlockSpec,
        epilogue: Elementwise,
        operands: Sequence[Source],
        *,
        consumers: int,
        swizzled: bool = False,
        ragged: Sequence[int] = (),
        row_multiple: int = 1,
        **placement: Any,
    ) -> None:
        self._copies, self._features = copies, y.shape[-1]
        self._epilogue, self._ragged = epilogue, ragged
        width: Any = spec.block_shape and spec.block_shape[-1]

        def aligned(dtype: np.dtype) -> tuple[int, ...]:
            return (*y.shape[:-1], round_up(self._features, channel_multiple(dtype)))

        def window(array: Any) -> Window:
            swizzle = swizzle_for(width, array.dtype) if swizzled else None
            return window_on(
                copies, array, spec, swizzle=swizzle, shape=aligned(array.dtype), **placement
            )

        self._results = [
            window(jax.ShapeDtypeStruct(aligned(dtype), dtype))
            for dtype in (y.dtype, *epilogue.saved_dtypes)
        ]
        box = self._results[0].box
        staging = Staging.of(box.block, box.order, y.dtype, epilogue, swizzled, row_multiple)
        self._staging = [Buffer(box, consumers) for box in staging.results]
        self._in_place = _in_place_operand(epilogue, y.dtype, box.block[0])
        self._is_vector = [kind.is_vector(images=box.block[0]) for kind in epilogue.operands]

        index_map: Any = spec.index_map
        vector_axes = operator.itemgetter(0, -2, -1)  # the image, any group, and the feature
        vector_spec = pl.BlockSpec((None, None, width), lambda *i: vector_axes(index_map(*i)))
        self._windows = []
        for operand, is_vector in zip(operands, self._is_vector, strict=True):
            array = operand
            if operand.shape[-1] != self._features:
                array = jnp.broadcast_to(whole(operand), (*operand.shape[:-1], self._features))
            if is_vector:
                vectors, shape = array.reshape(vector_axes(array.shape)), aligned(array.dtype)
                self._windows += [window_on(copies, vectors, vector_spec, shape=vector_axes(shape))]
            else:
                self._windows += [window(array)]
        self._buffers = [box and Buffer(box, consumers) for box in staging.operands]
        self._arrived = copies.barriers(len(operands), consumers) if operands else None

    def prefetch(self, index: Sequence[Any], consumer: Index) -> None:
        """Starts to load a tile's operands, which then arrive while its sums are made."""
        if self._in_place is not None:
            self._copies.wait_for_stores()
        for window, tile in zip(self._windows, self._tiles(consumer), strict=True):
            window.load(index, tile, self._arrived, consumer)

    def store(
        self,
        index: Sequence[Any],
        consumer: Index,
        pieces: Iterable[Piece],
        layout: Layout,
        feature_axis: int,
        tally: stats.Tally | None = None,
    ) -> stats.Tally:
        """Applies the epilogue to a tile, a piece at a time to spare registers, and stores it.

        It returns the `tally` for `Stats.store`, with this tile's terms added.
        """
        tally = tally or stats.Tally(self._epilogue, layout, feature_axis)
        if self._in_place is None:
            self._copies.wait_for_stores()
        if self._windows:
            self._copies.wait_for_loads(self._arrived, consumer)
        tiles, staging = self._tiles(consumer), [buffer[consumer] for buffer in self._staging]
        in_array = bounds(self._results[0], index, self._ragged if self._epilogue.stats else ())
        for acc, view in pieces:
            operands = [
                _spread(tile, acc.shape, layout, feature_axis)
                if is_vector
                else view(tile).read(layout)
                for tile, is_vector in zip(tiles, self._is_vector, strict=True)
            ]
            values = pointwise.apply(self._epilogue, layout, acc, *operands)
            for tile, value in zip(staging, values, strict=True):
                view(tile).write(_fit(value, tile.dtype), layout)
            if self._epilogue.stats:
                stored = values[0].astype(staging[0].dtype)
                terms = pointwise.terms(self._epilogue, layout, stored, *operands)
                tally.add(terms, masks.inside(view(staging[0]), in_array, layout))
        for window, tile in zip(self._results, staging, strict=True):
            window.store(index, tile)
        return tally

    def take(self, launched: Iterable[jax.Array]) -> list[jax.Array]:
        """Its own arrays, from the front of a launch's, without the channels that align them."""
        own = itertools.islice(launched, len(self._results))
        return [array[..., : self._features] for array in own]

    def _tiles(self, consumer: Index) -> list[Tile]:
        return [(buffer or self._staging[0])[consumer] for buffer in self._buffers]


def row_pieces(acc: jax.Array) -> Iterator[Piece]:
    """The pieces of a tile in `MATRIX_LAYOUT` whose columns are features."""

    def piece(first: int) -> Piece:
        part = acc[first : first + MATRIX_ROWS]
        return part, lambda tile: Matrix.of(tile).rows(first, MATRIX_ROWS)

    return map(piece, range(0, len(acc), MATRIX_ROWS))


def transposed_pieces(acc: jax.Array) -> Iterator[Piece]:
    """The pieces of `features × pixels` in `MATRIX_LAYOUT`, for a swizzled `Output`."""

    def piece(first: int) -> Piece:
        part = acc[:, first : first + _PIECE_PIXELS]
        return part, lambda tile: Matrix.of(tile).rows(first, part.shape[1]).T

    return map(piece, range(0, acc.shape[1], _PIECE_PIXELS))


def swizzle_for(width: int, dtype: np.dtype) -> int:
    """The widest that divides a row."""
    return math.gcd(128, width * dtype.itemsize)


def _fit(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """Float8 has no infinity. The GPU would round to its largest number, where XLA gives NaN."""
    if dtype != jnp.float8_e4m3fn:
        return value
    return lax.select(abs(value) > _FLOAT8_OVERFLOW, value * np.nan, value)


def _in_place_operand(epilogue: Elementwise, dtype: np.dtype, images: int) -> int | None:
    """One operand, usually the residual, can arrive where the result will be written."""
    fits = (not kind.is_vector(images) and kind.dtype == dtype for kind in epilogue.operands)
    return next((i for i, fit in enumerate(fits) if fit), None)


def _spread(tile: Tile, shape: tuple[int, ...], layout: Layout, axis: int) -> jax.Array:
    """Reads one value for each feature, and repeats it along every other axis."""
    others = tuple(other for other in range(len(shape)) if other != axis)
    vector = tile.read(layout.reduce(others)).reshape(shape[axis])
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)
