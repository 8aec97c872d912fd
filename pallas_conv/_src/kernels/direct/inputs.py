"""Reads `x` for the direct kernel and its weight gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import packed
from pallas_conv._src.blocks.joins import window_on
from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.registers import lane_layout
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.window import Copies, Window
from pallas_conv._src.kernels import borders, prologues
from pallas_conv._src.kernels.direct import geometry
from pallas_conv._src.kernels.direct.geometry import COLUMN_AXIS, SMEM_ORDER, TileShape
from pallas_conv._src.kernels.taps import Phase, taps_of
from pallas_conv._src.spec.dtypes import traits
from pallas_conv._src.spec.joined import Source, whole
from pallas_conv._src.spec.problem import Problem, channel_multiple
from pallas_conv._src.spec.spec import Spec


class Position(NamedTuple):
    """A tile of outputs and a block of weights together name a box of inputs."""

    image: Index
    pixels: Sequence[Index]  # the tile, along each spatial axis
    feature: Index
    taps: Sequence[Index]  # the block of taps, along each spatial axis
    channel: Index  # the block of a group's channels
    phases: Sequence[Phase]


def fuses_input_work(spec: Spec) -> bool:
    """Takes a prologue only in a depthwise layer: any other's boxes start anywhere, and overlap."""
    has_prologue = any(spec.prologues)
    return (spec.problem.is_depthwise or not has_prologue) and prologues.are_fusable(spec, groups=1)


def takes_padding_mode(problem: Problem) -> bool:
    return problem.is_depthwise and borders.can_fill(problem, groups=1)


class InputRows:
    """This loads boxes of `x`, and reads the rows of them that the window slides along."""

    def __init__(self, copies: Copies, problem: Problem, config: TileShape) -> None:
        self.copies, self.problem, self.config = copies, problem, config
        self.taps = taps_of(problem)
        self.layout = lane_layout(config.lanes)

    def window(self, locate: Callable[..., Position], x: Source) -> Window:
        config = self.config
        images, *extents, channels = config.x_box(self.problem).block

        def index_map(*index: Index) -> tuple[Index, ...]:
            position = locate(*index)
            sizes, tap_counts = config.y_block[1:4], config.w_block[:3]
            starts = (
                position.phases[axis].origin
                + position.pixels[axis] * sizes[axis] * taps.stride
                + position.taps[axis] * tap_counts[axis] * taps.dilation
                for axis, taps in enumerate(self.taps)
            )
            return (position.image, *starts, self._first_channel(position))

        if config.group_channels < self.problem.group_channels:
            # Bring together what one step reads of each group.
            x = whole(x).reshape(*x.shape[:-1], self.problem.groups, -1, config.group_channels)
            x = x.swapaxes(-3, -2).reshape(self.problem.x_shape)
        spatial = (pl.Element(n, (t.low, 0)) for n, t in zip(extents, self.taps, strict=True))
        spec = pl.BlockSpec((images, *spatial, pl.Element(channels)), index_map)
        padding = borders.padding(self.problem)
        return window_on(self.copies, x, spec, order=SMEM_ORDER, padding=padding)

    def row(
        self, position: Position, box: Tile, tap_row: Index, channel: Index
    ) -> Callable[[int, int, int], jax.Array]:
        """Makes `slide`'s `read`, for one row of taps and one channel of each group."""
        config, rows = self.config, self.taps[1]

        def read(first: int, length: int, step: int) -> jax.Array:
            row = box.slice(
                (0, first, tap_row * rows.dilation, 0, 0),
                (1, length, config.rows, config.images, box.shape[-1]),
                (1, step, rows.stride, 1, 1),
            )
            if self.problem.is_depthwise:
                return self.read(row)
            sources = [self._source_channels(position) + channel] * length
            return row.gather(lax.concatenate(sources, COLUMN_AXIS), self.layout)

        return read

    def read(self, tile: Tile) -> jax.Array:
        """Reads a tile. 16-bit floats are widened now, which takes the fewest instructions."""
        values = tile.read(self.layout)
        return packed.widened(values, self.layout) if traits(tile.dtype).is_paired else values

    def _first_channel(self, position: Position) -> Index:
        """Returns where a box starts: at its first feature's group, rounded down to align it."""
        channel = self._group_start(position, position.feature * self.config.features)
        multiple = channel_multiple(self.problem.dtype)
        return divide(channel, multiple)[0] * multiple

    def _source_channels(self, position: Position) -> jax.Array:
        """Finds where each feature's group starts in the box."""
        config = self.config
        lane = plgpu.broadcasted_iota(
            jnp.int32, config.lanes, geometry.FEATURE_AXIS, layout=self.layout
        )
        feature = jnp.minimum(position.feature * config.features + lane, self.problem.features - 1)
        return self._group_start(position, feature) - self._first_channel(position)

    def _group_start(self, position: Position, feature: Any) -> Any:
        group, _ = divide(feature, self.problem.group_features)
        return (position.channel * self.problem.groups + group) * self.config.group_channels
