"""Runs the register-tile GEMM on whole arrays."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sm90.accumulators import Accumulator
from pallas_conv._src.blocks.sm90.pipeline import cooperative_pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.spec import device, elementwise
from pallas_conv._src.spec.dtypes import FLOAT32, FLOATS, traits

# Two consumers share each stage, and each keeps 64 rows of the tile.
_CONSUMERS, _ROWS, _COLUMNS, _DEPTH, _SLOTS = 2, 64, 256, 64, 4
WARPGROUPS = _CONSUMERS + 1
TILE = (_CONSUMERS * _ROWS, _COLUMNS)
_PIECE = 64  # columns stored at a time: a whole tile would take the room of a stage


@functools.partial(
    jax.jit, static_argnames=("transpose_a", "transpose_b", "out_dtype", "interpret")
)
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
    """Returns `c + a @ b` for bfloat16 or float16 matrices, summed in float32 and rounded once.

    With `transpose_a` it is `a.T @ b`, and likewise `transpose_b`; neither moves any data.
    A `b` with a leading axis is a stack of matrices, and so are `c`, the result and perhaps `a`.
    The result has `out_dtype`, or else the dtype of `c`, or else of `a`.
    """
    return multiply(a, b, c, (transpose_a, transpose_b), out_dtype, interpret=interpret)


def multiply(
    a: jax.Array,
    b: jax.Array,
    c: jax.Array | None,
    transposes: tuple[bool, bool],
    out_dtype: DTypeLike | None,
    *,
    interpret: bool,
    ctas: int | None = None,
) -> jax.Array:
    """Does `matmul` in the `ctas` of a plan, whose card need not be the attached one."""
    dtype = jnp.dtype(out_dtype or (a if c is None else c).dtype)
    (transpose_a, transpose_b), (m, k, n) = transposes, _sizes(a, b, c, transposes, dtype)
    shape = (*b.shape[:-2], m, n)
    if 0 in (*shape, k):
        return jnp.zeros(shape, dtype) if c is None else c.astype(dtype)
    stack = (None,) * (b.ndim - 2)

    def window(array: jax.Array, block: Sequence[int], axes: Sequence[int], flip: bool) -> Window:
        order = slice(None, None, -1 if flip else 1)
        lead = stack[: array.ndim - 2]
        spec = pl.BlockSpec(
            (*lead, *block[order]),
            lambda *index: (*index[: len(lead)], *(index[i] for i in axes[order])),
        )
        return Window(TMA, align_channels(array), spec, swizzle=128)

    windows = (
        window(a, (_CONSUMERS * _ROWS, _DEPTH), (-3, -1), transpose_a),
        window(b, (_DEPTH, _COLUMNS), (-1, -2), transpose_b),
    )
    output = Output(
        TMA,
        jax.ShapeDtypeStruct(shape, dtype),
        pl.BlockSpec((*stack, _ROWS, _PIECE), lambda *index: index),
        *elementwise.trace(lambda sums: sums if c is None else sums + c, shape),
        consumers=_CONSUMERS,
    )
    grid = (*shape[:-2], pl.cdiv(m, _CONSUMERS * _ROWS), pl.cdiv(n, _COLUMNS))

    def operands(tiles: list[Tile], consumer: Index) -> tuple[list[Matrix], list[Matrix]]:
        left, right = map(Matrix.of, tiles)
        share = consumer * _ROWS, _ROWS
        return (
            [left.columns(*share).T if transpose_a else left.rows(*share)],
            [right.T if transpose_b else right],
        )

    def kernel(windows: Sequence[Window], ring: Ring, output: Output) -> None:
        def finish(tile: tuple[Index, ...], consumer: Index, acc: jax.Array) -> None:
            *matrix, row, column = tile
            for i, first in enumerate(range(0, _COLUMNS, _PIECE)):
                index = (*matrix, row * _CONSUMERS + consumer, column * (_COLUMNS // _PIECE) + i)
                output.prefetch(index, consumer)
                output.store(index, consumer, acc[:, first : first + _PIECE])

        cooperative_pipeline(
            ring,
            windows,
            grid=grid,
            steps=pl.cdiv(k, _DEPTH),
            accumulator=Accumulator(_ROWS, _COLUMNS, FLOAT32),
            operands=operands,
            finish=finish,
        )

    slots = _SLOTS if c is None and dtype.itemsize == 2 else _SLOTS - 1  # more to stage
    ring = Ring(*(each.box for each in windows), slots=slots, readers=_CONSUMERS, together=True)
    ctas = min(ctas or device.kernel_sms(interpret), math.prod(grid))
    request = Launch((windows, ring, output), ctas, warpgroups=WARPGROUPS)
    return output.results(launch_with(kernel, request, "matmul", interpret))[0]


def _sizes(
    a: jax.Array, b: jax.Array, c: jax.Array | None, transposes: tuple[bool, bool], dtype: jnp.dtype
) -> tuple[int, int, int]:
    if a.ndim < 2 or b.ndim not in (2, 3) or a.shape[:-2] not in ((), b.shape[:-2]):
        raise ValueError(
            "a and b must be matrices, or b a stack of them, or both stacks of one length;"
            f" got shapes {a.shape} and {b.shape}"
        )
    if a.dtype != b.dtype or not traits(a.dtype).is_paired:
        raise TypeError(f"a and b must both be bfloat16 or float16; got {a.dtype} and {b.dtype}")
    m, k = a.shape[-2:][:: -1 if transposes[0] else 1]
    rows, n = b.shape[-2:][:: -1 if transposes[1] else 1]
    if k != rows:
        raise ValueError(f"b must have a row for each of a's {k} columns; got {rows}")
    if c is not None and c.shape != (shape := (*b.shape[:-2], m, n)):
        raise ValueError(f"c must have the product's shape, {shape}; got {c.shape}")
    for name, kind in (("c", dtype if c is None else c.dtype), ("out_dtype", dtype))[c is None :]:
        if kind not in FLOATS:
            raise TypeError(f"{name} must be bfloat16, float16 or float32; got {kind}")
    return m, k, n
