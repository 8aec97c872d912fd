"""Writes a float32 box with each run of 8 rows transposed, so that wgmma can sum across its rows.

    as loaded:  a0 b0 c0 ...   a1 b1 c1 ...   ...   a7 b7 c7 ...
    rewritten:  a0 a2 a4 a6 a1 a3 a5 a7   b0 b2 b4 b6 b1 b3 b5 b7   ...

The order of a sum is free, and this one spares the other operand's reads their bank conflicts.
A run keeps its place, so a box can be rewritten where it lies.
"""

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_conv._src.blocks.registers import THREADS, WARP, as_layout
from pallas_conv._src.blocks.shared import byte_address

COLUMN_BYTES = 32  # of a run, which is also the swizzle that the columns lie in
WIDTH = 64  # the columns that a warpgroup writes at a time

# Of each 8 × 64 block, a thread holds the even or the odd rows of one column.
LAYOUT = as_layout(
    mgpu.TiledLayout(
        plgpu.Tiling(((8, WIDTH), (2, WARP), (1, 1))),
        warp_dims=(-4, -5),
        lane_dims=(-3,),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
)


def store(ref: ir.Value, value: mgpu.FragmentedArray) -> None:
    """Writes whole runs from `LAYOUT`, once every thread has read what lay there."""
    runs, blocks = value.registers.shape[:2]
    thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False) % THREADS
    column, is_odd = thread % WIDTH, thread // WIDTH
    offset = column * COLUMN_BYTES + (is_odd ^ (column // 4 % 2)) * (COLUMN_BYTES // 2)
    base = byte_address(ref)
    address = arith.addi(base, offset.registers.item())

    mgpu.warpgroup_barrier()
    for i, block in enumerate(np.ndindex(runs, blocks)):
        rows = [
            llvm.extractelement(each, mgpu.c(0, base.type)) for each in value.registers[block].flat
        ]
        ptx = f"st.shared.v4.f32 [$0 + {i * WIDTH * COLUMN_BYTES}], {{$1, $2, $3, $4}};"
        llvm.inline_asm(None, [address, *rows], ptx, "r,f,f,f,f", has_side_effects=True)
