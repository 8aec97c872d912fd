"""Elementwise work from matrices to matrices, as between a copy and a `gemm`."""

from collections.abc import Callable, Sequence

import jax

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index, repeat
from pallas_conv._src.blocks.registers import spread_layout
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS
from pallas_conv._src.blocks.sm90.gemm import Matrix

_CHUNK = 2048  # elements: enough loads in flight, in the few registers of a transform stage


def convert(
    op: Callable[..., Sequence[jax.Array]], sources: Sequence[Matrix], targets: Sequence[Matrix]
) -> None:
    """`targets = op(layout, *sources)`, for matrices of one shape."""
    rows, columns = targets[0].shape
    layout = spread_layout((SWIZZLE_ROWS, targets[0].slot.box.part_width))
    height = min(4, _CHUNK // (SWIZZLE_ROWS * columns)) * SWIZZLE_ROWS

    def chunk(first: Index, count: int) -> None:
        values = op(layout, *(m.rows(first, count).read(layout) for m in sources))
        for target, value in zip(targets, values, strict=True):
            target.rows(first, count).write(value, layout)

    whole = 0 if interpreting() else rows // height  # there each access costs milliseconds
    if whole:
        repeat(whole, lambda i: chunk(i * height, height))
    if rest := rows - whole * height:
        chunk(rows - rest, rest)
