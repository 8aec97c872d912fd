"""Runs a whole kernel for elementwise work from several tiles to several tiles."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.shared import Stages, Tile
from pallas_conv._src.blocks.sm90.pipeline import pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window

SIDE = 64  # of a square tile
_CONSUMERS, _MAX_SLOTS, _RING_BYTES = 2, 3, 176 * 1024


def map_tiles(
    op: Callable[[list[jax.Array]], Sequence[jax.Array]],
    sources: Sequence[Window],
    result: jax.ShapeDtypeStruct,
    spec: pl.BlockSpec,
    *,
    grid: Sequence[int],
    transpose: bool = False,
    sms: int,
    name: str,
    interpret: bool,
    **placement: Any,
) -> jax.Array:
    """Stores tile `i` of `op(tiles)` to block `(i, *index)` of `spec`, at each index of `grid`.

    The last axis of what it returns is aligned for TMA.
    """
    output = Output(TMA, result, spec, consumers=_CONSUMERS, **placement)

    def read(index: tuple[Index, ...], tiles: list[Tile], _: None) -> list[jax.Array]:
        return [(Matrix.of(tile).T if transpose else Matrix.of(tile)).read() for tile in tiles]

    def kernel(sources: list[Window], ring: Ring, output: Output) -> None:
        def finish(index: tuple[Index, ...], consumer: Index, tiles: list[jax.Array]) -> None:
            for i, tile in enumerate(op(tiles)):
                output.store((i, *index), consumer, tile)

        pipeline(ring, sources, grid=grid, step=read, finish=finish)

    stages = Stages.filling(_RING_BYTES, [source.box for source in sources], _MAX_SLOTS)
    ring = Ring.of(stages, readers=_CONSUMERS)
    ctas = min(sms, math.prod(grid))
    request = Launch((sources, ring, output), ctas, warpgroups=_CONSUMERS + 1)
    return launch_with(kernel, request, name, interpret)[0]
