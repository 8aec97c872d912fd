"""Hopper's matrix instruction, on operands at any strides in shared memory.

Mosaic's own takes one swizzle for both operands, and a depth that is a multiple of it.
"""

import dataclasses

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import mma_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

ROWS = 64  # of the left operand, in one instruction
DEPTH_BYTES = 32
PTX_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "tf32",
    "float8_e4m3fn": "e4m3",
    "int8": "s8",
    "uint8": "u8",
}


@dataclasses.dataclass(frozen=True)
class Operand:
    """Where a matrix lies: in runs of 8 rows, cut into parts that are one swizzle wide."""

    dtype: np.dtype
    swizzle: int
    run_bytes: int  # from one run to the next
    part_bytes: int
    depth_along_rows: bool  # whether the sum runs within a row, rather than across rows

    def descriptor(self, ref: ir.Value) -> ir.Value:
        leading = 0 if self.depth_along_rows else self.part_bytes
        return mma_utils.encode_descriptor(ref, leading, self.run_bytes, self.swizzle)

    def offset(self, outer: int, depth: int) -> int:
        row, column = (outer, depth) if self.depth_along_rows else (depth, outer)
        part, within = divmod(column * self.dtype.itemsize, self.swizzle)
        return row // 8 * self.run_bytes + part * self.part_bytes + within


def multiply(
    operands: tuple[Operand, Operand],
    depth: int,
    keep: bool,
    sums: mgpu.FragmentedArray,
    *refs: ir.Value,
) -> mgpu.FragmentedArray:
    """Starts the product, plus `sums` if it is to `keep` them, and waits for the one before."""
    a, b = operands
    starts = [operand.descriptor(ref) for operand, ref in zip(operands, refs, strict=True)]
    registers = sums.registers.copy()
    nvvm.wgmma_fence_aligned()
    for k in range(0, depth, DEPTH_BYTES // a.dtype.itemsize):
        for i, block in enumerate(registers):
            descriptors = map(_advance, starts, (a.offset(i * ROWS, k), b.offset(0, k)))
            block.flat[:] = _instruction(a, b, keep or k > 0, list(block.flat), *descriptors)
    nvvm.wgmma_commit_group_sync_aligned()
    nvvm.wgmma_wait_group_sync_aligned(1)
    return mgpu.FragmentedArray(
        _registers=registers, _layout=sums.layout, _is_signed=sums.is_signed
    )


def _advance(descriptor: ir.Value, offset: int) -> ir.Value:
    step = mgpu.c(mma_utils.encode_addr(offset), descriptor.type)
    return llvm.add(descriptor, step, overflow_flags=llvm.IntegerOverflowFlags.none)


def _instruction(
    a: Operand, b: Operand, keep: bool, sums: list[ir.Value], *descriptors: ir.Value
) -> list[ir.Value]:
    count, depth, integer = len(sums), DEPTH_BYTES // a.dtype.itemsize, a.dtype.kind in "iu"
    flags = [int(keep)] + [1, 1] * (not integer)  # neither operand is negated
    if a.dtype.itemsize == 2:
        flags += [int(not operand.depth_along_rows) for operand in (a, b)]
    kinds = ("s32" if integer else "f32", PTX_TYPES[a.dtype.name], PTX_TYPES[b.dtype.name])
    inputs = [*sums * keep, *descriptors]
    names = [f"${i}" for i in range(count + len(inputs))]
    ptx = (
        f"wgmma.mma_async.sync.aligned.m{ROWS}n{2 * count}k{depth}.{'.'.join(kinds)} "
        f"{{{', '.join(names[:count])}}}, {', '.join([*names[-2:], *map(str, flags)])};"
    )
    constraints = ["=r" if integer else "=f"] * count + [*map(str, range(count * keep)), "l", "l"]
    struct = llvm.StructType.get_literal([value.type for value in sums])
    result = llvm.inline_asm(struct, inputs, ptx, ",".join(constraints), has_side_effects=True)
    return [llvm.extractvalue(value.type, result, [i]) for i, value in enumerate(sums)]
