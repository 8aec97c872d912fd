"""The register-tile GEMM: matrices in shared memory, multiplied on the tensor cores."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from pallas_conv._src.blocks import registers
from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.shared import (
    SWIZZLE_ROWS,
    Box,
    Layout,
    Region,
    Slot,
    Tile,
    inline,
    signedness,
)
from pallas_conv._src.blocks.sm90 import wgmma
from pallas_conv._src.util import private
from pallas_conv._src.util.integers import cdiv

MATRIX_LAYOUT = plgpu.Layout.WGMMA
_NO_SWIZZLE = 16  # as Mosaic says it
# The same elements in the same threads, but unpaired, which is how wgmma holds its sums.
_ACC_LAYOUT = registers.as_layout(private.fragmented_array.WGMMA_LAYOUT_ACC_32BIT)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A tile seen as a matrix: its last axis gives the columns, all others the rows.

    To be multiplied, or to be read without bank conflicts in `MATRIX_LAYOUT`, it needs a swizzle.
    """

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
        if tile.shape != box.shape:
            raise ValueError(f"tile must be a whole one, of shape {box.shape}; got {tile.shape}")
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
        box with a halo serve every tap. With a swizzle, `read` and `write` need multiples of 8.
        """
        if self.pitch != SWIZZLE_ROWS:
            raise ValueError(f"rows cannot cut a matrix that already has a pitch; got {self.pitch}")
        first += self.first_row
        return dataclasses.replace(self, first_row=first, row_count=count, pitch=pitch)

    def columns(self, first: Index, count: int) -> Self:
        """`count` of the tile's columns from `first` on, a multiple of the swizzle's width.

        `gemm` takes any `count` that makes a multiple of 32 bytes; `read` and `write` whole widths.
        """
        if isinstance(first, int) and first % (width := self.slot.box.part_width):
            raise ValueError(f"first must be a multiple of {width} columns; got {first}")
        return dataclasses.replace(self, first_column=self.first_column + first, column_count=count)

    def halves(self) -> tuple[Self, Self]:
        """The first and the second half of the tile's rows, which must be a multiple of 16."""
        first = dataclasses.replace(self, row_count=self.row_count // 2)
        skipped = first.row_count // SWIZZLE_ROWS * self.pitch
        return first, dataclasses.replace(first, first_row=self.first_row + skipped)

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
        box = self._aligned_box()
        if interpreting():
            return self._interpreted()

        def load(ref: ir.Value) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.load_tiled(
                ref,
                box.swizzle or _NO_SWIZZLE,
                is_signed=signedness(box.dtype),
                layout=self._transfer_layout(layout).to_mgpu(),
                optimized=False,
            )

        result = plgpu.ShapeDtypeStruct(self.shape, box.dtype, self._transfer_layout(layout))
        return plgpu.layout_cast(inline(load, self._region(), result=result), layout)

    def write(self, value: jax.Array, layout: Layout = MATRIX_LAYOUT) -> None:
        """Copies registers into the matrix, rounded to its dtype."""
        box = self._aligned_box()
        value = plgpu.layout_cast(value, layout).astype(box.dtype)
        if interpreting():
            rows = self.slot.get().reshape(box.rows, -1)
            rows = rows.at[self._indices()].set(value.T if self.transposed else value, mode="drop")
            self.slot.set(rows.reshape(box.shape))
            return

        def store(ref: ir.Value, value: mgpu.FragmentedArray) -> None:
            value.store_tiled(ref, box.swizzle or _NO_SWIZZLE, optimized=False)

        inline(store, self._region(), (value, self._transfer_layout(layout)))

    def _interpreted(self) -> jax.Array:
        # Rows past the box hold anything on the GPU. Here they are NaN, to show any use.
        rows = self.slot.get().reshape(self.slot.box.rows, -1)
        value = rows.at[self._indices()].get(mode="fill")
        return value.T if self.transposed else value

    def _region(self) -> Region:
        """The matrix as Mosaic GPU takes it: a grid of blocks of 8 rows, one swizzle wide."""
        box, width = self.slot.box, self.slot.box.part_width
        part, _ = divide(self.first_column, width)
        offset = self.slot.offset + part * box.part_size + self.first_row * width
        shape = (
            self.row_count // SWIZZLE_ROWS,
            cdiv(self.column_count, width),
            SWIZZLE_ROWS,
            width,
        )
        strides = (self.pitch * width, box.part_size, width, 1)
        order = (1, 0, 3, 2) if self.transposed else range(4)
        return Region(
            self.slot.ref, offset, tuple(shape[i] for i in order), tuple(strides[i] for i in order)
        )

    def _operand(self, k_axis: int) -> wgmma.Operand:
        box = self.slot.box
        swizzle = box.part_width * box.dtype.itemsize
        part = box.part_size * box.dtype.itemsize if self.shift is None else self.shift * swizzle
        k_major = (k_axis == 1) != self.transposed
        return wgmma.Operand(box.dtype, swizzle, self.pitch * swizzle, part, k_major)

    def _aligned_box(self) -> Box:
        box, first = self.slot.box, self.first_row
        offsets = (first if isinstance(first, int) else 0, self.pitch)
        if self.shift is not None or (box.swizzle and any(n % SWIZZLE_ROWS for n in offsets)):
            raise ValueError("only gemm takes a repeated matrix, or rows that are not in eights")
        if self.row_count % SWIZZLE_ROWS or self.column_count % box.part_width:
            raise ValueError(
                f"a matrix must be a multiple of {SWIZZLE_ROWS} rows and {box.part_width} columns;"
                f" got {self.row_count} and {self.column_count}"
            )
        return box

    def _transfer_layout(self, layout: Layout) -> Layout:
        # Only 16-bit pairs can be transposed on the way; other elements go one at a time.
        paired = self.slot.box.dtype.itemsize == 2
        return _ACC_LAYOUT if self.transposed and not paired else layout

    def _indices(self) -> tuple[jax.Array, ...]:
        run, row = jnp.divmod(jnp.arange(self.row_count), SWIZZLE_ROWS)
        rows = (self.first_row + run * self.pitch + row)[:, None]
        columns = jnp.arange(self.column_count)
        if self.shift is not None:
            copy, columns = jnp.divmod(columns, self.slot.box.part_width)
            rows += copy * self.shift
        return rows, self.first_column + columns


def accumulator(rows: int, columns: int, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Zeros for `gemm` to add to. `rows` is a multiple of 64, and `columns` of 8 up to 256.

    For 8-bit integers `dtype` is int32, and `columns` a multiple of 16.
    """
    multiple = 16 if dtype == jnp.int32 else 8
    if rows % 64 or columns % multiple or not 0 < columns <= 256:
        raise ValueError(
            f"rows must be a multiple of 64, and columns of {multiple} up to 256;"
            f" got {rows} and {columns}"
        )
    return as_accumulator(registers.zeros((rows, columns), _ACC_LAYOUT, dtype))


def as_accumulator(tile: jax.Array) -> jax.Array:
    """A tile in `MATRIX_LAYOUT`, for `gemm` to add to."""
    return _pin(plgpu.layout_cast(tile, _ACC_LAYOUT))


def gemm(acc: jax.Array | None, a: Matrix, b: Matrix) -> jax.Array:
    """Starts `acc + a @ b`, and returns when the `gemm` before this one has read its operands.

    The result goes only to another `gemm` or to `gemm_result`. An `acc` of None is float32 zeros.
    16-bit operands may be transposed at will. Float32, which is multiplied as TF32, and 8-bit types
    need `a` as it lies and `b` transposed.
    """
    keep, shape = acc is not None, (a.shape[0], b.shape[1])
    acc = registers.zeros(shape, _ACC_LAYOUT) if acc is None else acc
    _check_product(acc, a, b)
    if interpreting():
        left, right = (matrix._interpreted().astype(acc.dtype) for matrix in (a, b))
        plgpu.commit_smem()  # wgmma's reads are ordered with TMA's writes, and these must be too
        return acc + jnp.dot(left, right, precision="highest")

    multiply = functools.partial(wgmma.multiply, (a._operand(1), b._operand(0)), a.shape[1], keep)
    return inline(multiply, (acc, _ACC_LAYOUT), a._region(), b._region(), result=_type(acc))


def gemm_result(acc: jax.Array) -> jax.Array:
    """Waits for every `gemm`, and gives the sums as an ordinary tile in `MATRIX_LAYOUT`.

    Indexing slices it for free, at multiples of 64 rows and 8 columns.
    """
    plgpu.wgmma_wait(0)
    return finished(acc)


def finished(acc: jax.Array) -> jax.Array:
    """Like `gemm_result`, with no wait: for sums whose last `gemm` another has followed."""
    return plgpu.layout_cast(_pin(acc), MATRIX_LAYOUT)


def _check_product(acc: jax.Array, a: Matrix, b: Matrix) -> None:
    if (a.shape[0], b.shape[1]) != acc.shape or a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot add a {a.shape} @ b {b.shape} to acc {acc.shape}")
    if not (a.slot.box.swizzle and b.slot.box.swizzle):
        raise ValueError("a and b must come from a Window with a swizzle")
    dtype, other = a.slot.box.dtype, b.slot.box.dtype
    integers = {dtype.name, other.name} <= {"int8", "uint8"}
    if not (integers or (dtype == other and dtype.name in wgmma.PTX_TYPES)):
        raise TypeError(f"a and b need one dtype of {[*wgmma.PTX_TYPES]}; got {dtype} and {other}")
    if acc.dtype != (wanted := "int32" if integers else "float32"):
        raise TypeError(f"acc must be {wanted} for {dtype}; got {acc.dtype}")
    if dtype.itemsize != 2 and (a.transposed or not b.transposed):
        raise ValueError(f"in {dtype}, a must be as it lies and b transposed")
    if a.shape[1] * dtype.itemsize % wgmma.K_BYTES:
        raise ValueError(f"a's rows must be a multiple of {wgmma.K_BYTES} bytes; got {a.shape}")


def _pin(acc: jax.Array) -> jax.Array:
    """Keeps the compiler from moving a use of these registers to where wgmma may still own them."""
    if interpreting():
        return acc
    return inline(mgpu.optimization_barrier, (acc, _ACC_LAYOUT), result=_type(acc))


def _type(acc: jax.Array) -> Any:
    return plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, _ACC_LAYOUT)
