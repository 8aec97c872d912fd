"""Copies blocks between global and shared memory, with padding and strides."""

import abc
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import Resource, interpreting
from pallas_conv._src.blocks.loops import Index, ceil_divide
from pallas_conv._src.blocks.masks import Bounds, Interval
from pallas_conv._src.blocks.padding import Padding
from pallas_conv._src.blocks.shared import Box, Tile
from pallas_conv._src.spec.problem import ALIGNMENT, channel_multiple
from pallas_conv._src.util.integers import round_up

MAX_RANK = 5  # of a TMA descriptor


def align_channels(array: jax.Array) -> jax.Array:
    """Pads the last axis with zeros if its rows are not aligned for a copy."""
    size = array.shape[-1]
    missing = round_up(size, channel_multiple(array.dtype)) - size
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


class Window(Resource):
    """A window cuts an array in global memory into blocks by a `BlockSpec`, which `copies` move.

    `sm90.window.TmaWindow` is the public one, and describes the arguments. With `to_tf32`, which
    only TMA takes, a load rounds float32 to the nearest TF32 number.

    Some axes may have a `padding` of the array's own pixels. A load finds those where the block is
    one element thick. Along any other axis it gives zeros, which a `borders.Border` fills in.
    """

    parts = ("ref",)

    def __init__(
        self,
        copies: "Copies",
        array: jax.Array | jax.ShapeDtypeStruct,
        spec: pl.BlockSpec,
        *,
        step: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
        swizzle: int | None = None,
        shape: Sequence[int] | None = None,
        to_tf32: bool = False,
        padding: Mapping[int, Padding] | None = None,
    ) -> None:
        rank = len(array.shape)
        dims: Any = array.shape if spec.block_shape is None else spec.block_shape
        block = tuple(
            1 if isinstance(dim, pl.Squeezed) else getattr(dim, "block_size", dim) or 1
            for dim in dims
        )
        self.box = Box(block, tuple(order or range(rank)), np.dtype(array.dtype), swizzle)
        self.copies, self.to_tf32, self.padding = copies, to_tf32, padding or {}
        self.shape = tuple(shape or array.shape)
        self._index_map: Any = spec.index_map or (lambda *_: (0,) * rank)
        self.step = tuple(step or (1,) * rank)
        self.low = tuple(dim.padding[0] if isinstance(dim, pl.Element) else 0 for dim in dims)
        self._scale = tuple(
            1 if isinstance(dim, pl.Element) else size
            for dim, size in zip(dims, block, strict=True)
        )
        self.strides = tuple(
            math.prod(array.shape[axis + 1 :]) if size > 1 or axis == rank - 1 else 0
            for axis, size in enumerate(array.shape)
        )
        self.offset = 0  # in elements, from the start of the array to that of the window
        self._check(array.shape)
        copies.check(self)
        is_output = isinstance(array, jax.ShapeDtypeStruct)
        self.ref: Any = array if is_output else lambda: self._source(jnp.asarray(array))

    @property
    def on_arrays(self) -> Sequence["Window"]:
        """Lists the windows that copy its blocks. A joined array has one for each part."""
        return [self]

    @property
    def part_pitch(self) -> int:
        """Each of a box's parts starts so many elements after the last, in the array."""
        return self.box.part_width

    def load(self, index: Sequence[Any], tile: Tile, barriers: Any, barrier: Index) -> None:
        """Starts to copy block `index` into `tile`, and then arrives at `barriers[barrier]`."""
        if interpreting():
            shared = tile.slot.ref.at[tile.slot.index]
            axes = zip(self._start(index), self.low, strict=True)
            starts = [start - min(low, 0) for start, low in axes]  # in the padded copy
            plgpu.copy_gmem_to_smem(self._slice(starts), shared, barriers.at[barrier])
        else:
            self.copies.load(self, origin(self, index), tile, barriers, barrier)

    def store(self, index: Sequence[Any], tile: Tile) -> None:
        """Starts to copy `tile` to block `index`. `plgpu.wait_smem_to_gmem` waits for it."""
        starts = origin(self, index)
        for start, low, size in zip(starts, self.low, self.box.block, strict=True):
            if size > 1 and (start < 0 if isinstance(start, int) else low > 0):
                raise ValueError(
                    "TMA cannot store a block that starts in front of the array, so spec may have"
                    f" no low padding and no negative index; got the padding {self.low}"
                )
        self.copies.sync()
        if not interpreting():
            self.copies.store(self, starts, tile)
            return

        @pl.when(functools.reduce(operator.and_, (start >= 0 for start in starts)))
        def _() -> None:
            plgpu.copy_smem_to_gmem(tile.slot.ref.at[tile.slot.index], self._slice(starts))

    def _start(self, index: Sequence[Any]) -> list[Index]:
        blocks = self._index_map(*index)
        blocks = blocks if isinstance(blocks, Sequence) else (blocks,)
        starts = [block * scale for block, scale in zip(blocks, self._scale, strict=True)]
        for axis, padding in self.padding.items():
            if self.box.block[axis] == 1:
                starts[axis] = padding.source(starts[axis] - self.low[axis]) + self.low[axis]
        return starts

    def _source(self, array: jax.Array) -> jax.Array:
        """Returns the array, padded, broadcast and rounded for the interpreter's plain copies."""
        if not interpreting():
            return array
        if self.to_tf32:
            array = lax.reduce_precision(array, exponent_bits=8, mantissa_bits=10)
        padding = [(max(low, 0), 0) for low in self.low]
        return jnp.pad(jnp.broadcast_to(array, self.shape), padding)

    def _slice(self, starts: Sequence[Index]) -> Any:
        axes = zip(starts, self.box.block, self.step, strict=True)
        return self.ref.at[tuple(pl.ds(jnp.int32(start), size, step) for start, size, step in axes)]

    def _check(self, shape: tuple[int, ...]) -> None:
        box, rank = self.box, len(shape)
        if not rank == len(box.block) == len(self.step) == len(self.shape) > 0:
            raise ValueError(f"spec, step and shape need an entry for each axis of {shape}")
        if sorted(box.order) != list(range(rank)) or box.order[-1] != rank - 1:
            raise ValueError(f"order must be a permutation ending in {rank - 1}; got {box.order}")
        if np.broadcast_shapes(shape, self.shape) != self.shape or shape[-1] != self.shape[-1]:
            raise ValueError(
                f"shape must broadcast {shape} but for its last axis; got {self.shape}"
            )
        if self.step[-1] != 1 or min(self.step) < 1:
            raise ValueError(f"step must be positive and end in 1; got {self.step}")
        if any(step > 1 and scale > 1 for step, scale in zip(self.step, self._scale, strict=True)):
            raise ValueError(f"step needs a pl.Element in spec for each axis; got {self.step}")
        lanes = ALIGNMENT // box.dtype.itemsize
        if box.block[-1] % lanes or self.low[-1] % lanes or (rank > 1 and shape[-1] % lanes):
            raise ValueError(
                f"the last axis of array, of spec's block and its padding must be multiples of"
                f" {lanes} ({ALIGNMENT} bytes); got {shape}, {box.block} and {self.low[-1]}"
            )
        if box.swizzle not in (None, 32, 64, 128) or box.block[-1] % box.part_width:
            raise ValueError(
                f"swizzle must be None, or 32, 64 or 128 bytes that divide a row of the block"
                f" {box.block}; got {box.swizzle}"
            )


def origin(window: Window, index: Sequence[Any]) -> list[Index]:
    """Returns where block `index` starts in the array."""
    return [start - low for start, low in zip(window._start(index), window.low, strict=True)]


def positions_before(window: Window, starts: Sequence[Index], axis: int, coordinate: int) -> Index:
    """Counts the positions of the block at `starts` that lie in front of a coordinate."""
    count = ceil_divide(jnp.maximum(coordinate - starts[axis], 0), window.step[axis])
    return jnp.minimum(count, window.box.block[axis])


def bounds(window: Window, index: Sequence[Any], axes: Iterable[int]) -> Bounds:
    """Returns the part of block `index` that lies in the array or its `padding`, on these axes."""
    before = functools.partial(positions_before, window, origin(window, index))

    def interval(axis: int) -> Interval:
        if padding := window.padding.get(axis):
            return Interval(0, before(axis, padding.size + max(padding.high, 0)))
        start = before(axis, 0) if window.low[axis] > 0 else 0
        return Interval(start, before(axis, window.shape[axis]))

    return {axis: interval(axis) for axis in axes}


class OverlappingWindow(Window):
    """This window reads the memory of `array` as an input of this shape, at these strides."""

    def __init__(
        self,
        copies: "Copies",
        array: jax.Array,
        shape: Sequence[int],
        strides: Sequence[int],
        spec: pl.BlockSpec,
        **placement: Any,
    ) -> None:
        aligned = (*shape[:-1], round_up(shape[-1], channel_multiple(array.dtype)))
        super().__init__(copies, jax.ShapeDtypeStruct(aligned, array.dtype), spec, **placement)
        self.shape, self.strides = tuple(shape), tuple(strides)
        copies.check(self)

        def source() -> jax.Array:
            if not interpreting():  # Mosaic wants as many axes as a descriptor has, all aligned
                return array.reshape(*[1] * (MAX_RANK - 1), -1)
            places = sum(map(operator.mul, jnp.indices(shape, sparse=True), strides))
            return self._source(array.ravel()[places])

        self.ref = source


class Copies(abc.ABC):
    """These are an architecture's ways to move boxes to and from shared memory, and to wait.

    The interpreter has one kind of copy, which `Window` runs in place of `load` and `store`.
    """

    capability: str  # the compute capability whose instructions they are

    @abc.abstractmethod
    def check(self, window: Window) -> None:
        """Raises a `ValueError` if they cannot move its blocks."""

    @abc.abstractmethod
    def barriers(self, loads: int, count: int) -> Any:
        """Returns the scratch for `count` barriers, at each of which so many `loads` arrive."""

    @abc.abstractmethod
    def load(
        self, window: Window, starts: Sequence[Index], tile: Tile, barriers: Any, barrier: Index
    ) -> None: ...

    @abc.abstractmethod
    def store(self, window: Window, starts: Sequence[Index], tile: Tile) -> None: ...

    @abc.abstractmethod
    def wait_for_loads(self, barriers: Any, barrier: Index) -> None: ...

    @abc.abstractmethod
    def wait_for_stores(self) -> None:
        """Waits until their tiles may be written again."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Orders this warpgroup's reads and writes of shared memory before all that follows."""
