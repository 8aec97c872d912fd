"""Emits Hopper's matrix instruction, on operands at any strides in shared memory.

Mosaic's own takes one swizzle for both operands, and a K that is a multiple of it.
"""

import dataclasses

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from pallas_conv._src.jax_compat import private
from pallas_conv._src.spec.dtypes import INT32, traits

M = 64  # the rows of the left operand, in one instruction
MAX_N = 256
K_BYTES = 32
OTHER_REGISTERS = 28  # that are live at an instruction, beside its accumulator
SPARE_REGISTERS = 32  # beside all accumulators. With fewer, ptxas spills and serialises products


@dataclasses.dataclass(frozen=True)
class SmemOperand:
    """This says where a matrix lies: in runs of 8 rows, cut into parts one swizzle wide."""

    dtype: np.dtype
    swizzle: int
    run_bytes: int  # from one run to the next
    part_bytes: int
    k_major: bool  # whether the sum runs within a row, rather than across rows

    def descriptor(self, address: str, offset: int, register: str) -> str:
        """Writes PTX that describes the matrix `offset` bytes past an address, which counts 16s."""
        leading = 0 if self.k_major else self.part_bytes
        low = offset // 16 + (leading // 16 << 16)
        high = self.run_bytes // 16 + ({128: 1, 64: 2, 32: 3}[self.swizzle] << 30)
        return f"add.u32 low, {address}, {low}; mov.b64 {register}, {{low, {high}}};"

    def offset(self, outer: int, k: int) -> int:
        row, column = (outer, k) if self.k_major else (k, outer)
        part, within = divmod(column * self.dtype.itemsize, self.swizzle)
        return row // 8 * self.run_bytes + part * self.part_bytes + within


def multiply(
    operands: tuple[SmemOperand, SmemOperand],
    tile_k: int,
    keep: bool,
    acc: mgpu.FragmentedArray,
    *refs: ir.Value,
) -> mgpu.FragmentedArray:
    """Starts the product, plus `acc` if it is to `keep` that, and waits for the one before."""
    a, b = operands
    addresses = list(map(_address, refs))
    registers = acc.registers.copy()
    nvvm.wgmma_fence_aligned()
    for k in range(0, tile_k, K_BYTES // a.dtype.itemsize):
        for i, block in enumerate(registers):
            offsets = a.offset(i * M, k), b.offset(0, k)
            block.flat[:] = _instruction(operands, addresses, offsets, keep or k > 0, [*block.flat])
    nvvm.wgmma_commit_group_sync_aligned()
    nvvm.wgmma_wait_group_sync_aligned(1)
    return mgpu.FragmentedArray(_registers=registers, _layout=acc.layout, _is_signed=acc.is_signed)


def _address(ref: ir.Value) -> ir.Value:
    i32 = ir.IntegerType.get_signless(32)
    address = llvm.ptrtoint(i32, private.gpu_utils.memref_ptr(ref))
    return arith.shrui(arith.andi(address, mgpu.c(2**18 - 1, i32)), mgpu.c(4, i32))


def _instruction(
    operands: tuple[SmemOperand, SmemOperand],
    addresses: list[ir.Value],
    offsets: tuple[int, int],
    keep: bool,
    acc: list[ir.Value],
) -> list[ir.Value]:
    a, b = operands
    count, k, integer = len(acc), K_BYTES // a.dtype.itemsize, traits(a.dtype).accumulator == INT32
    flags = [int(keep)]
    if not integer:
        flags += [1, 1]  # neither operand is negated
    if traits(a.dtype).is_paired:
        flags += [int(not operand.k_major) for operand in operands]
    kinds = f"{'s32' if integer else 'f32'}.{traits(a.dtype).mma_type}.{traits(b.dtype).mma_type}"
    kept = acc if keep else []
    inputs = [*kept, *addresses]
    names = [f"${i}" for i in range(count + len(inputs))]
    # The descriptors are made here, where the compiler cannot hoist them all into registers.
    descriptors = map(SmemOperand.descriptor, operands, names[-2:], offsets, "ab")
    ptx = (
        f"{{ .reg .b32 low; .reg .b64 a, b; {' '.join(descriptors)} "
        f"wgmma.mma_async.sync.aligned.m{M}n{2 * count}k{k}.{kinds} "
        f"{{{', '.join(names[:count])}}}, a, b, {', '.join(map(str, flags))}; }}"
    )
    constraints = ["=r" if integer else "=f"] * count + [*map(str, range(len(kept))), "r", "r"]
    struct = llvm.StructType.get_literal([value.type for value in acc])
    result = llvm.inline_asm(struct, inputs, ptx, ",".join(constraints), has_side_effects=True)
    return [llvm.extractvalue(value.type, result, [i]) for i, value in enumerate(acc)]
