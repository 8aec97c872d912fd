"""The register-tile GEMM: matrices in shared memory, multiplied on the tensor cores."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_conv._src.blocks import registers, wgmma
from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.shared import (
    SWIZZLE_ROWS,
    Layout,
    Region,
    Slot,
    Tile,
    inline,
    signedness,
)

MATRIX_LAYOUT = plgpu.Layout.WGMMA
# The same elements in the same threads, but unpaired, which is how wgmma holds its sums.
_SUMS_LAYOUT = registers.as_layout(mgpu.fragmented_array.WGMMA_LAYOUT_ACC_32BIT)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A swizzled tile seen as a matrix: its last axis gives the columns, all others the rows."""

    slot: Slot
    first_row: Index
    row_count: int
    first_column: Index
    column_count: int
    pitch: int = SWIZZLE_ROWS
    transposed: bool = False
    shift: int | None = None  # in rows, between the copies that `repeated` sets side by side

    @classmethod
    def of(cls, tile: Tile) -> Self:
        box = tile.slot.box
        if not box.swizzle or tile.shape != box.shape:
            raise ValueError("tile must be the whole tile of a Window with a swizzle")
        return cls(tile.slot, 0, box.rows, 0, box.block[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.row_count, self.column_count)[:: -1 if self.transposed else 1]

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def rows(self, first: Index, count: int, pitch: int = SWIZZLE_ROWS) -> Self:
        """`count` of the tile's rows from `first` on, in runs of 8 that start `pitch` rows apart.

        `gemm` takes any `first` and `pitch`, since the hardware swizzles by address. That lets one
        box with a halo serve every tap. `read` and `write` need multiples of 8.
        """
        return dataclasses.replace(self, first_row=first, row_count=count, pitch=pitch)

    def columns(self, first: Index, count: int) -> Self:
        """`count` of the tile's columns from `first` on, both multiples of the swizzle's width."""
        return dataclasses.replace(self, first_column=first, column_count=count)

    def repeated(self, count: int, shift: int) -> Self:
        """`count` copies of a matrix one swizzle wide, side by side, each `shift` rows further on.

        Only `gemm` takes it. One instruction then multiplies by several taps of a box with a halo.
        """
        if count == 1:
            return self
        if self.column_count != self.slot.box.part_width:
            raise ValueError(f"only a matrix one swizzle wide can be repeated; got {self.shape}")
        return dataclasses.replace(self, column_count=count * self.column_count, shift=shift)

    def read(self, layout: Layout = MATRIX_LAYOUT) -> jax.Array:
        """Copies the matrix, whose shape must be a multiple of (64, 8), into registers."""
        box = self.slot.box
        if interpreting():
            rows = self.slot.get().reshape(box.rows, -1)
            # Rows past the box hold anything on the GPU. Here they are NaN, to show any use.
            value = rows.at[self._indices()].get(mode="fill")
            return value.T if self.transposed else value

        def load(ref: ir.Value) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.load_tiled(
                ref,
                box.swizzle,
                is_signed=signedness(box.dtype),
                layout=self._transfer_layout().to_mgpu(),
                optimized=False,
            )

        result = plgpu.ShapeDtypeStruct(self.shape, box.dtype, self._transfer_layout())
        return plgpu.layout_cast(inline(load, self.region(), result=result), layout)

    def write(self, value: jax.Array, layout: Layout = MATRIX_LAYOUT) -> None:
        """Copies registers into the matrix, rounded to its dtype."""
        box = self.slot.box
        value = plgpu.layout_cast(value, layout).astype(box.dtype)
        if interpreting():
            rows = self.slot.get().reshape(box.rows, -1)
            rows = rows.at[self._indices()].set(value.T if self.transposed else value, mode="drop")
            self.slot.set(rows.reshape(box.shape))
            return

        def store(ref: ir.Value, value: mgpu.FragmentedArray) -> None:
            value.store_tiled(ref, box.swizzle, optimized=False)

        inline(store, self.region(), (value, self._transfer_layout()))

    def region(self) -> Region:
        """The matrix as Mosaic GPU takes it: a grid of blocks of 8 rows, one swizzle wide."""
        box, width = self.slot.box, self.slot.box.part_width
        if self.row_count % SWIZZLE_ROWS or self.column_count % width:
            raise ValueError(
                f"a matrix must be a multiple of {SWIZZLE_ROWS} rows and {width} columns;"
                f" got {self.row_count} and {self.column_count}"
            )
        part, _ = divide(self.first_column, width)
        offset = self.slot.offset + part * box.part_size + self.first_row * width
        shape = (self.row_count // SWIZZLE_ROWS, self.column_count // width, SWIZZLE_ROWS, width)
        strides = (self.pitch * width, box.part_size, width, 1)
        order = (1, 0, 3, 2) if self.transposed else range(4)
        return Region(
            self.slot.ref, offset, tuple(shape[i] for i in order), tuple(strides[i] for i in order)
        )

    def operand(self, depth_axis: int) -> wgmma.Operand:
        box = self.slot.box
        swizzle = box.part_width * box.dtype.itemsize
        part = box.part_size * box.dtype.itemsize if self.shift is None else self.shift * swizzle
        along_rows = (depth_axis == 1) != self.transposed
        return wgmma.Operand(box.dtype, swizzle, self.pitch * swizzle, part, along_rows)

    def _transfer_layout(self) -> Layout:
        # Only 16-bit pairs can be transposed on the way; wider elements go one at a time.
        wide = self.slot.box.dtype.itemsize == 4
        return _SUMS_LAYOUT if wide and self.transposed else MATRIX_LAYOUT

    def _indices(self) -> tuple[jax.Array, ...]:
        run, row = jnp.divmod(jnp.arange(self.row_count), SWIZZLE_ROWS)
        rows = (self.first_row + run * self.pitch + row)[:, None]
        columns = jnp.arange(self.column_count)
        if self.shift is not None:
            copy, columns = jnp.divmod(columns, self.slot.box.part_width)
            rows += copy * self.shift
        return rows, self.first_column + columns


def accumulator(rows: int, columns: int) -> jax.Array:
    """Float32 zeros for `gemm` to add to. `rows` is a multiple of 64, `columns` of 8, up to 256."""
    if rows % 64 or columns % 8 or not 0 < columns <= 256:
        raise ValueError(
            f"rows must be a multiple of 64, and columns of 8 up to 256; got {rows} and {columns}"
        )
    return _pin(registers.zeros((rows, columns), _SUMS_LAYOUT))


def gemm(acc: jax.Array, a: Matrix, b: Matrix) -> jax.Array:
    """Starts `acc + a @ b`, and returns when the `gemm` before this one has read its operands.

    The result goes only to another `gemm` or to `gemm_result`. 16-bit operands may be transposed
    at will; float32 is multiplied as TF32, and needs `a` as it lies and `b` transposed.
    """
    if (a.shape[0], b.shape[1]) != acc.shape or a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot add a {a.shape} @ b {b.shape} to acc {acc.shape}")
    dtype, depth = a.slot.box.dtype, a.shape[1]
    if dtype != b.slot.box.dtype or dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise TypeError(f"a and b need one float dtype; got {dtype} and {b.slot.box.dtype}")
    if dtype == jnp.float32 and (a.transposed or not b.transposed):
        raise ValueError("in float32, a must be as it lies and b transposed")
    if depth * dtype.itemsize % wgmma.DEPTH_BYTES:
        raise ValueError(f"a's rows must be a multiple of {wgmma.DEPTH_BYTES} bytes; got {depth}")
    if interpreting():
        product = jnp.dot(a.read(), b.read(), precision="highest", preferred_element_type=acc.dtype)
        plgpu.commit_smem()  # wgmma's reads are ordered with TMA's writes, and these must be too
        return acc + product

    multiply = functools.partial(wgmma.multiply, (a.operand(1), b.operand(0)), depth)
    return inline(multiply, (acc, _SUMS_LAYOUT), a.region(), b.region(), result=_type(acc))


def gemm_result(acc: jax.Array) -> jax.Array:
    """Waits for every `gemm`, and gives the sums as an ordinary tile in `MATRIX_LAYOUT`.

    Indexing slices it for free, at multiples of 64 rows and 8 columns.
    """
    plgpu.wgmma_wait(0)
    return plgpu.layout_cast(_pin(acc), MATRIX_LAYOUT)


def _pin(acc: jax.Array) -> jax.Array:
    """Keeps the compiler from moving a use of these registers to where wgmma may still own them."""
    if interpreting():
        return acc
    return inline(mgpu.optimization_barrier, (acc, _SUMS_LAYOUT), result=_type(acc))


def _type(acc: jax.Array) -> Any:
    return plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, _SUMS_LAYOUT)
