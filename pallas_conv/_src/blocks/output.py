"""Ends every kernel: it runs the epilogue on the accumulator, and feeds the sinks."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import images, pointwise
from pallas_conv._src.blocks.joins import window_on
from pallas_conv._src.blocks.launch import Resource
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.matrix import MATRIX_LAYOUT
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Buffer, Layout, Tile
from pallas_conv._src.blocks.sinks import AS_MATRIX, Arrangement, Piece, Reduction, Sink, Store
from pallas_conv._src.blocks.window import Copies, Window, bounds
from pallas_conv._src.spec.elementwise import Elementwise, Operand
from pallas_conv._src.spec.joined import Source, whole
from pallas_conv._src.spec.problem import channel_multiple
from pallas_conv._src.util.integers import round_up

_NO_EPILOGUE = Elementwise()


class Staging(NamedTuple):
    """These are the tiles in shared memory that each consumer's epilogue needs."""

    results: list[Box]  # the result's, then each saved value's
    operands: list[Box | None]  # none for one that arrives in the result's tile

    @classmethod
    def of(
        cls,
        block: tuple[int, ...],
        order: tuple[int, ...],
        dtype: np.dtype,
        epilogue: Elementwise,
        swizzled: bool,
        row_multiple: int = 1,
        separates_images: bool = False,
    ) -> "Staging":
        def tile(dtype: np.dtype) -> Box:
            swizzle = swizzle_for(block[-1], dtype) if swizzled else None
            return Box(block, order, dtype, swizzle, row_multiple)

        counts = [_vectors(kind, block[0], separates_images) for kind in epilogue.operands]
        operands: list[Box | None] = [
            Box((count, 1, block[-1]), (0, 1, 2), kind.dtype, None) if count else tile(kind.dtype)
            for kind, count in zip(epilogue.operands, counts, strict=True)
        ]
        if (in_place := _in_place_operand(epilogue, dtype, counts)) is not None:
            operands[in_place] = None
        results = [tile(each) for each in (dtype, *epilogue.saved_dtypes)]
        return cls(results, operands)

    def bytes(self, consumers: int) -> int:
        boxes = [*self.results, *filter(None, self.operands)]
        return sum(box.buffer_bytes(consumers) for box in boxes)


class Output(Resource):
    """An output owns the epilogue's operands and its sinks: the stores, and any `reductions`.

    `y` is the result in the kernel's shape, and each operand has its rank and broadcasts to it.
    Tiles may reach past its end along the `ragged` axes. With `subtiles`, an accumulator is stored
    in so many runs of pixels, and the index map of `spec` takes the run's number last. If it
    `separates_images`, a tile's images take turns as `images` describes, each with its own vectors.
    """

    parts = ("_stores", "_reductions", "_windows", "_buffers", "_arrived")

    def __init__(
        self,
        copies: Copies,
        y: jax.ShapeDtypeStruct,
        spec: pl.BlockSpec,
        epilogue: Elementwise = _NO_EPILOGUE,
        operands: Sequence[Source] = (),
        *,
        consumers: int,
        arrangement: Arrangement = AS_MATRIX,
        subtiles: int | None = None,
        reductions: Sequence[Reduction] = (),
        ragged: Sequence[int] = (),
        separates_images: bool = False,
        **placement: Any,
    ) -> None:
        self._copies, self._epilogue, self._arrangement = copies, epilogue, arrangement
        self._subtiles, self._reductions = subtiles, list(reductions)
        self._ragged = ragged if any(sink.reads_bounds for sink in reductions) else ()
        features, swizzled = y.shape[-1], arrangement.layout is MATRIX_LAYOUT
        width: Any = spec.block_shape and spec.block_shape[-1]

        def aligned(dtype: np.dtype) -> tuple[int, ...]:
            return (*y.shape[:-1], round_up(features, channel_multiple(dtype)))

        def window(array: Any) -> Window:
            swizzle = swizzle_for(width, array.dtype) if swizzled else None
            shape = aligned(array.dtype)
            return window_on(copies, array, spec, swizzle=swizzle, shape=shape, **placement)

        dtypes = (y.dtype, *epilogue.saved_dtypes)
        results = [window(jax.ShapeDtypeStruct(aligned(dtype), dtype)) for dtype in dtypes]
        block, order = results[0].box.block, results[0].box.order
        staging = Staging.of(
            block, order, y.dtype, epilogue, swizzled, arrangement.row_multiple, separates_images
        )
        self._stores = [
            Store(number, results[number], box, consumers, arrangement.layout, features)
            for number, box in enumerate(staging.results)
        ]
        self._vectors = [_vectors(kind, block[0], separates_images) for kind in epilogue.operands]
        self._in_place = _in_place_operand(epilogue, y.dtype, self._vectors)

        index_map: Any = spec.index_map
        vector_axes = operator.itemgetter(0, -2, -1)  # the image, any group, and the feature
        self._windows = []
        for operand, count in zip(operands, self._vectors, strict=True):
            array = operand
            if operand.shape[-1] != features:
                array = jnp.broadcast_to(whole(operand), (*operand.shape[:-1], features))
            if count:
                vectors, shape = array.reshape(vector_axes(array.shape)), aligned(array.dtype)
                blocks = pl.BlockSpec((count, None, width), lambda *i: vector_axes(index_map(*i)))
                self._windows += [window_on(copies, vectors, blocks, shape=vector_axes(shape))]
            else:
                self._windows += [window(array)]
        self._buffers = [box and Buffer(box, consumers) for box in staging.operands]
        self._arrived = copies.barriers(len(operands), consumers) if operands else None

    def prefetch(self, index: Sequence[Any], consumer: Index) -> None:
        """Starts to load a work tile's first operands, which arrive while its sums are made."""
        self._load_operands((*index, 0) if self._subtiles else index, consumer)

    def store(self, index: Sequence[Any], consumer: Index, *accs: jax.Array) -> None:
        """Finishes a work tile. The subtiles of several accumulators are numbered in one run."""
        for sink in self._sinks:
            sink.begin(index, accs)
        if self._subtiles:
            for number, acc in enumerate(self._cut(accs, self._subtiles)):
                if number > 0:
                    self._load_operands((*index, number), consumer)
                self._store_subtile((*index, number), consumer, acc)
        else:
            self._store_subtile(index, consumer, *accs)
        for sink in self._sinks:
            sink.end(index, consumer)

    def results(self, launched: Iterable[jax.Array]) -> list[jax.Array]:
        """Returns the result, the saved values and the reductions, from a launch's arrays."""
        return [sink.result(array) for sink, array in zip(self._sinks, launched, strict=True)]

    @property
    def _sinks(self) -> list[Sink]:
        return [*self._stores, *self._reductions]

    def _cut(self, accs: Sequence[jax.Array], count: int) -> Iterator[jax.Array]:
        box, transposed = self._stores[0].staging.box, self._arrangement.feature_axis == 0
        pixels = round_up(box.rows, max(SWIZZLE_ROWS, box.row_multiple))
        for acc, first in itertools.product(accs, range(0, count * pixels, pixels)):
            yield acc[:, first : first + pixels] if transposed else acc[first : first + pixels]

    def _load_operands(self, index: Sequence[Any], consumer: Index) -> None:
        if self._in_place is not None:
            self._copies.wait_for_stores()
        for window, tile in zip(self._windows, self._operand_tiles(consumer), strict=True):
            window.load(index, tile, self._arrived, consumer)

    def _store_subtile(self, index: Sequence[Any], consumer: Index, acc: jax.Array) -> None:
        if self._in_place is None:
            self._copies.wait_for_stores()
        if self._windows:
            self._copies.wait_for_loads(self._arrived, consumer)
        pieces, feature_axis, layout, _ = self._arrangement
        tiles, staging = self._operand_tiles(consumer), self._stores[0].staging[consumer]
        in_array = bounds(self._stores[0].window, index, self._ragged)
        for sums, view in pieces(acc):
            operands = [
                _spread(tile, sums.shape, layout, feature_axis)
                if count
                else view(tile).read(layout)
                for tile, count in zip(tiles, self._vectors, strict=True)
            ]
            values = pointwise.apply(self._epilogue, layout, sums, *operands)
            for sink in self._sinks:
                sink.add(consumer, Piece(values, operands, view, staging, in_array))
        for sink in self._sinks:
            sink.end_subtile(index, consumer)

    def _operand_tiles(self, consumer: Index) -> list[Tile]:
        return [(buffer or self._stores[0].staging)[consumer] for buffer in self._buffers]


def swizzle_for(width: int, dtype: np.dtype) -> int:
    """Returns the widest swizzle that divides a row."""
    return math.gcd(128, width * dtype.itemsize)


def _vectors(operand: Operand, tile_images: int, separates_images: bool) -> int:
    """Counts the vectors that hold a tile's part of an operand. With 0 it needs a whole tile."""
    if operand.is_vector(tile_images):
        return 1
    return tile_images if separates_images and not operand.varies_by_pixel else 0


def _in_place_operand(epilogue: Elementwise, dtype: np.dtype, vectors: Sequence[int]) -> int | None:
    """Returns the operand, usually the residual, that can arrive in the result's own tile."""
    pairs = zip(epilogue.operands, vectors, strict=True)
    fits = (not count and kind.dtype == dtype for kind, count in pairs)
    return next((i for i, fit in enumerate(fits) if fit), None)


def _spread(tile: Tile, shape: tuple[int, ...], layout: Layout, axis: int) -> jax.Array:
    """Reads one value for each feature, and repeats it for each pixel of its image or images."""
    if tile.shape[0] > 1:
        return images.spread(tile, shape, layout, pixel_axis=1 - axis)
    others = tuple(other for other in range(len(shape)) if other != axis)
    vector = tile.read(layout.reduce(others)).reshape(shape[axis])
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)
