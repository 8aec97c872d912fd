"""Moves chunks between registers and global memory, in an array that is chosen at run time."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.registers import THREADS, WARP
from pallas_conv._src.jax_compat.private import gpu_lowering, state

SIZE = 4096
VECTOR = 4  # neighbours in one thread, which must be neighbours in memory, and aligned
LAYOUT = plgpu.Layout.WG_STRIDED((SIZE,), vec_size=VECTOR)
SCRATCH = plgpu.SMEM((THREADS * VECTOR,), jnp.float32)  # for `column_sums`
_SCALAR = plgpu.Layout.WG_SPLAT(())


def positions() -> jax.Array:
    """Returns each element's position in a chunk."""
    return plgpu.broadcasted_iota(jnp.int32, (SIZE,), 0, layout=LAYOUT)


def columns(width: int) -> jax.Array:
    """Returns each element's column, in a chunk whose width is a power of two."""
    found = positions() & (width - 1)
    if interpreting() or width > THREADS * VECTOR:
        return found
    result = plgpu.ShapeDtypeStruct((SIZE,), np.dtype(np.int32), LAYOUT)

    # LLVM misses that all registers are equal, and would repeat the work on each column's values.
    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=result)
    def shared(_: Any, found: Any) -> Any:
        return _chunk_of([found.registers.flat[0]] * found.registers.size, is_signed=True)

    return shared(found)


def filled(scalar: jax.Array) -> jax.Array:
    return plgpu.layout_cast(jnp.full((SIZE,), scalar), LAYOUT)


def load(refs: Sequence[Any], which: jax.Array, offsets: jax.Array) -> jax.Array:
    """Returns `refs[which][offsets]`, for flat refs of one dtype."""
    if interpreting():

        def read(ref: Any) -> jax.Array:
            return ref[...].at[offsets].get(mode="fill")

        return lax.switch(which, [functools.partial(read, ref) for ref in refs])

    return _load_p.bind(*refs, which, offsets)


# `inline_mgpu` counts as a write, which an input does not allow.
_load_p = Primitive("load_chunk")


@_load_p.def_effectful_abstract_eval
def _load_type(*avals: Any) -> tuple[Any, set[Any]]:
    reads = {state.ReadEffect(i) for i in range(len(avals) - 2)}
    return jax.core.ShapedArray((SIZE,), avals[0].dtype), reads


@gpu_lowering.register_lowering_rule(_load_p, plgpu.LoweringSemantics.Lane)
def _lower_load(ctx: Any, *operands: Any) -> Any:
    *refs, which, offsets = operands
    register = ir.VectorType.get((VECTOR,), refs[0].type.element_type)
    loaded = [llvm.load(register, each) for each in _pointers(refs, which, offsets)]
    return _chunk_of(loaded)


def store(refs: Sequence[Any], which: jax.Array, offsets: jax.Array, values: jax.Array) -> None:
    """Sets `refs[which][offsets]`. An offset may occur several times, with the same value."""
    if interpreting():
        for number, ref in enumerate(refs):

            @pl.when(which == number)
            def _() -> None:
                ref[...] = ref[...].at[offsets].set(values)

        return

    @plgpu.inline_mgpu(arg_types=([plgpu.RefType()] * len(refs), _SCALAR, LAYOUT, LAYOUT))
    def call(_: Any, refs: Sequence[Any], which: Any, offsets: Any, values: Any) -> None:
        pointers = _pointers(refs, which, offsets)
        for pointer, register in zip(pointers, values.registers.flat, strict=True):
            llvm.store(register, pointer)

    call(list(refs), which, offsets, plgpu.layout_cast(values, LAYOUT))


def column_sums(values: jax.Array, width: int, scratch: Any) -> jax.Array:
    """Gives each element the sum of its column, in a float32 chunk of up to 128 columns."""
    if interpreting():
        return jnp.tile(values.reshape(-1, width).sum(0), SIZE // width)

    result = plgpu.ShapeDtypeStruct((SIZE,), np.dtype(np.float32), LAYOUT)

    @plgpu.inline_mgpu(arg_types=(LAYOUT, plgpu.RefType()), return_type=result)
    def call(_: Any, values: Any, scratch: Any) -> Any:
        total = functools.reduce(arith.addf, values.registers.flat)  # a thread keeps to its columns
        distance = width // VECTOR
        while distance < WARP:
            total = arith.addf(total, mgpu.utils.shfl_bfly(total, distance))
            distance *= 2

        def slot(thread: Any) -> Any:
            offset = arith.muli(thread, _int32(VECTOR))
            return mgpu.utils.getelementptr(
                mgpu.utils.memref_ptr(scratch), [offset], ir.F32Type.get()
            )

        thread = arith.remui(mgpu.utils.thread_idx(), _int32(THREADS))
        lane = arith.remui(thread, _int32(WARP))
        llvm.store(total, slot(thread))
        mgpu.utils.warpgroup_barrier()
        of_warps = [
            llvm.load(total.type, slot(arith.addi(lane, _int32(first))))
            for first in range(0, THREADS, WARP)
        ]
        mgpu.utils.warpgroup_barrier()  # before the next sum overwrites them
        return _chunk_of([functools.reduce(arith.addf, of_warps)] * values.registers.size)

    return call(values, scratch)


def _pointers(refs: Sequence[Any], which: Any, offsets: Any) -> Iterator[Any]:
    """Points to each of this thread's vectors."""
    base = mgpu.utils.memref_ptr(refs[0])
    for number, ref in enumerate(refs[1:], 1):
        is_chosen = arith.cmpi(arith.CmpIPredicate.eq, which.registers.item(), _int32(number))
        base = llvm.select(is_chosen, mgpu.utils.memref_ptr(ref), base)
    for register in offsets.registers.flat:
        first = vector.extract(register, [], [0])
        yield mgpu.utils.getelementptr(base, [first], refs[0].type.element_type)


def _chunk_of(registers: Sequence[Any], is_signed: bool | None = None) -> Any:
    held = np.array(registers, object)
    return mgpu.FragmentedArray(_registers=held, _layout=LAYOUT.to_mgpu(), _is_signed=is_signed)


def _int32(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))
