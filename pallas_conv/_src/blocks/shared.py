"""Holds tiles in shared memory, and copies them to and from registers.

On the GPU a buffer is flat memory and a tile is a strided view of it. The interpreter has no such
views, so there a buffer keeps the shape of its boxes, and a tile is an index into one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from pallas_conv._src.blocks.launch import Resource, interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.jax_compat.private import gpu_lowering, gpu_utils
from pallas_conv._src.spec.device import Architecture
from pallas_conv._src.util.integers import round_up

type Layout = Any  # a member of plgpu.Layout, or what calling one gives

SWIZZLE_ROWS = 8  # the swizzle's pattern repeats after so many rows
_BUFFER_ALIGNMENT = 1024  # so that each buffer starts a swizzle's pattern
_BARRIER_BYTES = 1024


@dataclasses.dataclass(frozen=True)
class Box:
    """A box says how a block of an array lies in shared memory.

    A swizzled box is a matrix whose rows are all axes but the last. It is cut into `parts`, each as
    wide as the swizzle, which lie one after another.
    """

    block: tuple[int, ...]  # in the array's order of axes
    order: tuple[int, ...]
    dtype: np.dtype
    swizzle: int | None
    row_multiple: int = 1  # there is room for so many rows, which are then rewritten at a time
    transposes_runs: bool = False  # it is written only for `gemm`, as `runs.py` shows

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.block[axis] for axis in self.order)

    @property
    def rows(self) -> int:
        return math.prod(self.block[:-1])

    @property
    def bytes(self) -> int:
        return math.prod(self.block) * self.dtype.itemsize

    @property
    def part_width(self) -> int:
        return self.swizzle // self.dtype.itemsize if self.swizzle else self.block[-1]

    @property
    def parts(self) -> int:
        return self.block[-1] // self.part_width

    @property
    def part_size(self) -> int:
        """Counts a part's elements, with the padding that aligns what follows for TMA."""
        alignment = SWIZZLE_ROWS * self.swizzle if self.swizzle else 128
        rows = round_up(self.rows, self.row_multiple)
        return round_up(rows * self.part_width, alignment // self.dtype.itemsize)

    def offset(self, row: Any, column: Any) -> Any:
        """Returns an element's offset, before the swizzle."""
        width = self.part_width
        return column // width * self.part_size + row * width + column % width

    @functools.cached_property
    def _tile_bytes(self) -> int:
        return self.parts * self.part_size * self.dtype.itemsize

    @property
    def _overrun(self) -> int:
        """A matrix is rounded up to whole swizzle patterns, so it may be read past its box."""
        return SWIZZLE_ROWS * (self.swizzle or 128)

    def buffer_bytes(self, count: int) -> int:
        return round_up(count * self._tile_bytes + self._overrun, _BUFFER_ALIGNMENT)

    def tiles_in(self, room: int) -> int:
        """Returns the largest count whose buffer fits in `room` bytes."""
        return (room - room % _BUFFER_ALIGNMENT - self._overrun) // self._tile_bytes


@dataclasses.dataclass(frozen=True)
class Stages:
    """A ring takes these `count` stages, each with a tile for every box."""

    boxes: tuple[Box, ...]
    count: int

    @classmethod
    def filling(cls, room: int, boxes: Sequence[Box], limit: int) -> Self:
        """Returns as many as fit in `room` bytes, up to `limit`."""
        return cls(tuple(boxes), min(limit, room // sum(box.buffer_bytes(1) for box in boxes)))

    @property
    def bytes(self) -> int:
        return sum(box.buffer_bytes(self.count) for box in self.boxes)


def buffer_room(architecture: Architecture) -> int:
    """Returns the bytes that all of a CTA's buffers may take."""
    return architecture.smem_bytes - _BARRIER_BYTES


class Buffer(Resource):
    """A buffer holds `count` tiles of a window's `box`. In a kernel, `buffer[i]` is one."""

    parts = ("ref",)

    def __init__(self, box: Box, count: int = 1) -> None:
        def storage() -> Any:
            flat = (box.buffer_bytes(count) // box.dtype.itemsize,)
            return plgpu.SMEM((count, *box.block) if interpreting() else flat, box.dtype)

        self.box = box
        self.ref: Any = storage

    def __getitem__(self, slot: Index) -> "Tile":
        rank = len(self.box.shape)
        return Tile(Slot(self.ref, self.box, slot), (0,) * rank, self.box.shape, (1,) * rank)


@dataclasses.dataclass(frozen=True)
class Slot:
    """A slot is one box of a buffer. The GPU finds it by `offset`, and the interpreter by `get`."""

    ref: Any
    box: Box
    index: Index
    contents: jax.Array | None = None  # in the interpreter, if they are known not to change

    @property
    def offset(self) -> Index:
        return self.index * (self.box.parts * self.box.part_size)

    def get(self) -> jax.Array:
        """Returns the whole box, in the interpreter."""
        if self.contents is not None:
            return self.contents
        return self.ref[self.index].reshape(self.box.block).transpose(self.box.order)

    def set(self, value: jax.Array) -> None:
        in_array_order = value.transpose(np.argsort(self.box.order))
        self.ref[self.index] = in_array_order.reshape(self.ref.shape[1:])


@dataclasses.dataclass(frozen=True)
class StridedView:
    """This is a strided view of shared memory, on the GPU."""

    ref: Any
    offset: Index
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def restride(ref: ir.Value, offset: Any, shape: Sequence[int], strides: Sequence[int]) -> ir.Value:
    """Views the memory under `ref`, `offset` elements in. `offset` may be a kernel scalar."""
    kind = ir.MemRefType(ref.type)
    static, dynamic = offset, []
    if not isinstance(offset, int):
        static = ir.ShapedType.get_dynamic_stride_or_offset()
        base = memref.extract_strided_metadata(ref)[1]
        dynamic = [arith.addi(base, gpu_lowering._as_index(offset))]
    layout = ir.StridedLayoutAttr.get(static, list(strides))
    view = ir.MemRefType.get(list(shape), kind.element_type, layout, kind.memory_space)
    return memref.reinterpret_cast(view, ref, dynamic, [], [], [static], shape, strides)


def byte_address(ref: ir.Value) -> ir.Value:
    """Returns where a view of shared memory starts, as the 32 bits that PTX takes."""
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), gpu_utils.memref_ptr(ref))


def inline(body: Callable[..., Any], *args: Any, result: Any = None) -> Any:
    """Calls Mosaic code with a memref for each view, and registers for each (tile, layout)."""
    flat: list[Any] = []
    types: list[Any] = []
    for arg in args:
        if isinstance(arg, StridedView):
            flat.append((arg.ref, jnp.int32(arg.offset)))
            types.append((plgpu.RefType(), plgpu.Layout.WG_SPLAT(())))
        else:
            flat.append(plgpu.layout_cast(*arg))
            types.append(arg[1])

    def as_given(arg: Any, value: Any) -> Any:
        if isinstance(arg, StridedView):
            return restride(value[0], value[1], arg.shape, arg.strides)
        return value

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def call(_: Any, *lowered: Any) -> Any:
        return body(*map(as_given, args, lowered))

    return call(*flat)


def signedness(dtype: np.dtype) -> bool | None:
    return jnp.issubdtype(dtype, jnp.signedinteger) if jnp.issubdtype(dtype, jnp.integer) else None


@dataclasses.dataclass(frozen=True)
class Tile:
    """A tile is a box in shared memory, or a strided part of one."""

    slot: Slot
    start: tuple[Index, ...]
    shape: tuple[int, ...]
    step: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.slot.box.dtype

    def slice(
        self, start: Sequence[Index], shape: Sequence[int], step: Sequence[int] | None = None
    ) -> Self:
        """Takes `shape` elements from `start` on, `step` apart. A step of 0 repeats one."""
        step = step or (1,) * len(shape)
        for first, count, by, size in zip(start, shape, step, self.shape, strict=True):
            first = first if isinstance(first, int) else 0
            if first < 0 or first + (count - 1) * by >= size:
                raise ValueError(f"start {start}, shape {shape}, step {step} leave {self.shape}")
        return dataclasses.replace(
            self,
            start=tuple(a + b * s for a, b, s in zip(self.start, start, self.step, strict=True)),
            shape=tuple(shape),
            step=tuple(a * b for a, b in zip(self.step, step, strict=True)),
        )

    def read(self, layout: Layout) -> jax.Array:
        """Copies the tile into registers."""
        if interpreting():
            return self.slot.get()[self._indices()]

        def load(ref: ir.Value) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.load_untiled(
                ref, layout=layout.to_mgpu(), is_signed=signedness(self.dtype), optimized=False
            )

        result = plgpu.ShapeDtypeStruct(self.shape, self.dtype, layout)
        return inline(load, self._strided_view(), result=result)

    def gather(self, last: jax.Array, layout: Layout) -> jax.Array:
        """Reads the tile, taking each element's index along the last axis from `last`."""
        if interpreting():
            return jnp.take_along_axis(self.read(layout), last, axis=-1)

        def load(ref: ir.Value, last: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            def element(index: ir.Value, position: Sequence[ir.Value]) -> ir.Value:
                column = arith.index_cast(ir.IndexType.get(), index)
                return memref.load(ref, [*position[:-1], column])

            return last.foreach(element, create_array=True, is_signed=signedness(self.dtype))

        result = plgpu.ShapeDtypeStruct(last.shape, self.dtype, layout)
        return inline(load, self._strided_view(), (last, layout), result=result)

    def write(self, value: jax.Array, layout: Layout) -> None:
        """Copies registers into the tile, rounded to its dtype."""
        value = value.astype(self.dtype)
        if interpreting():
            self.slot.set(self.slot.get().at[self._indices()].set(value))
            return

        def store(ref: ir.Value, registers: mgpu.FragmentedArray) -> None:
            registers.store_untiled(ref, optimized=False)

        inline(store, self._strided_view(), (value, layout))

    def _indices(self) -> tuple[jax.Array, ...]:
        axes = zip(self.start, self.shape, self.step, strict=True)
        return jnp.ix_(*(start + step * jnp.arange(size) for start, size, step in axes))

    def _strided_view(self) -> StridedView:
        box = self.slot.box
        if box.swizzle:
            raise ValueError("a swizzled tile is read and written as a Matrix")
        strides = [math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape))]
        offset = self.slot.offset + sum(a * b for a, b in zip(self.start, strides, strict=True))
        steps = tuple(a * b for a, b in zip(self.step, strides, strict=True))
        return StridedView(self.slot.ref, offset, self.shape, steps)


def reshaped(tile: Tile, shape: tuple[int, ...]) -> Tile:
    """Gives another shape to a whole tile whose axes lie in the array's order."""
    slot = dataclasses.replace(tile.slot, box=dataclasses.replace(tile.slot.box, block=shape))
    return dataclasses.replace(tile, slot=slot, shape=shape)


def read_only(tile: Tile) -> Tile:
    """Marks a tile that nothing writes while it is in use, so the interpreter fetches it once.

    There every access to shared memory costs milliseconds.
    """
    if not interpreting():
        return tile
    return dataclasses.replace(tile, slot=dataclasses.replace(tile.slot, contents=tile.slot.get()))
