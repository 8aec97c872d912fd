"""Direct convolution: a tile of outputs in registers, and a window that slides along its rows.

Threads are spread over images, rows and output channels, and each holds a run of columns. In a
depthwise layer an output channel reads the input channel beside it. Any other group size works
too, more slowly: each thread then gathers the channels of its own group, one after another.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.pipeline import pipeline, unravel
from pallas_conv._src.blocks.registers import lane_layout, zeros
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import Index, Tile, round_up
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.window import CHANNEL_MULTIPLE, Window, align_channels
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.problem import Problem, span

_COLUMN_AXIS, _FEATURE_AXIS = 3, 4  # of (image, plane, row, column, channel)


@dataclasses.dataclass(frozen=True)
class Config:
    images: int  # these three multiply to 256: two features for each thread
    rows: int
    features: int
    columns: int
    tap_rows: int  # one step covers so many taps, and channels of a group; each divides its whole
    tap_columns: int
    group_channels: int
    consumers: int
    slots: int = 2

    def grid(self, problem: Problem) -> tuple[int, ...]:
        return tuple(map(pl.cdiv, problem.y_shape, self.output_block))

    def steps(self, problem: Problem) -> tuple[int, ...]:
        return tuple(map(pl.cdiv, problem.w_shape[:-1], self.weight_block[:-1]))

    @property
    def output_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, self.features)

    @property
    def weight_block(self) -> tuple[int, ...]:
        return (1, self.tap_rows, self.tap_columns, self.group_channels, self.features)

    def input_block(self, problem: Problem) -> tuple[int, ...]:
        _, rows, columns = problem.axes
        height = span(self.rows, rows.stride) + span(self.tap_rows, rows.dilation) - 1
        width = span(self.columns, columns.stride) + span(self.tap_columns, columns.dilation) - 1
        if self.features < 64:  # a warp spans several rows, and an odd width spreads their banks
            width |= 1
        channels = self.features
        if not is_depthwise(problem):
            groups = min(problem.groups, (self.features - 2) // problem.group_features + 2)
            channels = round_up(groups * self.group_channels + CHANNEL_MULTIPLE - 1, CHANNEL_MULTIPLE)
        return (self.images, 1, height, width, channels)


def is_depthwise(problem: Problem) -> bool:
    return problem.channels == problem.features == problem.groups


def run(
    problem: Problem,
    epilogue: Epilogue,
    config: Config,
    x: jax.Array,
    w: jax.Array,
    operands: Sequence[jax.Array],
    *,
    cores: int,
    interpret: bool,
) -> jax.Array:
    kernel = _Kernel(problem, config)
    # Bring together what one step reads of each group. It moves nothing if that is the whole group.
    x = x.reshape(*x.shape[:-1], problem.groups, -1, config.group_channels)
    x = x.swapaxes(-3, -2).reshape(problem.x_shape)
    windows = (
        Window(align_channels(x), kernel.input_spec()),
        Window(align_channels(w), pl.BlockSpec(config.weight_block, lambda *i: (*i[5:], i[4]))),
    )
    output = Output(
        jax.ShapeDtypeStruct(problem.y_shape, problem.out_dtype),
        pl.BlockSpec(config.output_block, lambda *tile: tile),
        epilogue,
        operands,
        consumers=config.consumers,
    )
    (y,) = launch(
        kernel.run,
        windows,
        output,
        Ring(*(window.box for window in windows), slots=config.slots, readers=config.consumers),
        blocks=min(cores, math.prod(config.grid(problem))),
        warpgroups=config.consumers + 1,
        name="direct",
        interpret=interpret,
    )
    return y[..., : problem.features]


class _Kernel:
    """An index is a tile's (image, plane, row, column, feature), then a step's taps and channels."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config = problem, config
        self.lanes = (config.images, 1, config.rows, 1, config.features)
        self.layout = lane_layout(self.lanes)

    def run(self, windows: Sequence[Window], output: Output, ring: Ring) -> None:
        def begin(tile: tuple[Index, ...], consumer: Index) -> jax.Array:
            output.prefetch(tile, consumer)
            return zeros(self.config.output_block, self.layout)

        def finish(tile: tuple[Index, ...], consumer: Index, acc: jax.Array) -> None:
            output.store(tile, consumer, [(acc, lambda whole: whole)], self.layout, _FEATURE_AXIS)

        grid, steps = self.config.grid(self.problem), self.config.steps(self.problem)
        pipeline(ring, windows, grid=grid, steps=steps, begin=begin, step=self.step, finish=finish)

    def step(self, index: tuple[Index, ...], tiles: list[Tile], acc: jax.Array) -> jax.Array:
        config, (_, rows, columns) = self.config, self.problem.axes
        pixels, weights = tiles
        loops = (config.tap_rows, config.group_channels)

        def add_tap_row(count: Index, acc: jax.Array) -> jax.Array:
            tap_row, channel = unravel(count, loops)

            def read(first: int, length: int, step: int) -> jax.Array:
                row = pixels.slice(
                    (0, 0, tap_row * rows.dilation, first, 0),
                    (config.images, 1, config.rows, length, pixels.shape[-1]),
                    (1, 1, rows.stride, step, 1),
                )
                if is_depthwise(self.problem):
                    return row.read(self.layout)
                sources = [self.source_channels(index) + channel] * length
                return row.gather(lax.concatenate(sources, _COLUMN_AXIS), self.layout)

            taps = [
                weights.slice((0, tap_row, tap, channel, 0), self.lanes, (0, 0, 0, 0, 1))
                for tap in range(config.tap_columns)
            ]
            return slide(
                acc,
                read,
                [tap.read(self.layout) for tap in taps],
                axis=_COLUMN_AXIS,
                stride=columns.stride,
                dilation=columns.dilation,
            )

        return lax.fori_loop(0, math.prod(loops), add_tap_row, acc)

    def input_spec(self) -> pl.BlockSpec:
        config, axes = self.config, self.problem.axes
        images, *extents, channels = config.input_block(self.problem)

        def index_map(*index: Index) -> tuple[Index, ...]:
            starts = (
                index[1 + i] * config.output_block[1 + i] * axis.stride
                + index[5 + i] * config.weight_block[i] * axis.dilation
                for i, axis in enumerate(axes)
            )
            return (index[0], *starts, self.first_channel(index))

        spatial = (pl.Element(n, (axis.low, 0)) for n, axis in zip(extents, axes, strict=True))
        return pl.BlockSpec((images, *spatial, pl.Element(channels)), index_map)

    def first_channel(self, index: tuple[Index, ...]) -> Index:
        """Where a step's box starts: at its first feature's group, rounded down for TMA."""
        channel = self.group_start(index, index[_FEATURE_AXIS] * self.config.features)
        return channel - lax.rem(channel, jnp.int32(CHANNEL_MULTIPLE))

    def source_channels(self, index: tuple[Index, ...]) -> jax.Array:
        """For each feature of the tile, where its group starts in the box."""
        lane = plgpu.broadcasted_iota(jnp.int32, self.lanes, _FEATURE_AXIS, layout=self.layout)
        feature = index[_FEATURE_AXIS] * self.config.features + lane
        feature = jnp.minimum(feature, self.problem.features - 1)
        return self.group_start(index, feature) - self.first_channel(index)

    def group_start(self, index: tuple[Index, ...], feature: Any) -> jax.Array:
        group = lax.div(feature, jnp.int32(self.problem.group_features))
        return (index[-1] * self.problem.groups + group) * self.config.group_channels
