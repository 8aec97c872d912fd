"""Winograd's weight transform: a small kernel of its own."""

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import winograd
from pallas_conv._src.blocks.matrix import MATRIX_LAYOUT
from pallas_conv._src.blocks.sm90.accumulators import tf32_parts
from pallas_conv._src.blocks.sm90.tilewise import SIDE, map_tiles
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.spec.dtypes import traits


def transform_weights(
    w: jax.Array, *, transpose: bool, reverse: bool, sms: int, interpret: bool
) -> jax.Array:
    """From (before, 3, after, row, group, column) to the same with the four products for the taps.

    `transpose` swaps rows and columns, and `reverse` the order of the three taps. The last axis of
    the result is aligned for TMA.
    """
    before, _, after, rows, groups, columns = w.shape
    order = slice(None, None, -1 if transpose else 1)
    grid = (before, after, pl.cdiv(rows, SIDE), groups, pl.cdiv(columns, SIDE))
    block, padded = (None, None, None, SIDE, None, SIDE), align_channels(w)

    def tap_window(tap: int) -> Window:
        spec = pl.BlockSpec(block, lambda first, *rest: (first, tap, *rest))
        return Window(TMA, padded, spec, swizzle=128)

    def transform(taps: list[jax.Array]) -> list[jax.Array]:
        tiles = winograd.winograd_weight_tiles(taps)
        if not traits(w.dtype).is_tf32:
            return tiles
        return [tf32_parts(tile, 1, MATRIX_LAYOUT)[0] for tile in tiles]

    return map_tiles(
        transform,
        [tap_window(tap) for tap in range(3)][:: -1 if reverse else 1],
        jax.ShapeDtypeStruct((before, 4, after, *w.shape[3:][order]), w.dtype),
        pl.BlockSpec(block, lambda product, i, j, *rest: (i, product, j, *rest[order])),
        grid=grid,
        transpose=transpose,
        sms=sms,
        name="winograd_weights",
        interpret=interpret,
    )
