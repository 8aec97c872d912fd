"""Compares into masks of bits, so that one instruction serves two 16-bit elements.

Mosaic's own give a predicate for each element, and a thread has only seven registers for those.
"""

import operator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.shared import Layout, inline

# PTX compares no pairs of integers, but those below 0x7C00 are in order as float16 too.
_PTX_TYPES = {
    "bfloat16": "bf16x2",
    "float16": "f16x2",
    "uint16": "f16x2",
    "float32": "f32",
    "uint32": "u32",
}


def mask_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def compare(relation: Literal["eq", "ge"], a: jax.Array, b: jax.Array, layout: Layout) -> jax.Array:
    """Returns all ones where the relation holds, and zero elsewhere."""
    dtype = mask_dtype(a.dtype)
    if interpreting():
        return jnp.where(getattr(operator, relation)(a, b), ~dtype.type(0), dtype.type(0))
    ptx = f"set.{relation}.u32.{_PTX_TYPES[a.dtype.name]} $0, $1, $2;"

    def on_vectors(*pair: ir.Value) -> ir.Value:
        [length] = ir.VectorType(pair[0].type).shape
        word, element = (ir.IntegerType.get_signless(n) for n in (32, 8 * dtype.itemsize))
        words = ir.VectorType.get([length * dtype.itemsize // 4], word)
        sides = [vector.bitcast(words, side) for side in pair]
        masks = [
            llvm.inline_asm(word, [vector.extract(side, [], [i]) for side in sides], ptx, "=r,r,r")
            for i in range(words.shape[0])
        ]
        whole = vector.from_elements(words, masks)
        return vector.bitcast(ir.VectorType.get([length], element), whole)

    def on_tiles(a: mgpu.FragmentedArray, b: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return a._pointwise(on_vectors, b, output_is_signed=False)

    result = plgpu.ShapeDtypeStruct(a.shape, dtype, layout)
    return inline(on_tiles, (a, layout), (b, layout), result=result)


def select(mask: jax.Array, a: jax.Array, b: jax.Array | None = None) -> jax.Array:
    """Returns `a` where the mask is set, and elsewhere `b`, or zero."""
    bits = lax.bitcast_convert_type(a, mask.dtype) & mask
    if b is not None:
        bits |= lax.bitcast_convert_type(b, mask.dtype) & ~mask
    return lax.bitcast_convert_type(bits, a.dtype)
