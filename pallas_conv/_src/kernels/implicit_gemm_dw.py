"""The weight gradient on tensor cores: `dy.T @ x` for each tap, summed over pixels.

One box of `x`, with a halo, serves several taps: each consumer takes its own row of them, and the
taps of a row lie side by side in one instruction. The pixels are split over the GPU. Every split
writes float32 partial sums, which are added afterwards in a fixed order.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import tma
from pallas_conv._src.blocks.gemm import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.launch import BUFFER_BYTES, launch
from pallas_conv._src.blocks.loops import Index, divide, unravel
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.pipeline import consumer_registers, gemm_pipeline, launch_registers
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Tile
from pallas_conv._src.blocks.sums import PromotedSum, Sum
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.kernels import rewrite, tiling
from pallas_conv._src.kernels.implicit_gemm.tiles import ORDER
from pallas_conv._src.kernels.rewrite import by_group
from pallas_conv._src.problem import Problem, span

LONE_AXIS = 2  # a signal's taps go side by side
_FLOAT32 = np.dtype(np.float32)
_WIDE = 64  # 16-bit channels in the widest swizzle


@dataclasses.dataclass(frozen=True)
class Config:
    features: int  # of one consumer: 64 or 128
    feature_blocks: int  # there are `feature_blocks × tap_rows` consumers
    tap_rows: int
    tap_columns: int  # more than one needs a stride of 1, and at most 64 channels
    channels: int
    images: int  # the pixels of one step: one row, or an even number with images × columns = 8
    rows: int
    columns: int
    slots: int = 2
    splits: int = 1

    @property
    def consumers(self) -> int:
        return self.feature_blocks * self.tap_rows

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.columns

    @property
    def dy_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, 1, self.feature_blocks * self.features)

    @property
    def piece(self) -> tuple[int, ...]:
        """What a consumer stores at a time, of (split, *taps, channel, group, feature)."""
        return (1, 1, 1, 1, min(self.channels, _WIDE), 1, self.features)

    def x_block(self, problem: Problem) -> tuple[int, ...]:
        _, rows, columns = problem.axes
        height = self.rows
        if self.tap_rows > 1:  # the box then holds every row, and a consumer skips some
            height = span(self.rows, rows.stride) + span(self.tap_rows, rows.dilation) - 1
        width = self.columns + span(self.tap_columns, columns.dilation) - 1
        return (self.images, 1, height, width, 1, self.channels)

    def tiles(self, problem: Problem) -> tuple[int, ...]:
        sizes = (*problem.w_shape[:-1], problem.groups, problem.group_features)
        block = (1, self.tap_rows, self.tap_columns, self.channels, 1, self.dy_block[-1])
        return tuple(map(pl.cdiv, sizes, block))

    def steps(self, problem: Problem) -> tuple[int, ...]:
        return tuple(map(pl.cdiv, problem.y_shape[:-1], self.dy_block))


def why_not(problem: Problem) -> str | None:
    if problem.dtype.itemsize == 1:
        return f"tensor cores cannot sum {problem.dtype} across rows, as a weight gradient needs"
    return None


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    plain = rewrite.without_lhs_dilation(problem).then(rewrite.merge_groups)
    # wgmma sums only 16-bit operands across rows.
    plain = plain.then(rewrite.fold_thin_input).then(rewrite.split_float32)
    return plain.then(rewrite.note_alignment, plain.problem.groups)


def _summation(problem: Problem) -> type[Sum]:
    return PromotedSum if problem.exact_float32 else Sum


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    for tile, shape in itertools.product(_tiles(problem), _shapes(problem)):
        config = Config(*tile, *shape)
        x, dy = _boxes(problem, config)
        staging = Box(config.piece, (), _FLOAT32, 128).buffer_bytes(config.consumers)
        slots = min(8, (BUFFER_BYTES - staging) // (x.buffer_bytes(1) + dy.buffer_bytes(1)))
        if slots < 2 or max(x.block[:-1]) > tma.MAX_EXTENT:
            continue
        work = math.prod(config.tiles(problem)), math.prod(config.steps(problem))
        for splits in tiling.split_counts(*work, cores, _partial_bytes(problem)):
            yield dataclasses.replace(config, slots=slots, splits=splits)


def _tiles(problem: Problem) -> Iterator[tuple[int, int, int, int, int]]:
    _, rows, columns = problem.axes
    narrow = tiling.row_bytes(problem.group_channels * 2) // 2
    widths = [(1, narrow)]
    if narrow == _WIDE:
        widths += [
            (1, n) for n in tiling.even_sizes(problem.group_channels, (128, 192, 256), _WIDE)
        ]
    if columns.stride == 1:
        widths += [(n, narrow) for n in tiling.even_sizes(columns.taps, [256 // narrow, 3])]
    for (tap_columns, channels), features, blocks, tap_rows in itertools.product(
        dict.fromkeys(widths), (64, 128), (1, 2, 3), range(1, min(rows.taps, 4) + 1)
    ):
        consumers, registers = blocks * tap_rows, tap_columns * channels // 2
        held = registers * features // 64 * _summation(problem).tiles
        fits = held + 24 <= consumer_registers(consumers)
        fits &= registers + 28 <= launch_registers(consumers + 1)
        wasted = features * blocks - problem.group_features >= 64
        if consumers <= 4 and not wasted and fits:
            yield features, blocks, tap_rows, tap_columns, channels


def _shapes(problem: Problem) -> Iterator[tuple[int, int, int]]:
    batch, _, height, width, _ = problem.y_shape
    if height == 1:
        sizes = tiling.even_sizes(width, (16, 32, 48, 64, 96, 128), multiple=16)
        yield from ((1, 1, columns) for columns in sizes)
    for columns in tiling.powers_of_two(SWIZZLE_ROWS):
        if columns == SWIZZLE_ROWS or batch * columns >= SWIZZLE_ROWS // 2:
            for rows in tiling.even_sizes(height, (4, 8, 16), multiple=2):
                yield SWIZZLE_ROWS // columns, rows, columns


def _boxes(problem: Problem, config: Config) -> tuple[Box, Box]:
    x = Box(config.x_block(problem), ORDER, problem.dtype, 2 * min(config.channels, _WIDE))
    return x, Box(config.dy_block, ORDER, problem.dtype, 2 * _WIDE)


def _partial_bytes(problem: Problem) -> int:
    return math.prod(problem.w_shape) * _FLOAT32.itemsize


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    """The numbers are cycles, or bytes in a cycle, fitted on an H100."""
    width = config.tap_columns * config.channels
    instructions = config.consumers * config.features // 64 * config.pixels // 16
    multiply = instructions * max(width / 2, 24 + width / 4.8) + 20
    multiply += 4.8 * problem.exact_float32 * width / config.consumers  # to promote the sums
    ragged = 120 * (problem.group_channels < config.channels)
    x, dy = _boxes(problem, config)
    copy = (x.rows * (2 * config.channels + ragged) + dy.rows * 2 * dy.block[-1]) / 57
    step = tiling.soft_max(multiply, copy, (1300 + copy) / (config.slots - 1))
    steps = pl.cdiv(math.prod(config.steps(problem)), config.splits)
    tile = steps * step + 0.082 * config.consumers * config.features * width
    waves = pl.cdiv(config.splits * math.prod(config.tiles(problem)), cores)
    total = tiling.soft_max(waves * tile, tiling.memory_cycles(problem, epilogue)) + 1500
    if config.splits == 1:
        return total
    return total + tiling.pass_cycles(1.3 * config.splits * _partial_bytes(problem))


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
        jax.ShapeDtypeStruct(shape, problem.out_dtype if config.splits == 1 else _FLOAT32),
        pl.BlockSpec(config.piece, lambda *piece: piece),
        epilogue,
        operands,
        consumers=config.consumers,
        swizzled=True,
    )
    _, rows, columns = problem.axes
    box_width = config.images * windows[0].box.block[3]
    pitch = box_width * (rows.stride if config.tap_rows > 1 else 1)
    width = config.piece[4]

    def multiplied(tiles: list[Tile], consumer: Index) -> tuple[Matrix, Matrix]:
        block, tap_row = divide(consumer, config.tap_rows)
        x, dy = map(Matrix.of, tiles)
        first = tap_row * rows.dilation * box_width
        x = x.rows(first, config.pixels, pitch if config.rows > 1 else SWIZZLE_ROWS)
        return (
            dy.columns(block * config.features, config.features).T,
            x.repeated(config.tap_columns, columns.dilation * config.images),
        )

    def kernel(windows: Sequence[Window], output: Output, ring: Ring) -> None:
        def finish(tile: tuple[Index, ...], consumer: Index, sums: jax.Array) -> None:
            block, tap_row = divide(consumer, config.tap_rows)
            parts, blocks = config.channels // width, config.feature_blocks
            counts = (1, 1, config.tap_rows, config.tap_columns, parts, 1, blocks)
            for i, (column, part) in enumerate(np.ndindex(counts[3:5])):
                within = (0, 0, tap_row, column, part, 0, block)
                index = [a * n + b for a, n, b in zip(tile, counts, within, strict=True)]
                piece = sums[:, i * width : (i + 1) * width], lambda tile: Matrix.of(tile).T
                output.store(index, consumer, [piece], MATRIX_LAYOUT, feature_axis=0)

        sums = _summation(problem)(config.features, config.tap_columns * config.channels, _FLOAT32)
        gemm_pipeline(
            ring, windows, grid=grid, steps=steps, sums=sums, operands=multiplied, finish=finish
        )

    boxes = [window.box for window in windows]
    results = launch(
        kernel,
        windows,
        output,
        Ring(*boxes, slots=config.slots, readers=config.consumers, together=True),
        blocks=min(cores, math.prod(grid)),
        warpgroups=config.consumers + 1,
        name="implicit_gemm_dw",
        interpret=interpret,
    )
    (partials,) = output.trim(results)
    return (partials.sum(0).astype(problem.out_dtype).reshape(problem.w_shape),)


def _windows(
    problem: Problem, config: Config, steps: int, x: jax.Array, dy: jax.Array
) -> tuple[Window, Window]:
    """An index is (split, *taps, channel, group, feature, step)."""
    images, *blocks = config.steps(problem)
    x_box, dy_box = _boxes(problem, config)

    def pixels(index: Sequence[Index]) -> tuple[Index, ...]:
        # The last split may run on past the last image, where there are only zeros.
        return unravel(index[0] * steps + index[-1], (images + steps, *blocks))

    def x_index(*index: Index) -> tuple[Index, ...]:
        image, *block = pixels(index)
        taps = (1, config.tap_rows, config.tap_columns)
        starts = (
            block[i] * config.dy_block[1 + i] * axis.stride + index[1 + i] * taps[i] * axis.dilation
            for i, axis in enumerate(problem.axes)
        )
        return (image, *starts, index[5], index[4])

    extents = zip(x_box.block[1:4], problem.axes, strict=True)
    spatial = (pl.Element(size, (axis.low, 0)) for size, axis in extents)
    _, rows, columns = problem.axes
    return (
        Window(
            align_channels(by_group(x, problem.groups)),
            pl.BlockSpec((config.images, *spatial, None, config.channels), x_index),
            step=(1, 1, rows.stride if config.tap_rows == 1 else 1, columns.stride, 1, 1),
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
