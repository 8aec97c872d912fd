"""The implicit GEMM's weight gradient on Hopper: `dy.T @ x` for each tap, summed over pixels.

One box of `x`, with a halo, serves several taps: each consumer takes its own row of them, and the
taps of a row, or else of a column, lie side by side in one instruction. Split-K spreads the pixels
over the GPU. Every split writes float32 partials, which are added afterwards in a fixed order.

wgmma sums only 16-bit operands across rows, so a transform stage splits float32 into bfloat16
parts. Three products of those keep more bits than TF32, and six all of float32's.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, divide, unravel
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Tile
from pallas_conv._src.blocks.sm90 import roles
from pallas_conv._src.blocks.sm90.accumulators import bfloat16_parts
from pallas_conv._src.blocks.sm90.gemm import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.sm90.input import Input
from pallas_conv._src.blocks.sm90.joins import window_on
from pallas_conv._src.blocks.sm90.output import Output
from pallas_conv._src.blocks.sm90.pipeline import cooperative_pipeline
from pallas_conv._src.blocks.sm90.ring import Ring, TransformRing
from pallas_conv._src.blocks.sm90.window import Window
from pallas_conv._src.kernels import prologues
from pallas_conv._src.kernels.implicit_gemm import wgrad_cost
from pallas_conv._src.kernels.implicit_gemm import wgrad_tiles as tiles
from pallas_conv._src.kernels.implicit_gemm.geometry import SMEM_ORDER
from pallas_conv._src.kernels.implicit_gemm.wgrad_tiles import Allocation, Config
from pallas_conv._src.kernels.kernel import DW, Inputs, Kernel, Outputs
from pallas_conv._src.kernels.rewrites import fold
from pallas_conv._src.kernels.rewrites.adjoint import (
    without_lhs_dilation,
)
from pallas_conv._src.kernels.rewrites.alignment import note_alignment
from pallas_conv._src.kernels.rewrites.groups import by_group, merge_groups
from pallas_conv._src.kernels.rewrites.rewrite import Rewrite
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.spec.problem import Problem, span
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


class WorkTile(NamedTuple):
    """Which part of the pixels it sums over, and which tile of the weights it gives."""

    split: Index
    tap_plane: Index
    tap_row: Index
    tap_column: Index
    channel: Index
    group: Index
    feature: Index


def run(
    spec: Spec, config: Config, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    problem, parts, helpers = spec.problem, tiles.parts(spec.problem), tiles.helpers(spec)
    steps = cdiv(math.prod(config.steps(problem)), config.split_k)

    sources = _inputs(spec, config, allocation, steps, inputs)
    first_of_dy = parts if allocation.transformed else len(sources[0].windows)

    # Offsets within a box of `x`, in pixels.
    _, rows, columns = problem.axes
    box_row = config.images * (config.columns + span(config.tap_columns, columns.dilation) - 1)
    next_tap_row, next_tap_column = rows.dilation * box_row, columns.dilation * config.images
    if config.rows == 1:
        pitch = SWIZZLE_ROWS
    elif config.tap_rows * config.stacked_rows > 1:  # the box holds every row
        pitch = box_row * rows.stride
    else:
        pitch = box_row

    def operands(stage: list[Tile], consumer: Index) -> tuple[list[Matrix], list[Matrix]]:
        """A consumer's `features × pixels` of `dy`, and `pixels × (taps × channels)` of `x`."""
        feature_block, tap_row = divide(consumer, config.tap_rows)
        first_pixel = tap_row * config.stacked_rows * next_tap_row
        xs = [Matrix.of(x).rows(first_pixel, config.tile_k, pitch) for x in stage[:parts]]
        xs = [x.repeated(config.tap_columns, next_tap_column) for x in xs]
        first_feature = feature_block * config.features
        dys = stage[first_of_dy : first_of_dy + parts]
        return (
            [Matrix.of(dy).columns(first_feature, config.features).T for dy in dys],
            [x.repeated(config.stacked_rows, next_tap_row) for x in xs],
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
                piece = acc[:, i * width : (i + 1) * width], lambda tile: Matrix.of(tile).T
                output.store(subtile, consumer, [piece], MATRIX_LAYOUT, feature_axis=0)

        accumulator_type = tiles.accumulator_type(problem)
        cooperative_pipeline(
            ring,
            [*x.windows, *dy.windows],
            grid=(config.split_k, *config.tiles(problem)),
            steps=steps,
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
    shape = (config.split_k, *problem.w_shape[:-1], problem.groups, problem.group_features)
    output = Output(
        jax.ShapeDtypeStruct(
            shape, problem.out_dtype if config.split_k == 1 else problem.acc_dtype
        ),
        pl.BlockSpec(config.subtile_block, lambda *subtile: subtile),
        spec.epilogue,
        inputs.operands,
        consumers=config.consumers,
        swizzled=True,
    )
    request = Launch((*sources, output, ring), allocation.ctas, allocation.warpgroups)
    [partials] = output.take(launch_with(body, request, KERNEL.name, interpret))
    return Outputs(partials.sum(0).astype(problem.out_dtype).reshape(problem.w_shape))


def _transform(
    x: Input, dy: Input, index: Sequence[Index], loaded: list[Tile], stage: list[Tile]
) -> None:
    """Runs the prologues. Float32 is also split into bfloat16 parts, in a ring of their own."""
    count, first_of_dy = len(stage) // 2, len(x.windows)
    for each, own, parts in (
        (x, loaded[:first_of_dy], stage[:count]),
        (dy, loaded[first_of_dy:], stage[count:]),
    ):
        if own[0].dtype == np.float32:
            each.transform(index, own, parts, lambda value, _: bfloat16_parts(value, count))
        elif each.program.steps:
            each.transform(index, own, own[:1])


def _inputs(
    spec: Spec, config: Config, allocation: Allocation, steps: int, inputs: Inputs
) -> list[Input]:
    """`x` and `dy`. Their index is a work tile's, and then the step."""
    problem = spec.problem
    images, *blocks = config.steps(problem)
    x_box, dy_box = allocation.x, allocation.dy

    def locate(index: Sequence[Index]) -> tuple[WorkTile, tuple[Index, ...]]:
        *tile, step = index
        work = WorkTile(*tile)
        # The last split may run on past the last image, where there are only zeros.
        return work, unravel(work.split * steps + step, (images + steps, *blocks))

    def x_index(*index: Index) -> tuple[Index, ...]:
        work, (image, *pixel_blocks) = locate(index)
        tap_blocks = work.tap_plane, work.tap_row, work.tap_column
        sizes = 1, config.rows, config.columns
        axes = zip(problem.axes, pixel_blocks, sizes, tap_blocks, config.taps, strict=True)
        starts = (
            pixel_block * size * axis.stride + tap_block * taps * axis.dilation
            for axis, pixel_block, size, tap_block, taps in axes
        )
        return (image, *starts, work.group, work.channel)

    def dy_index(*index: Index) -> tuple[Index, ...]:
        work, pixel_blocks = locate(index)
        return (*pixel_blocks, work.group, work.feature)

    extents = zip(x_box.block[1:4], problem.axes, strict=True)
    padded = (pl.Element(size, (axis.low, 0)) for size, axis in extents)
    _, rows, columns = problem.axes
    row_step = rows.stride if config.tap_rows * config.stacked_rows == 1 else 1
    x_spec = pl.BlockSpec((config.images, *padded, None, config.channels), x_index)

    def x_window(x: Source) -> Window:
        step = (1, 1, row_step, columns.stride, 1, 1)
        return fold.pixel_window(
            problem, x, x_spec, step=step, order=SMEM_ORDER, swizzle=x_box.swizzle
        )

    def dy_window(dy: Source) -> Window:
        dy_spec = pl.BlockSpec(dy_box.block, dy_index)
        grouped = by_group(dy, problem.groups)
        return window_on(grouped, dy_spec, order=SMEM_ORDER, swizzle=dy_box.swizzle)

    runs_on = config.split_k * steps > math.prod(config.steps(problem))
    windows = x_window, dy_window
    return prologues.wgrad_inputs(spec, windows, inputs, config.dy_block, runs_on)


def why_not(spec: Spec) -> str | None:
    if (dtype := spec.problem.dtype).itemsize == 1:
        return f"tensor cores cannot sum {dtype} across rows, as a weight gradient needs"
    return None


def rewrite_problem(problem: Problem) -> Rewrite:
    rewritten = without_lhs_dilation(problem).then(merge_groups).then(fold.fold_thin_input)
    return rewritten.then(note_alignment, rewritten.problem.groups)


KERNEL: Kernel[Config, Allocation] = Kernel(
    name="implicit_gemm.wgrad.sm90",
    revision=1,
    summary="it runs on tensor cores",
    passes=DW,
    signal_axis=2,  # so that a signal's taps go side by side
    config_type=Config,
    why_not=why_not,
    rewrite=lambda spec: rewrite_problem(spec.problem),
    candidates=tiles.candidates,
    allocate=tiles.allocate,
    min_cycles=wgrad_cost.min_cycles,
    cycles=wgrad_cost.cycles,
    run=run,
    fuses_input_work=lambda spec: prologues.are_fusable(spec, spec.problem.groups),
)
