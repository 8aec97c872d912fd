"""Treats many flat arrays as one run of chunks, which go between global memory and registers."""

import itertools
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
from jaxlib.mlir.dialects import arith, llvm

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.jax_compat.private import gpu_lowering, state
from pallas_conv._src.util.integers import cdiv

SIZE = 4096
VECTOR = 4  # neighbours in one thread. Each array's size is a multiple of this
LAYOUT = plgpu.Layout.WG_STRIDED((SIZE,), vec_size=VECTOR)
_SCALAR = plgpu.Layout.WG_SPLAT(())


def first_chunks(sizes: Sequence[int]) -> list[int]:
    """Returns the number of each array's first chunk, and then the number of chunks."""
    return list(itertools.accumulate((cdiv(size, SIZE) for size in sizes), initial=0))


def load(refs: Sequence[Any], chunk: Index) -> jax.Array:
    """Loads a chunk from refs of one dtype. Past the end of its array, a chunk holds anything."""
    if interpreting():
        values = jnp.zeros(SIZE, refs[0].dtype)
        for ref, is_here, part in _parts(refs, chunk):

            def read(_: jax.Array) -> jax.Array:
                return jnp.pad(ref[part], (0, SIZE - part.size))

            values = lax.cond(is_here, read, lambda same: same, values)
        return values

    return _load_p.bind(*refs, jnp.int32(chunk))


# `inline_mgpu` counts as a write, which an input does not allow.
_load_p = Primitive("load_chunk")


@_load_p.def_effectful_abstract_eval
def _load_type(*avals: Any) -> tuple[Any, set[Any]]:
    reads = {state.ReadEffect(i) for i in range(len(avals) - 1)}
    return jax.core.ShapedArray((SIZE,), avals[0].dtype), reads


@gpu_lowering.register_lowering_rule(_load_p, plgpu.LoweringSemantics.Lane)
def _lower_load(ctx: Any, *operands: Any) -> Any:
    *refs, chunk = operands
    vector = ir.VectorType.get((VECTOR,), refs[0].type.element_type)
    registers = np.array([llvm.load(vector, each) for each in _pointers(refs, chunk)], object)
    return mgpu.FragmentedArray(_registers=registers, _layout=LAYOUT.to_mgpu(), _is_signed=None)


def store(refs: Sequence[Any], chunk: Index, values: jax.Array) -> None:
    """Stores a chunk. It must be an elementwise function of one loaded from arrays as large."""
    if interpreting():
        for ref, is_here, part in _parts(refs, chunk):

            @pl.when(is_here)
            def _() -> None:
                ref[part] = values[: part.size]

        return

    @plgpu.inline_mgpu(arg_types=(_SCALAR, [plgpu.RefType()] * len(refs), LAYOUT))
    def call(_: Any, chunk: Any, refs: Sequence[Any], values: Any) -> None:
        for pointer, vector in zip(_pointers(refs, chunk), values.registers.flat, strict=True):
            llvm.store(vector, pointer)

    call(jnp.int32(chunk), list(refs), plgpu.layout_cast(values, LAYOUT))


def _pointers(refs: Sequence[Any], chunk: Any) -> Iterator[Any]:
    """Points to each of this thread's vectors. Those past the end repeat the last, unmasked."""

    def constant(value: int) -> Any:
        return mgpu.c(value, ir.IntegerType.get_signless(32))

    sizes, chunk = [ref.type.shape[0] for ref in refs], chunk.registers.item()
    base, first, size = mgpu.utils.memref_ptr(refs[0]), constant(0), constant(sizes[0])
    for ref, its_first, its_size in zip(refs[1:], first_chunks(sizes)[1:], sizes[1:], strict=False):
        is_reached = arith.cmpi(arith.CmpIPredicate.uge, chunk, constant(its_first))
        base = llvm.select(is_reached, mgpu.utils.memref_ptr(ref), base)
        first = arith.select(is_reached, constant(its_first), first)
        size = arith.select(is_reached, constant(its_size), size)

    thread = arith.remui(mgpu.utils.thread_idx(), constant(THREADS))
    start = arith.muli(arith.subi(chunk, first), constant(SIZE))
    start = arith.addi(start, arith.muli(thread, constant(VECTOR)))
    last = arith.subi(size, constant(VECTOR))
    for offset in range(0, SIZE, THREADS * VECTOR):
        element = arith.minui(arith.addi(start, constant(offset)), last)
        yield mgpu.utils.getelementptr(base, [element], refs[0].type.element_type)


def _parts(refs: Sequence[Any], chunk: Index) -> Iterator[tuple[Any, Any, Any]]:
    """Yields each ref's whole chunks and its short one, and whether `chunk` is among them."""
    for ref, first in zip(refs, first_chunks([ref.size for ref in refs]), strict=False):
        (whole, rest), number = divmod(ref.size, SIZE), chunk - first
        if whole:
            yield ref, (number >= 0) & (number < whole), pl.ds(number * SIZE, SIZE)
        if rest:
            yield ref, number == whole, pl.ds(whole * SIZE, rest)
