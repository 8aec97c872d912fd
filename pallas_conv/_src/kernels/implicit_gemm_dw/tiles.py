"""The tiles of the weight gradient on tensor cores: which fit, and how long each would take."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import BUFFER_BYTES
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box
from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.blocks.sm90.accumulators import Accumulator, PromotedAccumulator
from pallas_conv._src.blocks.sm90.pipeline import consumer_registers, launch_registers
from pallas_conv._src.kernels import tiling
from pallas_conv._src.kernels.implicit_gemm.tiles import ORDER
from pallas_conv._src.kernels.rates import GemmDw as Rate
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem, span

_FLOAT32 = np.dtype(np.float32)
SPLIT_SLOTS = 2  # of the ring of parts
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
    stacked: int = 1  # rows of taps that a consumer sets side by side, if it takes one column

    @property
    def taps(self) -> tuple[int, int, int]:
        return (1, self.tap_rows * self.stacked, self.tap_columns)

    @property
    def width(self) -> int:
        """Of a consumer's product."""
        return self.stacked * self.tap_columns * self.channels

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
        if self.taps[1] > 1:  # the box then holds every row, and a consumer skips some
            height = span(self.rows, rows.stride) + span(self.taps[1], rows.dilation) - 1
        width = self.columns + span(self.tap_columns, columns.dilation) - 1
        return (self.images, 1, height, width, 1, self.channels)

    def tiles(self, problem: Problem) -> tuple[int, ...]:
        sizes = (*problem.w_shape[:-1], problem.groups, problem.group_features)
        block = (*self.taps, self.channels, 1, self.dy_block[-1])
        return tuple(map(pl.cdiv, sizes, block))

    def steps(self, problem: Problem) -> tuple[int, ...]:
        return tuple(map(pl.cdiv, problem.y_shape[:-1], self.dy_block))


def accumulator_type(problem: Problem) -> type[Accumulator]:
    return PromotedAccumulator if problem.exact_float32 else Accumulator


def parts(problem: Problem) -> int:
    """The bfloat16 parts that a number is split into. More than one need a converter."""
    return 1 if problem.dtype.itemsize == 2 else 3 if problem.exact_float32 else 2


def _converters(problem: Problem) -> int:
    return int(parts(problem) > 1)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    for (tile, stacked), shape in itertools.product(_tiles(problem), _shapes(problem)):
        config = Config(*tile, *shape, stacked=stacked)
        x, dy = fetched_boxes(problem, config)
        room = BUFFER_BYTES - Box(config.piece, (), _FLOAT32, 128).buffer_bytes(config.consumers)
        if parts(problem) > 1:
            room -= sum(box.buffer_bytes(SPLIT_SLOTS) for box in operand_boxes(problem, config))
        slots = min(8, room // (x.buffer_bytes(1) + dy.buffer_bytes(1)))
        if slots < 2 or max(*x.block[:-1], dy.part_width) > tma.MAX_EXTENT:
            continue
        work = math.prod(config.tiles(problem)), math.prod(config.steps(problem))
        for splits in tiling.split_counts(*work, cores, _partial_bytes(problem)):
            yield dataclasses.replace(config, slots=slots, splits=splits)


def _tiles(problem: Problem) -> Iterator[tuple[tuple[int, int, int, int, int], int]]:
    rows, converters = problem.axes[1], _converters(problem)
    for (stacked, tap_columns, channels), features, blocks, tap_rows in itertools.product(
        dict.fromkeys(_widths(problem)), (64, 128), (1, 2, 3), (1, 2, 3, 4)
    ):
        consumers, registers = blocks * tap_rows, stacked * tap_columns * channels // 2
        held = registers * features // 64 * accumulator_type(problem).tiles
        fits = held + 24 <= consumer_registers(consumers, converters)
        fits &= registers + 28 <= launch_registers(consumers + converters + 1)
        wasted = features * blocks - problem.group_features >= 64
        wasted |= stacked * (tap_rows - 1) >= rows.taps
        if consumers <= 4 and not wasted and fits:
            yield (features, blocks, tap_rows, tap_columns, channels), stacked


def _widths(problem: Problem) -> Iterator[tuple[int, int, int]]:
    """The rows of taps, columns of taps and channels that one instruction may take."""
    _, rows, columns = problem.axes
    narrow = tiling.row_bytes(problem.group_channels * 2) // 2
    yield 1, 1, narrow
    if narrow == _WIDE:
        sizes = tiling.even_sizes(problem.group_channels, (128, 192, 256), _WIDE)
        yield from ((1, 1, n) for n in sizes)
    if columns.stride == 1:
        yield from ((1, n, narrow) for n in tiling.even_sizes(columns.taps, [256 // narrow, 3]))
    if narrow < _WIDE and (columns.stride > 1 or columns.taps == 1):
        yield from ((n, 1, narrow) for n in tiling.even_sizes(rows.taps, [256 // narrow, 4]))


def _shapes(problem: Problem) -> Iterator[tuple[int, int, int]]:
    batch, _, height, width, _ = problem.y_shape
    if height == 1:
        sizes = tiling.even_sizes(width, (16, 32, 48, 64, 96, 128), multiple=16)
        yield from ((1, 1, columns) for columns in sizes)
    for columns in tiling.powers_of_two(SWIZZLE_ROWS):
        if columns == SWIZZLE_ROWS or batch * columns >= SWIZZLE_ROWS // 2:
            for rows in tiling.even_sizes(height, (4, 8, 16), multiple=2):
                yield SWIZZLE_ROWS // columns, rows, columns


def operand_boxes(problem: Problem, config: Config) -> list[Box]:
    """What the tensor cores read: each part of `x`, and then each part of `dy`."""
    dtype = problem.dtype if parts(problem) == 1 else np.dtype(jnp.bfloat16)
    x = Box(config.x_block(problem), ORDER, dtype, 2 * min(config.channels, _WIDE))
    return [x] * parts(problem) + [Box(config.dy_block, ORDER, dtype, 2 * _WIDE)] * parts(problem)


def fetched_boxes(problem: Problem, config: Config) -> list[Box]:
    if parts(problem) == 1:
        return operand_boxes(problem, config)
    return [
        Box(block, ORDER, _FLOAT32, None) for block in (config.x_block(problem), config.dy_block)
    ]


def _partial_bytes(problem: Problem) -> int:
    return math.prod(problem.w_shape) * _FLOAT32.itemsize


def _is_serialised(problem: Problem, config: Config) -> bool:
    """With under 32 registers to spare, ptxas spills the sums and runs one product at a time."""
    registers = consumer_registers(config.consumers, _converters(problem))
    return (
        accumulator_type(problem) is Accumulator
        and config.features * config.width // 128 + 32 > registers
    )


def _awkward_bytes(problem: Problem, x: Box, dy: Box) -> float:
    """What rows cost beyond their size, if they end in zeros or lie across cache lines."""
    total: float = Rate.ragged_row * x.rows * (problem.group_channels < x.block[-1])
    total += Rate.ragged_dy_row * dy.rows * (problem.group_features < dy.block[-1])
    for box, channels in ((x, problem.channels), (dy, problem.features)):
        row = min(box.block[-1], _WIDE)
        total += Rate.straddled_row * math.prod(box.block) / row * (0 < channels % row < channels)
    return total


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    width, products = config.width, math.comb(parts(problem) + 1, 2)
    instructions = products * config.consumers * config.features // 64 * config.pixels // 16
    reading = Rate.left_operand + Rate.right_column * width
    multiply = instructions * max(width / 2, reading) + Rate.step
    multiply *= Rate.serialised if _is_serialised(problem, config) else 1
    multiply += Rate.promotion * problem.exact_float32 * width / config.consumers
    x, dy = fetched_boxes(problem, config)
    elements = math.prod(x.block) + math.prod(dy.block)
    copy = (elements * problem.dtype.itemsize + _awkward_bytes(problem, x, dy)) * Rate.byte
    split = Rate.split + Rate.split_element * elements * parts(problem) if parts(problem) > 1 else 0
    step = tiling.smooth_max(multiply, copy, split, (Rate.latency + copy) / (config.slots - 1))
    step *= Rate.split_sharing if parts(problem) > 1 else 1
    steps = pl.cdiv(math.prod(config.steps(problem)), config.splits)
    tile = steps * step + Rate.stored * config.consumers * config.features * width
    waves = pl.cdiv(config.splits * math.prod(config.tiles(problem)), cores)
    memory = Rate.traffic * tiling.memory_cycles(problem, epilogue)
    total = tiling.smooth_max(waves * tile, memory) + Rate.start
    if config.splits == 1:
        return total
    return total + tiling.pass_cycles(
        Rate.partial_traffic * config.splits * _partial_bytes(problem)
    )
