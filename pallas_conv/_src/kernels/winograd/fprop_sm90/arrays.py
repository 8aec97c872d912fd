"""Says where the Winograd kernel finds each tile of `x`, `w` and `y`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.joins import window_on
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sinks import FEATURES_BY_PIXELS, WorkTiles
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window
from pallas_conv._src.kernels import sinks
from pallas_conv._src.kernels.rewrites.groups import by_group
from pallas_conv._src.kernels.winograd.fprop_sm90.tiles import FEATURES, Config
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.standalone.winograd import transform_weights


class WorkTile(NamedTuple):
    """This is a position in the grid. The spatial axes are named as in `tiles.Axes`."""

    image: Index
    outer: Index
    paired: Index
    across: Index
    group: Index
    feature: Index


class BoxIndex(NamedTuple):
    """This names one box of a work tile."""

    k: Index  # which `tile_k` channels
    outer_tap: Index
    first_tap_across: Index


class Arrays:
    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config, self.order = problem, config, config.smem_order(problem)
        self.outer, _, self.across = (problem.axes[i] for i in config.axes(problem))
        self.spatial = functools.partial(config.spatial, problem)

    def x_window(self, x: Source, box: Box, parity: int) -> Window:
        """Makes the window on the even or the odd inputs along the paired axis."""
        config, outer, across = self.config, self.outer, self.across

        def index_map(work: WorkTile, step: BoxIndex) -> tuple[Index, ...]:
            starts = self.spatial(
                work.outer * outer.stride + step.outer_tap * outer.dilation,
                work.paired * 2 * config.pairs + parity,
                work.across * config.width * across.stride
                + step.first_tap_across * across.dilation,
            )
            return (work.image, *starts, work.group, step.k)

        images, *extents, _, tile_k = box.block
        axes = zip(extents, self.problem.axes, strict=True)
        padded = (pl.Element(extent, (axis.low, 0)) for extent, axis in axes)
        spec = pl.BlockSpec((images, *padded, None, tile_k), index_map)
        step = (1, *self.spatial(1, 2, across.stride), 1, 1)
        return window_on(TMA, x, spec, step=step, order=self.order)

    def w_window(self, w: jax.Array, box: Box, sms: int, interpret: bool) -> Window:
        """Makes the window on the transformed weights, which a kernel of their own makes first."""
        config, mirrored, taps = self.config, self.problem.mirrored, list(w.shape[:3])
        w = by_group(w, self.problem.groups)
        w = w.reshape(math.prod(taps[: config.axis]), 3, -1, *w.shape[3:])
        w = transform_weights(
            w, transpose=not mirrored, reverse=mirrored, sms=sms, interpret=interpret
        )
        taps[config.axis] = 4

        def index_map(
            work: WorkTile, step: BoxIndex, product: Index, tap: Index
        ) -> tuple[Index, ...]:
            outer, across = step.outer_tap, step.first_tap_across + tap
            if mirrored:
                outer, across = self.outer.taps - 1 - outer, self.across.taps - 1 - across
            return (*self.spatial(outer, product, across), work.feature, work.group, step.k)

        spec = pl.BlockSpec(box.block, index_map)
        return Window(TMA, w.reshape(*taps, *w.shape[3:]), spec, swizzle=box.swizzle)

    def output(self, spec: Spec, operands: Sequence[Source]) -> Output:
        """A consumer's index is `(work, consumer)`. It stores the even outputs, then the odd."""
        problem, config = self.problem, self.config
        images, planes, pairs, width, _, _ = config.subtile_block

        def position(work: WorkTile, consumer: Index) -> WorkTile:
            return work._replace(feature=work.feature * config.consumers + consumer)

        def index_map(work: WorkTile, consumer: Index, number: int) -> tuple[Index, ...]:
            parity, subtile = divmod(number, config.epilogue_subtiles)
            pair = work.paired * config.pairs + subtile * pairs
            starts = self.spatial(work.outer, 2 * pair + parity, work.across * config.width)
            return (work.image, *starts, work.group, position(work, consumer).feature)

        *outer_tiles, feature_tiles = config.grid(problem)
        grid, features = (*outer_tiles, feature_tiles * config.consumers), problem.group_features
        block = (images, *map(pl.Element, self.spatial(planes, pairs, width)), None, FEATURES)
        return sinks.output(
            TMA,
            spec,
            (*problem.y_shape[:-1], problem.groups, features),
            pl.BlockSpec(block, index_map),
            [by_group(operand, problem.groups) for operand in operands],
            WorkTiles(grid, position, FEATURES, features, config.consumers, FEATURES_BY_PIXELS),
            config.y_block(problem),
            subtiles=config.epilogue_subtiles,
            step=(1, *self.spatial(1, 2, 1), 1, 1),
            order=self.order,
        )
