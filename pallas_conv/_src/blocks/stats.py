"""An epilogue's stats: sums over the pixels, for each feature, such as a norm needs."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import Resource, interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.registers import LANES
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Buffer, Layout, Region, inline
from pallas_conv._src.spec.epilogue import Epilogue

_FLOAT32 = np.dtype(np.float32)
SCRATCH = Box((LANES,), (0,), _FLOAT32, None)  # where a consumer's warps meet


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
        cls, epilogue: Epilogue, tiles: Sequence[int], width: int, consumers: int
    ) -> Self | None:
        return cls(epilogue.stat_count, tiles, width, consumers) if epilogue.stats else None

    def store(
        self,
        tile: Sequence[Index],
        consumer: Index,
        terms: Sequence[jax.Array],
        layout: Layout,
        feature_axis: int,
    ) -> None:
        """Sums each of `terms`, a register tile, along all axes but one."""
        for number, term in enumerate(terms):
            width = term.shape[feature_axis]
            partial = self._reduce(term, consumer, layout, feature_axis)
            place = self._partials.at[number, *tile[:-1], pl.ds(tile[-1] * width, width)]
            _write(place, partial, layout.reduce(_other_axes(term, feature_axis)))

    def _reduce(self, term: jax.Array, consumer: Index, layout: Layout, axis: int) -> jax.Array:
        others = _other_axes(term, axis)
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


def _other_axes(term: jax.Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(term.ndim) if other != axis)


def _write(gmem: Any, vector: jax.Array, layout: Layout) -> None:
    """Pallas's own store refuses a vector that does not fill whole cache lines."""
    if interpreting():
        gmem[...] = vector
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, ref: Any, registers: mgpu.FragmentedArray) -> None:
        registers.store_untiled(ref, optimized=False)

    store(gmem, vector)


def gather(
    stats: Sequence[jax.Array], terms: Sequence[jax.Array], feature_axis: int
) -> list[jax.Array]:
    """Adds one piece's terms to those so far, if any, within each thread.

    A `features × pixels` piece is folded to 8 columns.
    """

    def parts(term: jax.Array) -> list[jax.Array]:
        firsts = range(0, term.shape[1], SWIZZLE_ROWS)
        return [term[:, first : first + SWIZZLE_ROWS] for first in firsts]

    addends = [[term] if feature_axis else parts(term) for term in terms]
    return [functools.reduce(operator.add, [*stats[i : i + 1], *a]) for i, a in enumerate(addends)]


def reduce_partials(partials: jax.Array, epilogue: Epilogue, group_features: int) -> jax.Array:
    """From what `launch` returned for a `Stats`, to the epilogue's `stats_shape`."""
    *kept, _, groups, width = partials.shape
    kept = kept[: 2 if epilogue.stats_per_image else 1]
    sums = partials.reshape(*kept, -1, groups, width).sum(-3)
    return sums[..., :group_features].reshape(*kept, -1)
