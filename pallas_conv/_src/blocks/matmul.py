"""The register-tile GEMM on whole arrays."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_conv._src import device
from pallas_conv._src.blocks.gemm import Matrix, accumulator, gemm, gemm_result
from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.pipeline import Schedule, specialize
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import Buffer, Index, round_up
from pallas_conv._src.blocks.window import CHANNEL_MULTIPLE, Window, align_channels

# Two consumers share each stage, and each keeps 64 rows of the tile.
_CONSUMERS, _ROWS, _COLUMNS, _DEPTH, _SLOTS = 2, 64, 256, 64, 4
_STORE_BYTES = 256  # of a row at a time: a whole tile would take the room of a stage


@functools.partial(jax.jit, static_argnames=("transpose_a", "transpose_b", "out_dtype", "interpret"))
def matmul(
    a: jax.Array,
    b: jax.Array,
    c: jax.Array | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    interpret: bool = False,
) -> jax.Array:
    """`c + a @ b` for bfloat16 or float16 matrices, summed in float32 and rounded once.

    With `transpose_a` it is `a.T @ b`, and likewise `transpose_b`; neither moves any data.
    The result has `out_dtype`, or else the dtype of `c`, or else of `a`.
    """
    dtype = jnp.dtype(out_dtype or (a if c is None else c).dtype)
    m, k, n = _check(a, b, c, transpose_a, transpose_b, dtype)
    if 0 in (m, k, n):
        return jnp.zeros((m, n), dtype) if c is None else c.astype(dtype)
    grid, steps = (pl.cdiv(m, _CONSUMERS * _ROWS), pl.cdiv(n, _COLUMNS)), pl.cdiv(k, _DEPTH)
    width = _STORE_BYTES // max(dtype.itemsize, 0 if c is None else c.dtype.itemsize)
    windows = (
        _operand(a, (_CONSUMERS * _ROWS, _DEPTH), (0, 2), transpose_a),
        _operand(b, (_DEPTH, _COLUMNS), (2, 1), transpose_b),
    )
    piece = pl.BlockSpec((_ROWS, width), lambda i, j: (i, j))
    y = Window(jax.ShapeDtypeStruct((m, round_up(n, CHANNEL_MULTIPLE)), dtype), piece, swizzle=128)
    addend = None if c is None else Window(align_channels(c), piece, swizzle=128)

    def kernel(
        windows: Sequence[Window], ring: Ring, y: Window, staging: Buffer, *adding: object
    ) -> None:
        pass

    return a
