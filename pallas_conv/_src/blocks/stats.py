"""An epilogue's stats: sums over the pixels, for each feature, such as a norm needs."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import masks
from pallas_conv._src.blocks.instructions import instruction
from pallas_conv._src.blocks.launch import Resource, interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.registers import LANES, zeros
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Buffer, Layout, Region, inline
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.elementwise.moments import Moments

_FLOAT32 = np.dtype(np.float32)
SCRATCH = Box((LANES,), (0,), _FLOAT32, None)  # where a consumer's warps meet


class Tally:
    """A work tile's stats so far, within each thread.

    Each is a register tile. Pieces of `features × pixels` are folded to 8 columns.
    """

    def __init__(self, epilogue: Elementwise, layout: Layout, feature_axis: int) -> None:
        self._sum_count, self.layout, self.feature_axis = epilogue.sum_count, layout, feature_axis
        self.sums: list[jax.Array] = []
        self.moments: Moments | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.moments.centre if self.moments else self.sums[0]).shape

    def add(self, terms: Sequence[jax.Array], mask: jax.Array | None) -> None:
        """Takes in one piece's terms, but for those that the mask leaves out."""
        for number, term in enumerate(terms[: self._sum_count]):
            parts = self._parts(masks.masked(term, mask, self.layout))
            if number == len(self.sums):
                self.sums.append(parts.pop(0))
            self.sums[number] = functools.reduce(operator.add, parts, self.sums[number])
        for term in terms[self._sum_count :]:
            ones = zeros(term.shape, self.layout) + 1
            values, counts = (self._parts(masks.masked(x, mask, self.layout)) for x in (term, ones))
            for value, count in zip(values, counts, strict=True):
                self.moments = self._with_value(value, count)

    def _with_value(self, value: jax.Array, count: jax.Array) -> Moments:
        """Each register's centre is the first value that it counts."""
        if (old := self.moments) is None:
            nothing = zeros(value.shape, self.layout)
            return Moments(count, value, nothing, nothing)
        centre = lax.select(old.number > 0, old.centre, value)
        deviation = (value - centre) * count
        squares = old.squares + deviation * deviation
        return Moments(old.number + count, centre, old.deviations + deviation, squares)

    def _parts(self, term: jax.Array) -> list[jax.Array]:
        if self.feature_axis:
            return [term]
        firsts = range(0, term.shape[1], SWIZZLE_ROWS)
        return [term[:, first : first + SWIZZLE_ROWS] for first in firsts]


class Stats(Resource):
    """Each tile stores its partial sums, and the partials are added afterwards in a fixed order.

    `tiles` is a grid of (image, *pixels, group, feature). Stats for each image need tiles of one.
    """

    parts = ("_partials", "_scratch")

    def __init__(self, count: int, tiles: Sequence[int], width: int, consumers: int) -> None:
        shape = (count, *tiles[:-1], tiles[-1] * width)
        self._partials: Any = jax.ShapeDtypeStruct(shape, _FLOAT32)
        self._scratch = Buffer(SCRATCH, consumers)

    @classmethod
    def of(
        cls, epilogue: Elementwise, tiles: Sequence[int], width: int, consumers: int
    ) -> Self | None:
        return cls(epilogue.stat_count, tiles, width, consumers) if epilogue.stats else None

    def store(self, tile: Sequence[Index], consumer: Index, tally: "Tally") -> None:
        """Adds up a work tile's tally over its threads, and writes the partials."""
        layout, axis = tally.layout, tally.feature_axis
        total = functools.partial(self._reduce, consumer=consumer, layout=layout, axis=axis)
        shape = tally.shape
        others = _other_axes(len(shape), axis)

        def write(number: int, partial: jax.Array) -> None:
            place = self._partials.at[
                number, *tile[:-1], pl.ds(tile[-1] * shape[axis], shape[axis])
            ]
            _write(place, partial, layout.reduce(others))

        def spread(vector: jax.Array) -> jax.Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)

        for number, term in enumerate(tally.sums):
            write(number, total(term))
        if tally.moments:
            divide = functools.partial(instruction, "div.full.f32", lax.div, layout.reduce(others))
            merged = tally.moments.merged(total, spread, divide)
            for number, partial in enumerate(merged, start=len(tally.sums)):
                write(number, partial)

    def _reduce(self, term: jax.Array, consumer: Index, layout: Layout, axis: int) -> jax.Array:
        others = _other_axes(term.ndim, axis)
        if interpreting():
            return term.sum(others)
        # Pallas's own reduction has one scratch for all warpgroups, which would race.
        slot = self._scratch[consumer].slot
        return inline(
            lambda registers, scratch: registers.reduce("add", others, scratch),
            (term, layout),
            Region(slot.ref, slot.offset, SCRATCH.block, (1,)),
            result=plgpu.ShapeDtypeStruct((term.shape[axis],), _FLOAT32, layout.reduce(others)),
        )


def _other_axes(rank: int, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(rank) if other != axis)


def _write(gmem: Any, vector: jax.Array, layout: Layout) -> None:
    """Pallas's own store refuses a vector that does not fill whole cache lines."""
    if interpreting():
        gmem[...] = vector
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, ref: Any, registers: mgpu.FragmentedArray) -> None:
        registers.store_untiled(ref, optimized=False)

    store(gmem, vector)


def reduce_partials(partials: jax.Array, epilogue: Elementwise, group_features: int) -> jax.Array:
    """From what `launch` returned for a `Stats`, to the epilogue's `stats_shape`."""
    *kept, _, groups, width = partials.shape
    kept = kept[: 2 if epilogue.stats_per_image else 1]
    sums = epilogue.add_up(partials.reshape(*kept, -1, groups, width), axis=-3)
    return sums[..., :group_features].reshape(*kept, -1)
