"""Block copies between global and shared memory, with padding and strides."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import tma
from pallas_conv._src.blocks.launch import Resource, interpreting
from pallas_conv._src.blocks.shared import Box, Index, Tile, round_up

CHANNEL_MULTIPLE = 8  # TMA addresses rows of 16 bytes, which is 8 of the narrowest dtype


def align_channels(array: jax.Array) -> jax.Array:
    """Pads the last axis with zeros if TMA could not address its rows."""
    missing = round_up(array.shape[-1], CHANNEL_MULTIPLE) - array.shape[-1]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


class Window(Resource):
    """An array in global memory, cut into blocks by a `BlockSpec`.

    A load gives zeros wherever its block lies outside the array, and a store leaves that part out.

    Args:
      array: an input, or the `jax.ShapeDtypeStruct` of an output. Its rows must be a multiple of
        16 bytes long.
      spec: the blocks. Along a `pl.Element(size, padding=(low, high))` axis they may overlap: the
        index counts elements of the array with `low` zeros in front (or `-low` elements cut off).
      step: for each axis, a stride. The window then sees only every `step`th element.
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
        dims = array.shape if spec.block_shape is None else spec.block_shape
        block = tuple(getattr(dim, "block_size", dim) or 1 for dim in dims)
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
        is_output = isinstance(array, jax.ShapeDtypeStruct)
        self.ref: Any = array if is_output else lambda: self._source(jnp.asarray(array))

    def load(self, index: Sequence[Index], tile: Tile, barriers: Any, barrier: Index) -> None:
        """Starts to copy block `index` into `tile`, and arrives at `barriers[barrier]` when done."""
        if interpreting():
            shared = tile.slot.ref.at[tile.slot.index]
            plgpu.copy_gmem_to_smem(self._slice(index), shared, barriers.at[barrier])
        else:
            self._copy(index, tile, (barriers, barrier))

    def store(self, index: Sequence[Index], tile: Tile) -> None:
        """Starts to copy `tile` to block `index`. `plgpu.wait_smem_to_gmem` waits for it."""
        plgpu.commit_smem()
        if interpreting():
            plgpu.copy_smem_to_gmem(tile.slot.ref.at[tile.slot.index], self._slice(index))
        else:
            self._copy(index, tile, None)

    def _start(self, index: Sequence[Index]) -> list[Index]:
        blocks = self._index_map(*index)
        blocks = blocks if isinstance(blocks, Sequence) else (blocks,)
        return [block * scale for block, scale in zip(blocks, self._scale, strict=True)]

    def _source(self, array: jax.Array) -> jax.Array:
        """The interpreter has neither negative coordinates nor zero strides, so it gets a copy."""
        if not interpreting():
            return array
        padding = [(max(low, 0), 0) for low in self._low]
        return jnp.pad(jnp.broadcast_to(array, self.shape), padding)

    def _slice(self, index: Sequence[Index]) -> Any:
        axes = zip(self._start(index), self.box.block, self._step, self._low, strict=True)
        return self.ref.at[
            tuple(
                pl.ds(jnp.int32(start * step - min(low, 0)), size, step)
                for start, size, step, low in axes
            )
        ]

    def _copy(self, index: Sequence[Index], tile: Tile, barrier: tuple[Any, Index] | None) -> None:
        box, last = self.box, len(self.shape) - 1
        offset, starts, extents, strides = 0, self._start(index), [], []
        for axis, (size, step, low) in enumerate(zip(self.shape, self._step, self._low, strict=True)):
            # A stride is a view that begins at the first element that the stride meets.
            shift, phase = divmod(-low, step)
            offset += phase * self._strides[axis] if phase < size else 0
            starts[axis] += shift
            extents.append(max(0, pl.cdiv(size - phase, step)))
            strides.append(step * self._strides[axis])

        # TMA has five axes. Those along which the box is one element deep share one of them, and
        # a box that is outside along any of these is moved off the end of the last axis.
        flat = [axis for axis in range(last) if box.block[axis] == 1]
        deep = [axis for axis in box.order if axis not in flat]
        unit = math.gcd(*(strides[axis] for axis in flat if extents[axis] > 1)) or tma.ALIGNMENT
        pitches = {axis: strides[axis] // unit for axis in flat if extents[axis] > 1}
        inside = jnp.bool_(0 not in extents)
        for axis in flat:
            inside &= (starts[axis] >= 0) & (starts[axis] < extents[axis])
        start = [starts[axis] for axis in deep]
        start[-1] = jnp.where(inside, start[-1], round_up(extents[last], tma.ALIGNMENT))
        axes = [(max(extents[axis], 1), strides[axis], box.block[axis]) for axis in deep]
        axes[-1] = (axes[-1][0], 1, box.part_width)
        if flat:
            start.insert(0, sum(starts[axis] * pitch for axis, pitch in pitches.items()))
            extent = 1 + sum((extents[axis] - 1) * pitch for axis, pitch in pitches.items())
            axes.insert(0, (extent, unit, 1))

        view_extents, view_strides, view_box = zip(*axes, strict=True)
        view = tma.TensorMap(offset, view_extents, view_strides, view_box, box.swizzle)
        slot = tile.slot
        tma.copy(self.ref, view, start, slot.ref, slot.offset, (box.parts, box.part_size), barrier)

    def _check(self, shape: tuple[int, ...]) -> None:
        box, rank = self.box, len(shape)
        if not rank == len(box.block) == len(self._step) == len(self.shape) > 0:
            raise ValueError(f"spec, step and shape need an entry for each axis of {shape}")
        if sorted(box.order) != list(range(rank)) or box.order[-1] != rank - 1:
            raise ValueError(f"order must be a permutation ending in {rank - 1}; got {box.order}")
        if np.broadcast_shapes(shape, self.shape) != self.shape or shape[-1] != self.shape[-1]:
            raise ValueError(f"shape must broadcast {shape} but for its last axis; got {self.shape}")
        if self._step[-1] != 1 or min(self._step) < 1:
            raise ValueError(f"step must be positive and end in 1; got {self._step}")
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
