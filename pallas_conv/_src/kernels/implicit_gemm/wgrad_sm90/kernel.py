"""Runs the implicit GEMM's weight gradient on Hopper: `dy.T @ x` for each tap.

One box of `x`, with a halo, serves several taps: each consumer takes its own row of them, and the
taps of a row, or else of a column, lie side by side in one instruction. Split-K spreads the pixels
over the GPU. Every split writes float32 partials, which are added afterwards in a fixed order.

wgmma sums only 16-bit operands across rows, so a transform stage splits float32 into bfloat16
parts. Three products of those keep more bits than TF32, and six all of float32's.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from pallas_conv._src.blocks.input import Input
from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sinks import AS_TRANSPOSED
from pallas_conv._src.blocks.sm90 import roles
from pallas_conv._src.blocks.sm90.accumulators import bfloat16_parts
from pallas_conv._src.blocks.sm90.pipeline import cooperative_pipeline
from pallas_conv._src.blocks.sm90.ring import Ring, TransformRing
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.kernels import prologues
from pallas_conv._src.kernels.implicit_gemm import rewrites
from pallas_conv._src.kernels.implicit_gemm import wgrad_arrays as arrays
from pallas_conv._src.kernels.implicit_gemm.wgrad_arrays import WorkTile
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90 import cost, tiles
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90.tiles import Allocation, Config
from pallas_conv._src.kernels.kernel import DW, ConvKernel, Inputs, Outputs
from pallas_conv._src.spec.dtypes import traits
from pallas_conv._src.spec.spec import Spec


def run(
    spec: Spec, config: Config, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    problem, parts, helpers = spec.problem, tiles.parts(spec.problem), tiles.helpers(spec)
    offsets = arrays.Offsets.of(problem, config)
    sources = arrays.sources(TMA, spec, config, (allocation.x, allocation.dy), inputs)
    first_of_dy = parts if allocation.transformed else len(sources[0].windows)

    def operands(stage: list[Tile], consumer: Index) -> tuple[list[Matrix], list[Matrix]]:
        """Finds a consumer's `features × pixels` of `dy`, and its `pixels × tile_n` of `x`."""
        feature_block, tap_row = divide(consumer, config.tap_rows)
        first_pixel = tap_row * config.stacked_rows * offsets.tap_row
        xs = [Matrix.of(x).rows(first_pixel, config.tile_k, offsets.run) for x in stage[:parts]]
        xs = [x.repeated(config.tap_columns, offsets.tap_column) for x in xs]
        first_feature = feature_block * config.features
        dys = stage[first_of_dy : first_of_dy + parts]
        return (
            [Matrix.of(dy).columns(first_feature, config.features).T for dy in dys],
            [x.repeated(config.stacked_rows, offsets.tap_row) for x in xs],
        )

    def body(x: Input, dy: Input, output: Output, ring: Ring) -> None:
        def epilogue(index: Sequence[Index], consumer: Index, acc: jax.Array) -> None:
            work, (feature_block, tap_row) = WorkTile(*index), divide(consumer, config.tap_rows)
            first_row = (work.tap_row * config.tap_rows + tap_row) * config.stacked_rows
            width = min(config.channels, tiles.WIDE)
            channel_blocks = config.channels // width
            subtiles = np.ndindex(config.stacked_rows, config.tap_columns, channel_blocks)
            for i, (row, column, channel_block) in enumerate(subtiles):
                subtile = work._replace(
                    tap_row=first_row + row,
                    tap_column=work.tap_column * config.tap_columns + column,
                    channel=work.channel * channel_blocks + channel_block,
                    feature=work.feature * config.feature_blocks + feature_block,
                )
                output.store(subtile, consumer, acc[:, i * width : (i + 1) * width])

        accumulator_type = tiles.accumulator_type(problem)
        cooperative_pipeline(
            ring,
            [*x.windows, *dy.windows],
            grid=config.grid(problem),
            steps=config.split_steps(problem),
            accumulator=accumulator_type(config.features, config.tile_n, problem.acc_dtype),
            operands=operands,
            finish=epilogue,
            transform=functools.partial(_transform, x, dy) if helpers != roles.PRODUCER else None,
        )

    loaded, shared = allocation.loaded, {"readers": config.consumers, "together": True}
    ring = Ring.of(loaded, **shared)
    if allocation.transformed:
        ring = TransformRing.of(allocation.transformed, loaded=Ring.of(loaded), **shared)
    elif helpers != roles.PRODUCER:
        ring = TransformRing.of(loaded, loads=len(loaded.boxes), **shared)
    output = arrays.output(TMA, problem, config, AS_TRANSPOSED)
    resources = *sources, output, ring
    request = Launch(resources, allocation.ctas, allocation.warpgroups, TMA.capability)
    return arrays.outputs(problem, launch_with(body, request, KERNEL.name, interpret), output)


def _transform(
    x: Input, dy: Input, index: Sequence[Index], loaded: list[Tile], stage: list[Tile]
) -> None:
    """Runs the prologues. Float32 is also split into bfloat16 parts, in a ring of their own."""
    count, first_of_dy = len(stage) // 2, len(x.windows)
    for each, own, parts in (
        (x, loaded[:first_of_dy], stage[:count]),
        (dy, loaded[first_of_dy:], stage[count:]),
    ):
        if traits(own[0].dtype).parts > 1:
            each.transform(index, own, parts, lambda value, _: bfloat16_parts(value, count))
        elif each.program.steps:
            each.transform(index, own, own[:1])


def why_not(spec: Spec) -> str | None:
    if spec.problem.traits.is_quantised:
        return (
            f"tensor cores cannot sum {spec.problem.dtype} across rows, as a weight gradient needs"
        )
    return None


KERNEL: ConvKernel[Config, Allocation] = ConvKernel(
    name="implicit_gemm.wgrad.sm90",
    summary="it runs on tensor cores",
    passes=DW,
    why_not=why_not,
    rewrite=lambda spec: rewrites.for_wgrad(spec.problem),
    candidates=tiles.candidates,
    allocate=tiles.allocate,
    min_cycles=cost.min_cycles,
    cycles=cost.cycles,
    run=run,
    fuses_input_work=prologues.are_fusable,
)
