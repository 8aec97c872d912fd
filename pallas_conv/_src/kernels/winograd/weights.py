"""The weight transform: a small kernel of its own."""

import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import winograd
from pallas_conv._src.blocks.gemm import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.pipeline import pipeline
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sums import tf32_parts
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.epilogue import Epilogue

_SIDE = 64
_CONSUMERS = 2


def transform_weights(
    w: jax.Array, *, transpose: bool, reverse: bool, cores: int, interpret: bool
) -> jax.Array:
    """From (before, 3, after, row, group, column) to the same with the four products for the taps.

    `transpose` swaps rows and columns, and `reverse` the order of the three taps. The last axis of
    the result is aligned for TMA.
    """
    before, _, after, rows, groups, columns = w.shape
    order = slice(None, None, -1 if transpose else 1)
    grid = (before, after, pl.cdiv(rows, _SIDE), groups, pl.cdiv(columns, _SIDE))
    block, padded = (None, None, None, _SIDE, None, _SIDE), align_channels(w)

    def tap_window(tap: int) -> Window:
        spec = pl.BlockSpec(block, lambda first, *rest: (first, tap, *rest))
        return Window(padded, spec, swizzle=128)

    windows = [tap_window(tap) for tap in range(3)][:: -1 if reverse else 1]
    output = Output(
        jax.ShapeDtypeStruct((before, 4, after, *w.shape[3:][order]), w.dtype),
        pl.BlockSpec(block, lambda product, i, j, *rest: (i, product, j, *rest[order])),
        Epilogue(),
        [],
        consumers=_CONSUMERS,
        swizzled=True,
    )

    def read(index: tuple[Index, ...], tiles: list[Tile], _: None) -> list[jax.Array]:
        return [(Matrix.of(tile).T if transpose else Matrix.of(tile)).read() for tile in tiles]

    def kernel(windows: list[Window], ring: Ring, output: Output) -> None:
        def finish(index: tuple[Index, ...], consumer: Index, taps: list[jax.Array]) -> None:
            for product, tile in enumerate(winograd.transform_weights(taps)):
                (tile,) = tf32_parts(tile, 1, MATRIX_LAYOUT) if w.dtype == jnp.float32 else [tile]
                output.store((product, *index), consumer, [(tile, Matrix.of)], MATRIX_LAYOUT, 1)

        pipeline(ring, windows, grid=grid, step=read, finish=finish)

    (transformed,) = launch(
        kernel,
        windows,
        Ring(*(window.box for window in windows), slots=3, readers=_CONSUMERS),
        output,
        blocks=min(cores, math.prod(grid)),
        warpgroups=_CONSUMERS + 1,
        name="winograd_weights",
        interpret=interpret,
    )
    return transformed
