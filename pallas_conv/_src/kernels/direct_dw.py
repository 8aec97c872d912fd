"""The weight gradient by a sliding window: the direct kernel with the taps as its outputs.

A row of `dy` plays the weights, and so stride and dilation change places. Each thread keeps the
taps of two features for its share of the pixels, and those shares are added afterwards.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import BUFFER_BYTES, launch
from pallas_conv._src.blocks.loops import Index, unravel
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Box, Tile, read_only
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.sm90.output import Output
from pallas_conv._src.blocks.sm90.pipeline import consumer_registers, pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels import direct, rewrite, tiling
from pallas_conv._src.kernels.direct import tiles as direct_tiles
from pallas_conv._src.kernels.direct.inputs import Inputs, Place
from pallas_conv._src.kernels.direct.tiles import COLUMN_AXIS, FEATURE_AXIS, ORDER
from pallas_conv._src.kernels.rates import DirectDw as Rate
from pallas_conv._src.kernels.taps import Phase
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

LONE_AXIS = direct.LONE_AXIS
_FLOAT32 = np.dtype(np.float32)
_MAX_PRODUCTS = 800  # unrolled in one step, to bound the code and the time to compile it


@dataclasses.dataclass(frozen=True)
class Config(direct.Config):
    splits: int = 1

    @property
    def piece(self) -> tuple[int, ...]:
        """One row of taps, as every thread holds it."""
        return (1, self.tap_columns, *self.lanes[2:])

    def grid(self, problem: Problem) -> tuple[int, ...]:
        return (self.splits, *self.steps(problem), self.tiles(problem)[-1])


def why_not(problem: Problem) -> str | None:
    return rewrite.why_too_large(problem, LONE_AXIS, prepare)


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    return rewrite.without_lhs_dilation(problem).then(rewrite.note_alignment, 1)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    for shape in direct_tiles.shapes(problem, group_channels=[1], consumers=(2, 3)):
        taps = shape.tap_rows * shape.tap_columns
        registers = 2 * (taps + shape.columns) + 48
        if registers > consumer_registers(shape.consumers) or taps * shape.columns > _MAX_PRODUCTS:
            continue
        config = Config(**vars(shape))
        stage = [config.input_box(problem), Box(config.output_block, ORDER, problem.dtype, None)]
        staging = Box(config.piece, (), _FLOAT32, None).buffer_bytes(config.consumers)
        work = math.prod(config.grid(problem)), math.prod(config.tiles(problem)[:-1])
        workers, partial = cores * config.consumers, _partial_bytes(problem, config)
        for fitted in direct_tiles.with_slots(config, stage, BUFFER_BYTES - staging):
            for splits in tiling.split_counts(*work, workers, partial)[:3]:
                yield dataclasses.replace(fitted, splits=splits)


def _partial_bytes(problem: Problem, config: Config) -> int:
    return math.prod(problem.w_shape) * config.rows * config.images * _FLOAT32.itemsize


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    x, dy = config.input_box(problem), Box(config.output_block, ORDER, problem.dtype, None)
    products = config.columns * config.tap_columns
    work = config.tap_rows * (2 * products + Rate.read * min(x.block[3], products))
    work += Rate.column * config.columns + Rate.step
    step = direct_tiles.step_cycles(config.consumers, config.slots, work)
    step = tiling.smooth_max(step, Rate.copy * sum(map(direct_tiles.box_cycles, (x, dy))))
    steps = pl.cdiv(math.prod(config.tiles(problem)[:-1]), config.splits)
    tiles = max(pl.cdiv(math.prod(config.grid(problem)), cores), config.consumers)

    memory = tiling.memory_cycles(problem, epilogue)
    if problem.features > config.features:  # blocks far apart in time share lines of memory
        straddles = problem.features * problem.dtype.itemsize % 128 > 0
        wasted = Rate.straddled_line if straddles else Rate.shared_line
        memory *= 1 + wasted / (config.features * problem.dtype.itemsize)
    partials = Rate.partial_traffic * config.splits * _partial_bytes(problem, config)
    total = tiling.smooth_max(tiles * (steps * step + Rate.tap_row * config.tap_rows), memory)
    return total + partials / tiling.MEMORY_BYTES_PER_CYCLE + Rate.start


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
    inputs, grid, across = Inputs(problem, config), config.grid(problem), problem.axes[2]
    images, *blocks, _ = config.tiles(problem)
    steps = pl.cdiv(images * math.prod(blocks), config.splits)

    def locate(split: Index, *index: Index) -> Place:
        *taps, feature, step = index
        # The last split may run on past the last image, where there are only zeros.
        pixels = unravel(split * steps + step, (images + steps, *blocks))
        return Place((*pixels, feature), taps, [Phase(0, axis.taps, 0) for axis in problem.axes])

    dy_spec = pl.BlockSpec(config.output_block, lambda *index: locate(*index).tile)
    windows = (inputs.window(x, locate), Window(align_channels(dy), dy_spec, order=ORDER))
    # Partial sums are (split × channel × plane × row, column, *threads, feature).
    leading = (config.splits, problem.group_channels, problem.w_shape[0], grid[2] * config.tap_rows)
    shape = (math.prod(leading), across.taps, config.rows, config.images, problem.features)
    output = Output(
        jax.ShapeDtypeStruct(shape, _FLOAT32),
        pl.BlockSpec(config.piece, lambda row, column, feature: (row, column, 0, 0, feature)),
        epilogue,
        operands,
        consumers=config.consumers,
    )

    def begin(tile: tuple[Index, ...], consumer: Index) -> list[jax.Array]:
        return [zeros(config.piece, inputs.layout)] * config.tap_rows

    def step(index: tuple[Index, ...], tiles: list[Tile], sums: list[jax.Array]) -> list[jax.Array]:
        place, (box, dy) = locate(*index), map(read_only, tiles)
        row = dy.read(inputs.layout).astype(_FLOAT32)
        weights = [row[:, column : column + 1] for column in range(config.columns)]
        spacing = {"stride": across.dilation, "dilation": across.stride}
        return [
            slide(acc, inputs.row(place, box, tap_row, 0), weights, axis=COLUMN_AXIS, **spacing)
            for tap_row, acc in enumerate(sums)
        ]

    def kernel(windows: Sequence[Window], output: Output, ring: Ring) -> None:
        def finish(tile: tuple[Index, ...], consumer: Index, sums: list[jax.Array]) -> None:
            split, plane, rows, column, channel, feature = tile
            first = ((split * leading[1] + channel) * leading[2] + plane) * leading[3]
            for row, acc in enumerate(sums):
                index = (first + rows * config.tap_rows + row, column, feature)
                output.store(index, consumer, [(acc, lambda t: t)], inputs.layout, FEATURE_AXIS)

        pipeline(ring, windows, grid=grid, steps=[steps], begin=begin, step=step, finish=finish)

    results = launch(
        kernel,
        windows,
        output,
        Ring(*(window.box for window in windows), slots=config.slots, readers=config.consumers),
        blocks=min(cores, math.prod(grid)),
        warpgroups=config.consumers + 1,
        name="direct_dw",
        interpret=interpret,
    )
    (partials,) = output.trim(results)
    dw = partials.reshape(*leading, *shape[1:]).sum((0, 5, 6))[:, :, : problem.w_shape[1]]
    return (dw.transpose(1, 2, 3, 0, 4).astype(problem.out_dtype),)
