"""Where the forward kernel finds each tile of `x`, `w` and `y`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Tile
from pallas_conv._src.blocks.sm90.accumulators import tf32_parts
from pallas_conv._src.blocks.sm90.gemm import Matrix
from pallas_conv._src.blocks.sm90.input import Input
from pallas_conv._src.blocks.sm90.output import Output
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels import prologues, tiling
from pallas_conv._src.kernels.implicit_gemm import fprop_tiles as tiles
from pallas_conv._src.kernels.implicit_gemm import geometry
from pallas_conv._src.kernels.implicit_gemm.geometry import SMEM_ORDER, Config, Halo, Weights
from pallas_conv._src.kernels.rewrites import fold
from pallas_conv._src.kernels.rewrites.groups import by_group
from pallas_conv._src.kernels.taps import Phase, taps_of
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.spec.problem import Problem


class Spatial(NamedTuple):
    plane: Index
    row: Index
    column: Index


class TileIndex(NamedTuple):
    """A tile's place in the grid."""

    image: Index
    plane: Index
    row: Index
    column: Index
    group: Index
    feature: Index

    @property
    def spatial(self) -> Spatial:
        return Spatial(self.plane, self.row, self.column)


class WorkTile(NamedTuple):
    """One phase of one tile, which one consumer computes."""

    tile: TileIndex
    first_output: Spatial  # of the phase
    phases: Sequence[Phase]  # its taps along each axis
    consumer: Index
    split: Index  # which partial of the sum it makes, with split-K


class Step(NamedTuple):
    """One box of a work tile."""

    k: Index  # which `tile_k` channels
    first_tap: Spatial  # of those in the phase


class Arrays:
    """A `tap` here counts those that one box serves."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config = problem, config
        self.taps, self.boxes = taps_of(problem), geometry.boxes_of(problem, config.halo)
        self._features_lead = tiles.features_lead(problem)

    def input(self, x: Source, box: Box, program: Epilogue, operands: Sequence[Source]) -> Input:
        masked = prologues.padded_axes(self.problem)
        if self.problem.group_channels % tiles.used_k(self.problem, self.config):
            masked.append(len(box.block) - 1)  # its weights are zero, but zero times NaN is NaN
        return Input(functools.partial(self._x_window, box), x, program, operands, masked)

    def _x_window(self, box: Box, x: Source) -> Window:
        images, *extents, _, tile_k = box.block
        sizes = Spatial(1, self.config.rows, self.config.columns)

        def index_map(work: WorkTile, step: Step) -> tuple[Index, ...]:
            axes = zip(
                work.phases, work.tile.spatial, sizes, step.first_tap, self.taps, strict=True
            )
            starts = (
                phase.origin + tile * size * taps.stride + tap * taps.dilation
                for phase, tile, size, tap, taps in axes
            )
            return (work.tile.image, *starts, work.tile.group, step.k)

        padded = (pl.Element(n, (t.low, 0)) for n, t in zip(extents, self.taps, strict=True))
        return fold.pixel_window(
            self.problem,
            x,
            pl.BlockSpec((images, *padded, None, tile_k), index_map),
            step=(1, *(taps.stride for taps in self.taps), 1, 1),
            order=SMEM_ORDER,
            swizzle=box.swizzle,
        )

    def x_matrix(self, x_smem: Tile, tap: Spatial) -> Matrix:
        """One tap's `pixels × tile_k`."""
        problem, config = self.problem, self.config
        box_row = config.images * (config.columns + self.boxes.columns.halo)  # in pixels
        # The box includes the halo, so each tap is the same tile at another offset.
        first = tap.row * self.boxes.rows.shift * box_row
        first += tap.column * self.boxes.columns.shift * config.images
        pitch = box_row if config.halo == Halo.ROWS_AND_COLUMNS else SWIZZLE_ROWS
        matrix = Matrix.of(x_smem).rows(first, tiles.pixels(problem, config), pitch)
        return matrix.columns(0, tiles.used_k(problem, config))

    def w_windows(self, w: jax.Array, box: Box) -> list[Window]:
        """One for each part of the weights."""
        problem = self.problem
        w = by_group(w.reshape(-1, *w.shape[-2:]), problem.groups)  # (tap, channel, group, feature)
        if self._features_lead and not problem.mirrored:
            w = w.swapaxes(1, 3)
        if box.block[0] > len(w):  # steps of channels count as taps
            w = w.reshape(*box.block[:2], *w.shape[2:])
        parts = [w]
        if w.dtype == jnp.float32:
            parts = tf32_parts(w, tiles.accumulator_type(problem).parts)
        streams = self.config.weights == Weights.STREAMED
        spec = pl.BlockSpec(box.block, self._w_index if streams else self._resident_w_index)
        return [Window(align_channels(part), spec, swizzle=box.swizzle) for part in parts]

    def w_matrix(self, w_smem: Tile, work: WorkTile, step: Step, tap: Spatial) -> Matrix:
        """One tap's `features × tile_k`, from a stage of just that or of all that stays."""
        config = self.config
        number: Index = 0
        k: Index = 0
        feature: Index = 0
        if config.weights != Weights.STREAMED:
            number, k = self._tap_number(work, step, tap), step.k
        if config.weights == Weights.RESIDENT:
            feature = work.tile.feature

        _, tap_channels, _, tap_features = tiles.w_block(self.problem, config)
        used_k, matrix = tiles.used_k(self.problem, config), Matrix.of(w_smem)
        if self._features_lead:
            matrix = matrix.rows(number * tap_features + feature * config.features, config.features)
            return matrix.columns(k * used_k, used_k)
        matrix = matrix.rows(number * tap_channels + k * used_k, used_k)
        return matrix.columns(feature * config.features, config.features).T

    def output(self, epilogue: Epilogue, operands: Sequence[Source]) -> Output:
        problem, config = self.problem, self.config
        images, *sizes, _, features = config.subtile_block

        def index_map(work: WorkTile, subtile: int) -> tuple[Index, ...]:
            tile = work.tile
            blocks = Spatial(tile.plane, tile.row * config.epilogue_subtiles + subtile, tile.column)
            axes = zip(work.first_output, blocks, sizes, self.taps, strict=True)
            starts = (first + block * size * taps.phases for first, block, size, taps in axes)
            return (tile.image, *starts, work.split * problem.groups + tile.group, tile.feature)

        shape = (*problem.y_shape[:-1], config.split_k * problem.groups, problem.group_features)
        return Output(
            jax.ShapeDtypeStruct(shape, problem.out_dtype),
            pl.BlockSpec((images, *map(pl.Element, sizes), None, features), index_map),
            epilogue,
            [by_group(operand, problem.groups) for operand in operands],
            consumers=tiles.CONSUMERS,
            swizzled=True,
            ragged=tiling.ragged_axes(problem, config.y_block),
            step=(1, *(taps.phases for taps in self.taps), 1, 1),
            order=SMEM_ORDER,
        )

    def _tap_number(self, work: WorkTile, step: Step, tap: Spatial) -> Index:
        """Its place among all the filter's taps."""
        counts = self.problem.w_shape[:3]
        number: Index = 0
        for axis, (phase, sharing) in enumerate(zip(work.phases, self.boxes.axes, strict=True)):
            in_phase = step.first_tap[axis] + tap[axis] * sharing.period
            number = number * counts[axis] + phase.first + in_phase * self.taps[axis].spacing
        return math.prod(counts) - 1 - number if self.problem.mirrored else number

    def _w_index(self, work: WorkTile, step: Step, tap: Spatial) -> tuple[Index, ...]:
        number = self._tap_number(work, step, tap)
        return self._as_w_lies(number, step.k, work.tile.group, work.tile.feature)

    def _resident_w_index(self, tile: TileIndex) -> tuple[Index, ...]:
        if self.config.weights == Weights.STATIONARY:
            return self._as_w_lies(0, 0, tile.group, tile.feature)
        return (0, 0, 0, 0)

    def _as_w_lies(self, tap: Index, k: Index, group: Index, feature: Index) -> tuple[Index, ...]:
        return (tap, feature, group, k) if self._features_lead else (tap, k, group, feature)
