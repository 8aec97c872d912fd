"""Makes sums over the pixels, one for each feature, such as a batch norm needs."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import images, masks, pointwise
from pallas_conv._src.blocks.instructions import instruction
from pallas_conv._src.blocks.launch import Last, interpreting
from pallas_conv._src.blocks.loops import Index, repeat
from pallas_conv._src.blocks.registers import LANES, zeros
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Buffer, Layout, StridedView, inline
from pallas_conv._src.blocks.sinks import Piece, Sink, WorkTiles
from pallas_conv._src.spec.dtypes import FLOAT32
from pallas_conv._src.spec.elementwise import PixelSums
from pallas_conv._src.spec.elementwise.moments import Moments

_SCRATCH = Box((LANES,), (0,), FLOAT32, None)  # where a consumer's warps meet


class Stats(Sink):
    """Each thread tallies a work tile's terms in registers, and the threads add up at its end.

    Pieces of `features × pixels` are folded to 8 columns, each of which keeps to one image.
    """

    parts = ("_partials", "_scratch")
    reads_bounds = True

    def __init__(self, wanted: PixelSums, tiles: WorkTiles) -> None:
        self._wanted, self.tiles = wanted, tiles
        self._images = tiles.images if wanted.per_image else 1  # each has a partial
        image_tiles, *others, feature_tiles = tiles.grid
        shape = (
            wanted.count,
            image_tiles * self._images,
            *others,
            feature_tiles * tiles.width,
        )
        self._partials: Any = jax.ShapeDtypeStruct(shape, FLOAT32)
        self._scratch = Buffer(_SCRATCH, tiles.consumers)
        self._scratch.ref = Last(self._scratch.ref)
        self._layout, self._axis = tiles.arrangement.layout, tiles.arrangement.feature_axis

    @staticmethod
    def smem_bytes(consumers: int) -> int:
        return _SCRATCH.buffer_bytes(consumers)

    def begin(self, index: Sequence[Any], accs: Sequence[jax.Array]) -> None:
        self._sums: list[jax.Array] = []
        self._moments: Moments | None = None

    def add(self, consumer: Index, piece: Piece) -> None:
        stored, sum_count = piece.values[0].astype(piece.staging.dtype), self._wanted.sum_count
        terms = pointwise.terms(self._wanted.terms, self._layout, stored, piece.operands)
        mask = masks.inside(piece.view(piece.staging), piece.in_array, self._layout)
        for number, term in enumerate(terms[:sum_count]):
            parts = self._folds(term, mask)
            if number == len(self._sums):
                self._sums.append(parts.pop(0))
            self._sums[number] = functools.reduce(operator.add, parts, self._sums[number])
        for term in terms[sum_count:]:
            ones = zeros(term.shape, self._layout) + 1
            for value, count in zip(self._folds(term, mask), self._folds(ones, mask), strict=True):
                self._moments = self._with_value(value, count)

    def end(self, index: Sequence[Any], consumer: Index) -> None:
        image_tile, *others = self.tiles.position(*index)
        if self._images == 1:
            self._write_partials((image_tile, *others), consumer, mask=None)
            return

        def write_image(image: Index) -> None:
            owners = images.of_each_pixel(self._images, self._shape, self._layout, 1 - self._axis)
            position = (image_tile * self._images + image, *others)
            self._write_partials(position, consumer, mask=owners == image)

        repeat(self._images, write_image)

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self._moments.centre if self._moments else self._sums[0]).shape

    def _write_partials(
        self, position: Sequence[Index], consumer: Index, mask: jax.Array | None
    ) -> None:
        """Adds up the threads' tallies, or those that a mask selects, and stores each total."""
        *outer, feature_tile = position
        shape, layout, axis, width = self._shape, self._layout, self._axis, self.tiles.width
        others = tuple(other for other in range(len(shape)) if other != axis)

        def total(term: jax.Array) -> jax.Array:
            term = masks.masked(term, mask, layout)
            if interpreting():
                return term.sum(others)
            # Pallas's own reduction has one scratch for all warpgroups, which would race.
            slot = self._scratch[consumer].slot
            return inline(
                lambda registers, scratch: registers.reduce("add", others, scratch),
                (term, layout),
                StridedView(slot.ref, slot.offset, _SCRATCH.block, (1,)),
                result=plgpu.ShapeDtypeStruct((width,), FLOAT32, layout.reduce(others)),
            )

        def write(number: int, partial: jax.Array) -> None:
            gmem = self._partials.at[number, *outer, pl.ds(feature_tile * width, width)]
            _write(gmem, partial, layout.reduce(others))

        def spread(vector: jax.Array) -> jax.Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)

        for number, term in enumerate(self._sums):
            write(number, total(term))
        if self._moments:
            divide = functools.partial(instruction, "div.full.f32", lax.div, layout.reduce(others))
            merged = self._moments.merged(total, spread, divide)
            for number, partial in enumerate(merged, start=len(self._sums)):
                write(number, partial)

    def result(self, launched: jax.Array) -> jax.Array:
        """Adds up the partials, into the shape that `PixelSums` gives."""
        if self._images > 1:
            launched = launched[:, : self.tiles.batch]
        *kept, _, groups, width = launched.shape
        kept = kept[: 2 if self._wanted.per_image else 1]
        sums = self._wanted.add_up(launched.reshape(*kept, -1, groups, width), axis=-3)
        return sums[..., : self.tiles.features].reshape(*kept, -1)

    def _with_value(self, value: jax.Array, count: jax.Array) -> Moments:
        """Returns the moments with one more value. A register's centre is its first value."""
        if (old := self._moments) is None:
            nothing = zeros(value.shape, self._layout)
            return Moments(count, value, nothing, nothing)
        centre = lax.select(old.number > 0, old.centre, value)
        deviation = (value - centre) * count
        squares = old.squares + deviation * deviation
        return Moments(old.number + count, centre, old.deviations + deviation, squares)

    def _folds(self, term: jax.Array, mask: jax.Array | None) -> list[jax.Array]:
        term = masks.masked(term, mask, self._layout)
        if self._axis:
            return [term]
        firsts = range(0, term.shape[1], SWIZZLE_ROWS)
        return [term[:, first : first + SWIZZLE_ROWS] for first in firsts]


def _write(gmem: Any, vector: jax.Array, layout: Layout) -> None:
    """Stores a vector. Pallas's own store refuses one that does not fill whole cache lines."""
    if interpreting():
        gmem[...] = vector
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, ref: Any, registers: mgpu.FragmentedArray) -> None:
        registers.store_untiled(ref, optimized=False)

    store(gmem, vector)
