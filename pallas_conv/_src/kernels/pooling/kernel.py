"""The pooling kernel on Hopper: how its boxes come and go.

A CTA is one warpgroup with one work tile. Several share an SM, and hide each other's
loads. The GPU starts them in order, so they read neighbouring addresses.
"""

import operator
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, repeat
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import Buffer, Tile, read_only, reshaped
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.kernels.kernel import Allocation, Kernel
from pallas_conv._src.kernels.pooling import arithmetic, cost, geometry, tiles
from pallas_conv._src.kernels.pooling.geometry import Config, Tiling
from pallas_conv._src.spec.pooling import PoolSpec
from pallas_conv._src.util.integers import cdiv


def run(
    spec: PoolSpec,
    config: Config,
    allocation: Allocation,
    arrays: Sequence[jax.Array],
    *,
    interpret: bool,
) -> list[jax.Array]:
    """Computes `y` and any argmax from `x`, or `dx` from `dy` and any argmax."""
    pooling = spec.pooling
    loaded, stored = geometry.tilings(pooling, config)
    grid = geometry.grid(pooling, config)
    compute = arithmetic.backward if pooling.computes == "dx" else arithmetic.forward

    def kernel(
        inputs: Sequence[Window], ring: Ring, outputs: Sequence[Window], staging: Sequence[Buffer]
    ) -> None:
        schedule = Schedule(grid, consecutive=True)

        def work(number: Index) -> None:
            index, results = schedule[number], [buffer[0] for buffer in staging]
            ring.fill(number, inputs, index)
            sources = [read_only(tile) for tile in map(_pixels, loaded, ring.wait(number))]
            compute(pooling, config, index, sources, list(map(_pixels, stored, results)))
            for window, tile in zip(outputs, results, strict=True):
                window.store(index, tile)
            ring.release(number)
            plgpu.wait_smem_to_gmem(0)

        repeat(schedule.count, work)
        ring.drain(schedule.count)

    inputs = [
        _window(tiling, align_channels(array).reshape(_joined_shape(tiling)))
        for tiling, array in zip(loaded, arrays, strict=True)
    ]
    outputs = [_window(t, jax.ShapeDtypeStruct(_joined_shape(t), t.dtype)) for t in stored]
    ring = Ring(*(window.box for window in inputs), slots=1)
    staging = [Buffer(window.box) for window in outputs]
    request = Launch((inputs, ring, outputs, staging), allocation.ctas, allocation.warpgroups)
    name = f"pooling.{pooling.operation}.{pooling.computes}.sm90"
    results = launch_with(kernel, request, name, interpret)
    return [
        result.reshape(tiling.aligned_shape)[..., : pooling.channels]
        for tiling, result in zip(stored, results, strict=True)
    ]


def _joined_shape(tiling: Tiling) -> tuple[int, ...]:
    *outer, columns, channels = tiling.aligned_shape
    return (*outer, columns // tiling.joined, channels * tiling.joined)


def _window(tiling: Tiling, array: jax.Array | jax.ShapeDtypeStruct) -> Window:
    pitch, low = list(tiling.pitch), list(tiling.low)
    pitch[-2], low[-2] = pitch[-2] // tiling.joined, cdiv(low[-2], tiling.joined)
    block = [pl.Element(size, (n, 0)) for size, n in zip(tiling.box.block, low, strict=True)]
    return Window(
        TMA, array, pl.BlockSpec(block, lambda *index: tuple(map(operator.mul, index, pitch)))
    )


def _pixels(tiling: Tiling, box: Tile) -> Tile:
    """Returns the block that a work tile needs, with its pixels apart again."""
    *outer, columns, _ = box.shape
    whole = reshaped(box, (*outer, columns * tiling.joined, tiling.block[-1]))
    return whole.slice((0, 0, 0, tiling.skipped, 0), tiling.block)


KERNEL = Kernel[PoolSpec, Config, Allocation](
    name="direct.pool.sm90",
    summary="it runs on a sliding window in registers",
    spec_type=PoolSpec,
    why_not=tiles.why_not,
    candidates=tiles.candidates,
    allocate=tiles.allocate,
    cycles=cost.cycles,
    run=run,
)
