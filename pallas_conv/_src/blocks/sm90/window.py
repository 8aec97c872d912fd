"""Block copies between global and shared memory, with padding and strides."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import Resource, interpreting
from pallas_conv._src.blocks.loops import Index, ceil_divide, divide, where
from pallas_conv._src.blocks.shared import Box, Tile
from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.blocks.sm90.masks import Bounds, Interval
from pallas_conv._src.util.integers import cdiv, round_up


def channel_multiple(*dtypes: np.dtype) -> int:
    """What TMA needs the last axis to be a multiple of, in arrays of any of these dtypes."""
    return tma.ALIGNMENT // min(dtype.itemsize for dtype in dtypes)


def align_channels(array: jax.Array) -> jax.Array:
    """Pads the last axis with zeros if TMA could not address its rows."""
    size = array.shape[-1]
    missing = round_up(size, channel_multiple(array.dtype)) - size
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


class Window(Resource):
    """An array in global memory, cut into blocks by a `BlockSpec`.

    A load gives zeros wherever its block lies outside the array, and a store leaves that part out.
    But a stored block may not start in front of the array, along an axis where it is longer than 1.

    Args:
      array: an input, or the `jax.ShapeDtypeStruct` of an output. Its rows must be a multiple of
        16 bytes long.
      spec: the blocks. Along a `pl.Element(size, padding=(low, high))` axis they may overlap: the
        index counts elements of the array with `low` zeros in front (or `-low` elements cut off).
      step: for each axis, the distance between the elements of a block. It needs `pl.Element`.
      order: the order of the axes in shared memory. The last one stays last.
      swizzle: 32, 64 or 128 bytes for a tile that is used as a `Matrix`.
      shape: a shape that the array is broadcast to as it is read, along any axis but the last.
    """

    parts = ("ref",)

    def __init__(
        self,
        array: jax.Array | jax.ShapeDtypeStruct,
        spec: pl.BlockSpec,
        *,
        step: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
        swizzle: int | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        rank = len(array.shape)
        dims: Any = array.shape if spec.block_shape is None else spec.block_shape
        block = tuple(
            1 if isinstance(dim, pl.Squeezed) else getattr(dim, "block_size", dim) or 1
            for dim in dims
        )
        self.box = Box(block, tuple(order or range(rank)), np.dtype(array.dtype), swizzle)
        self.shape = tuple(shape or array.shape)
        self._index_map: Any = spec.index_map or (lambda *_: (0,) * rank)
        self._step = tuple(step or (1,) * rank)
        self._low = tuple(dim.padding[0] if isinstance(dim, pl.Element) else 0 for dim in dims)
        self._scale = tuple(
            1 if isinstance(dim, pl.Element) else size
            for dim, size in zip(dims, block, strict=True)
        )
        self._strides = tuple(
            math.prod(array.shape[axis + 1 :]) if size > 1 or axis == rank - 1 else 0
            for axis, size in enumerate(array.shape)
        )
        self._check(array.shape)
        self._check_descriptors()
        is_output = isinstance(array, jax.ShapeDtypeStruct)
        self.ref: Any = array if is_output else lambda: self._source(jnp.asarray(array))

    def load(self, index: Sequence[Any], tile: Tile, barriers: Any, barrier: Index) -> None:
        """Starts to copy block `index` into `tile`, and then arrives at `barriers[barrier]`."""
        if interpreting():
            shared = tile.slot.ref.at[tile.slot.index]
            axes = zip(self._start(index), self._low, strict=True)
            starts = [start - min(low, 0) for start, low in axes]  # in the padded copy
            plgpu.copy_gmem_to_smem(self._slice(starts), shared, barriers.at[barrier])
        else:
            self._copy(index, tile, (barriers, barrier))

    def store(self, index: Sequence[Any], tile: Tile) -> None:
        """Starts to copy `tile` to block `index`. `plgpu.wait_smem_to_gmem` waits for it."""
        starts = origin(self, index)
        for start, low, size in zip(starts, self._low, self.box.block, strict=True):
            if size > 1 and (start < 0 if isinstance(start, int) else low > 0):
                raise ValueError(
                    "TMA cannot store a block that starts in front of the array, so spec may have"
                    f" no low padding and no negative index; got the padding {self._low}"
                )
        plgpu.commit_smem()
        if not interpreting():
            self._copy(index, tile, None)
            return

        @pl.when(functools.reduce(operator.and_, (start >= 0 for start in starts)))
        def _() -> None:
            plgpu.copy_smem_to_gmem(tile.slot.ref.at[tile.slot.index], self._slice(starts))

    def _start(self, index: Sequence[Any]) -> list[Index]:
        blocks = self._index_map(*index)
        blocks = blocks if isinstance(blocks, Sequence) else (blocks,)
        return [block * scale for block, scale in zip(blocks, self._scale, strict=True)]

    def _source(self, array: jax.Array) -> jax.Array:
        """The interpreter has neither negative coordinates nor zero strides, so it gets a copy."""
        if not interpreting():
            return array
        padding = [(max(low, 0), 0) for low in self._low]
        return jnp.pad(jnp.broadcast_to(array, self.shape), padding)

    def _slice(self, starts: Sequence[Index]) -> Any:
        axes = zip(starts, self.box.block, self._step, strict=True)
        return self.ref.at[tuple(pl.ds(jnp.int32(start), size, step) for start, size, step in axes)]

    def _copy(self, index: Sequence[Any], tile: Tile, barrier: tuple[Any, Index] | None) -> None:
        slot, parts = tile.slot, (self.box.parts, self.box.part_size)
        for applies, view, origin in self._descriptors(self._start(index)):

            @pl.when(applies)
            def _() -> None:
                tma.copy(self.ref, view, origin, slot.ref, slot.offset, parts, barrier)

    def _descriptors(
        self, starts: Sequence[Index]
    ) -> Iterator[tuple[Any, tma.TensorMap, Sequence[Index]]]:
        """Each descriptor that a block may need: whether it does, and the block's place in it."""
        # TMA has five axes. Those along which the box is one element deep share one of them, and
        # so does the phase of each step: which of the array's subsamplings the box lies in.
        box = self.box
        flat: list[_Coordinate] = []
        deep: list[list[tuple[Any, _Coordinate]]] = []
        for axis in box.order:
            size, step, stride = self.shape[axis], self._step[axis], self._strides[axis]
            if box.block[axis] == 1:
                flat.append(_Coordinate(starts[axis] - self._low[axis], size, stride))
                continue
            lead = cdiv(self._low[axis], step)
            start, phase = divide(starts[axis] + (lead * step - self._low[axis]), step)
            if step > 1:
                flat.append(_Coordinate(phase, min(step, size), stride))
            # The first phases may be one element longer, which takes another descriptor.
            length, longer = divmod(size, step)
            lengths: list[tuple[Any, int]] = [(True, max(length, 1))]
            if longer:
                lengths = [(phase < longer, length + 1), (phase >= longer, max(length, 1))]
            pitch = min(step, size) * stride  # a step beyond the array is never taken
            along = functools.partial(_Coordinate, start - lead, stride=pitch, box=box.block[axis])
            deep.append([(case, along(extent=extent)) for case, extent in lengths])

        for choice in itertools.product(*deep):
            cases, axes = zip(*choice, strict=True)
            yield functools.reduce(operator.and_, cases), *_descriptor(box, flat, axes)

    def _check_descriptors(self) -> None:
        """Only a block's place depends on its index, so one block shows them all."""
        for _, view, _ in self._descriptors([0] * len(self.shape)):
            view.check(self.box.dtype.itemsize)

    def _check(self, shape: tuple[int, ...]) -> None:
        box, rank = self.box, len(shape)
        if not rank == len(box.block) == len(self._step) == len(self.shape) > 0:
            raise ValueError(f"spec, step and shape need an entry for each axis of {shape}")
        if sorted(box.order) != list(range(rank)) or box.order[-1] != rank - 1:
            raise ValueError(f"order must be a permutation ending in {rank - 1}; got {box.order}")
        if np.broadcast_shapes(shape, self.shape) != self.shape or shape[-1] != self.shape[-1]:
            raise ValueError(
                f"shape must broadcast {shape} but for its last axis; got {self.shape}"
            )
        if self._step[-1] != 1 or min(self._step) < 1:
            raise ValueError(f"step must be positive and end in 1; got {self._step}")
        if max(self._step) > 1 and 1 not in box.block:
            raise ValueError(f"step needs a block with an axis of length 1; got {box.block}")
        if any(step > 1 and scale > 1 for step, scale in zip(self._step, self._scale, strict=True)):
            raise ValueError(f"step needs a pl.Element in spec for each axis; got {self._step}")
        lanes = tma.ALIGNMENT // box.dtype.itemsize
        if box.block[-1] % lanes or self._low[-1] % lanes or (rank > 1 and shape[-1] % lanes):
            raise ValueError(
                f"the last axis of array, of spec's block and its padding must be multiples of"
                f" {lanes} ({tma.ALIGNMENT} bytes); got {shape}, {box.block} and {self._low[-1]}"
            )
        if box.swizzle not in (None, 32, 64, 128) or box.block[-1] % box.part_width:
            raise ValueError(
                f"swizzle must be None, or 32, 64 or 128 bytes that divide a row of the block"
                f" {box.block}; got {box.swizzle}"
            )
        axes = 1 + sum(size > 1 for size in box.block[:-1]) + (1 in box.block[:-1])
        if max(*box.block[:-1], box.part_width, 1) > tma.MAX_EXTENT or axes > tma.MAX_RANK:
            raise ValueError(
                f"spec's block may be up to {tma.MAX_EXTENT} long along {tma.MAX_RANK} axes, where"
                f" all axes of length 1 count as one; got {box.block}"
            )


def origin(window: Window, index: Sequence[Any]) -> list[Index]:
    """Where block `index` starts in the array."""
    return [start - low for start, low in zip(window._start(index), window._low, strict=True)]


def bounds(window: Window, index: Sequence[Any], axes: Iterable[int]) -> Bounds:
    """The part of block `index` that lies inside the array, along each of these axes."""
    starts = origin(window, index)

    def positions_before(axis: int, coordinate: int) -> Index:
        count = ceil_divide(jnp.maximum(coordinate - starts[axis], 0), window._step[axis])
        return jnp.minimum(count, window.box.block[axis])

    return {
        axis: Interval(
            positions_before(axis, 0) if window._low[axis] > 0 else 0,
            positions_before(axis, window.shape[axis]),
        )
        for axis in axes
    }


class OverlappingWindow(Window):
    """A `Window` that reads the memory of `array` as an input of this shape, at these strides."""

    def __init__(
        self,
        array: jax.Array,
        shape: Sequence[int],
        strides: Sequence[int],
        spec: pl.BlockSpec,
        **placement: Any,
    ) -> None:
        aligned = (*shape[:-1], round_up(shape[-1], channel_multiple(array.dtype)))
        super().__init__(jax.ShapeDtypeStruct(aligned, array.dtype), spec, **placement)
        self.shape, self._strides = tuple(shape), tuple(strides)
        self._check_descriptors()

        def source() -> jax.Array:
            if not interpreting():  # Mosaic wants as many axes as a descriptor has, all aligned
                return array.reshape(*[1] * (tma.MAX_RANK - 1), -1)
            places = sum(map(operator.mul, jnp.indices(shape, sparse=True), strides))
            return self._source(array.ravel()[places])

        self.ref = source


class _Coordinate(NamedTuple):
    """Where a box lies along one axis of a strided view."""

    start: Index
    extent: int
    stride: int
    box: int = 1


def _descriptor(
    box: Box, flat: Sequence[_Coordinate], deep: Sequence[_Coordinate]
) -> tuple[tma.TensorMap, Sequence[Index]]:
    """Merges the `flat` axes. A box outside any of them is moved off the end of the last axis."""
    *axes, last = deep
    inside: Any = True
    for axis in flat:
        inside &= (axis.start >= 0) & (axis.start < axis.extent)
    start = where(inside, last.start, round_up(last.extent, tma.ALIGNMENT))
    axes.append(_Coordinate(start, last.extent, 1, box.part_width))
    if moving := [axis for axis in flat if axis.extent > 1 and axis.stride]:
        unit = math.gcd(*(axis.stride for axis in moving))
        # Outside, any value will do. A scalar may wrap around, but a Python int must fit int32.
        starts: Any = (a.start % a.extent if isinstance(a.start, int) else a.start for a in moving)
        start = sum(i * (axis.stride // unit) for i, axis in zip(starts, moving, strict=True))
        extent = 1 + sum((axis.extent - 1) * (axis.stride // unit) for axis in moving)
        axes.insert(0, _Coordinate(start, extent, unit))
    starts, extents, strides, sizes = zip(*axes, strict=True)
    return tma.TensorMap(extents, strides, sizes, box.swizzle), starts
