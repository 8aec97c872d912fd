"""The kernel of the weight gradient on tensor cores."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.loops import Index, divide, unravel
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Tile, round_up
from pallas_conv._src.blocks.sm90.accumulators import bfloat16_parts
from pallas_conv._src.blocks.sm90.convert import convert
from pallas_conv._src.blocks.sm90.gemm import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.sm90.output import Output
from pallas_conv._src.blocks.sm90.pipeline import gemm_pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels import fold
from pallas_conv._src.kernels.implicit_gemm.tiles import ORDER
from pallas_conv._src.kernels.implicit_gemm_dw import tiles as sizes
from pallas_conv._src.kernels.implicit_gemm_dw.tiles import Config
from pallas_conv._src.kernels.rewrite import by_group
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem


def run(
    problem: Problem,
    epilogue: Epilogue,
    config: Config,
    x: jax.Array,
    dy: jax.Array,
    operands: Sequence[jax.Array],
    *,
    cores: int,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    steps = pl.cdiv(math.prod(config.steps(problem)), config.splits)
    grid = (config.splits, *config.tiles(problem))
    windows = _windows(problem, config, steps, x, dy)
    shape = (config.splits, *problem.w_shape[:-1], problem.groups, problem.group_features)
    output = Output(
        jax.ShapeDtypeStruct(shape, problem.out_dtype if config.splits == 1 else problem.acc_dtype),
        pl.BlockSpec(config.piece, lambda *piece: piece),
        epilogue,
        operands,
        consumers=config.consumers,
        swizzled=True,
    )
    _, rows, columns = problem.axes
    box_width = config.images * windows[0].box.block[3]
    pitch = box_width * (rows.stride if config.taps[1] > 1 else 1)
    pitch = pitch if config.rows > 1 else SWIZZLE_ROWS
    width, parts = config.piece[4], sizes.parts(problem)
    down, across = rows.dilation * box_width, columns.dilation * config.images  # to the next tap

    def multiplied(tiles: list[Tile], consumer: Index) -> tuple[list[Matrix], list[Matrix]]:
        block, tap_row = divide(consumer, config.tap_rows)
        matrices, first = list(map(Matrix.of, tiles)), tap_row * config.stacked * down
        xs = [x.rows(first, config.pixels, pitch) for x in matrices[:parts]]
        return (
            [dy.columns(block * config.features, config.features).T for dy in matrices[parts:]],
            [x.repeated(config.tap_columns, across).repeated(config.stacked, down) for x in xs],
        )

    def kernel(windows: Sequence[Window], fetched: Ring | None, output: Output, ring: Ring) -> None:
        def finish(tile: tuple[Index, ...], consumer: Index, sums: jax.Array) -> None:
            block, tap_row = divide(consumer, config.tap_rows)
            pieces, blocks = config.channels // width, config.feature_blocks
            counts = (1, *config.taps, pieces, 1, blocks)
            for i, (row, column, part) in enumerate(np.ndindex(config.stacked, *counts[3:5])):
                within = (0, 0, tap_row * config.stacked + row, column, part, 0, block)
                index = [a * n + b for a, n, b in zip(tile, counts, within, strict=True)]
                piece = sums[:, i * width : (i + 1) * width], lambda tile: Matrix.of(tile).T
                output.store(index, consumer, [piece], MATRIX_LAYOUT, feature_axis=0)

        sums = sizes.accumulator_type(problem)(config.features, config.width, problem.acc_dtype)
        gemm_pipeline(
            ring,
            windows,
            grid=grid,
            steps=steps,
            sums=sums,
            operands=multiplied,
            finish=finish,
            conversion=(fetched, _split) if fetched else None,
        )

    boxes, slots, fetched = sizes.operand_boxes(problem, config), config.slots, None
    if parts > 1:
        slots, fetched = sizes.SPLIT_SLOTS, Ring(*(w.box for w in windows), slots=config.slots)
    results = launch(
        kernel,
        windows,
        fetched,
        output,
        Ring(*boxes, slots=slots, readers=config.consumers, together=True),
        blocks=min(cores, math.prod(grid)),
        warpgroups=config.consumers + 1 + (parts > 1),
        name="implicit_gemm_dw",
        interpret=interpret,
    )
    (partials,) = output.trim(results)
    return (partials.sum(0).astype(problem.out_dtype).reshape(problem.w_shape),)


def _split(fetched: list[Tile], operands: list[Tile]) -> None:
    parts = len(operands) // len(fetched)
    for i, tile in enumerate(fetched):
        rows = round_up(tile.slot.box.rows, SWIZZLE_ROWS)
        source, *targets = (
            Matrix.of(t).rows(0, rows) for t in (tile, *operands[i * parts :][:parts])
        )
        convert(lambda _, x: bfloat16_parts(x, parts), [source], targets)


def _windows(
    problem: Problem, config: Config, steps: int, x: jax.Array, dy: jax.Array
) -> tuple[Window, Window]:
    """An index is (split, *taps, channel, group, feature, step)."""
    images, *blocks = config.steps(problem)
    x_box, dy_box = sizes.fetched_boxes(problem, config)

    def pixels(index: Sequence[Index]) -> tuple[Index, ...]:
        # The last split may run on past the last image, where there are only zeros.
        return unravel(index[0] * steps + index[-1], (images + steps, *blocks))

    def x_index(*index: Index) -> tuple[Index, ...]:
        image, *block = pixels(index)
        starts = (
            block[i] * config.dy_block[1 + i] * axis.stride
            + index[1 + i] * config.taps[i] * axis.dilation
            for i, axis in enumerate(problem.axes)
        )
        return (image, *starts, index[5], index[4])

    extents = zip(x_box.block[1:4], problem.axes, strict=True)
    spatial = (pl.Element(size, (axis.low, 0)) for size, axis in extents)
    _, rows, columns = problem.axes
    return (
        fold.pixel_window(
            problem,
            x,
            pl.BlockSpec((config.images, *spatial, None, config.channels), x_index),
            step=(1, 1, rows.stride if config.taps[1] == 1 else 1, columns.stride, 1, 1),
            order=ORDER,
            swizzle=x_box.swizzle,
        ),
        Window(
            align_channels(by_group(dy, problem.groups)),
            pl.BlockSpec(dy_box.block, lambda *index: (*pixels(index), *index[5:7])),
            order=ORDER,
            swizzle=dy_box.swizzle,
        ),
    )
