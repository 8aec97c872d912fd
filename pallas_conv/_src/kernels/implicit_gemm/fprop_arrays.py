"""Says where the forward kernel finds each tile of `x` and `y`, on any architecture."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_conv._src.blocks.input import Input
from pallas_conv._src.blocks.loops import Index, divide, unravel
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sinks import Arrangement, WorkTiles
from pallas_conv._src.blocks.window import Copies, Window
from pallas_conv._src.kernels import borders, prologues, sinks
from pallas_conv._src.kernels.implicit_gemm import geometry
from pallas_conv._src.kernels.implicit_gemm.geometry import SMEM_ORDER, Config
from pallas_conv._src.kernels.rewrites import fold
from pallas_conv._src.kernels.rewrites.groups import by_group
from pallas_conv._src.kernels.taps import Phase, Taps, taps_of
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec


class Spatial(NamedTuple):
    plane: Index
    row: Index
    column: Index


class TileIndex(NamedTuple):
    """This is a tile's position in the grid."""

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
    """A work tile is one phase of one tile, which one consumer computes."""

    tile: TileIndex
    first_output: Spatial  # of the phase
    phases: Sequence[Phase]  # its taps along each axis
    consumer: Index
    split: Index  # which partial of the sum it makes, with split-K


class BoxIndex(NamedTuple):
    """This names one box of a work tile."""

    k: Index  # which `tile_k` channels
    first_tap: Spatial  # of those in the phase


class Arrays:
    """This makes the windows on `x` and `y`. A `tap` here counts those that one box serves."""

    def __init__(self, copies: Copies, problem: Problem, config: Config, used_k: int) -> None:
        self.copies, self.problem, self.config = copies, problem, config
        self.used_k = used_k  # the channels of a step that are multiplied
        self.taps, self.boxes = taps_of(problem), config.boxes(problem)
        self.phase_counts = [taps.phases for taps in self.taps]

    def input(
        self,
        x: Source,
        box: Box,
        program: Elementwise,
        operands: Sequence[Source],
        to_tf32: bool = False,
    ) -> Input:
        masked = prologues.padded_axes(self.problem)
        if self.problem.group_channels % self.used_k:
            masked.append(len(box.block) - 1)  # its weights are zero, but zero times NaN is NaN
        return Input(functools.partial(self._x_window, box, to_tf32), x, program, operands, masked)

    def _x_window(self, box: Box, to_tf32: bool, x: Source) -> Window:
        images, *extents, _, tile_k = box.block
        sizes = Spatial(1, self.config.rows, self.config.columns)

        def index_map(work: WorkTile, step: BoxIndex) -> tuple[Index, ...]:
            tiles, first_tap = work.tile.spatial, step.first_tap
            axes = zip(work.phases, tiles, sizes, first_tap, self.taps, strict=True)
            starts = (
                phase.origin + tile * size * taps.stride + tap * taps.dilation
                for phase, tile, size, tap, taps in axes
            )
            return (work.tile.image, *starts, work.tile.group, step.k)

        padded = (pl.Element(n, (t.low, 0)) for n, t in zip(extents, self.taps, strict=True))
        return fold.pixel_window(
            self.copies,
            self.problem,
            x,
            pl.BlockSpec((images, *padded, None, tile_k), index_map),
            step=(1, *(taps.stride for taps in self.taps), 1, 1),
            order=SMEM_ORDER,
            swizzle=box.swizzle,
            to_tf32=to_tf32,
            padding=borders.padding(self.problem),
        )

    def work_tile(self, index: Sequence[Index], phase: Index, consumer: Index) -> WorkTile:
        """Finds a work tile from its index in `geometry.grid`, and the number of its phase."""
        first_output = Spatial(*unravel(phase, self.phase_counts))
        phases = list(map(Taps.phase, self.taps, first_output))
        tile = TileIndex(*index)
        split: Index = 0
        if self.config.split_k > 1:
            split, group = divide(tile.group, self.problem.groups)
            tile = tile._replace(group=group)
        return WorkTile(tile, first_output, phases, consumer, split)

    def first_pixel(self, tap: Spatial) -> Index:
        """Returns the row of the box at which a tap's tile starts. The box includes the halo."""
        rows, columns = tap.row * self.boxes.rows.shift, tap.column * self.boxes.columns.shift
        return rows * self.box_row + columns * self.config.images

    @property
    def box_row(self) -> int:
        """Counts the pixels in a row of a box."""
        return self.config.images * (self.config.columns + self.boxes.columns.halo)

    def output(
        self,
        spec: Spec,
        operands: Sequence[Source],
        consumers: int,
        arrangement: Arrangement,
        separates_images: bool = False,
    ) -> Output:
        problem, config = self.problem, self.config
        images, *sizes, _, features = geometry.output_block(config, bool(spec.epilogue.gate))
        half_tiles = geometry.weight_tiles(problem, config)

        def index_map(work: WorkTile, number: int) -> tuple[Index, ...]:
            tile, (half, subtile) = work.tile, divmod(number, config.epilogue_subtiles)
            blocks = Spatial(tile.plane, tile.row * config.epilogue_subtiles + subtile, tile.column)
            axes = zip(work.first_output, blocks, sizes, self.taps, strict=True)
            starts = (first + block * size * taps.phases for first, block, size, taps in axes)
            group = work.split * problem.groups + tile.group
            return (tile.image, *starts, group, tile.feature + half * half_tiles)

        def position(work: WorkTile) -> tuple[Index, ...]:
            return (work.tile.image, *work.first_output, *work.tile[1:])

        image_tiles, *other_tiles = geometry.grid(problem, config)
        grid = (image_tiles, *self.phase_counts, *other_tiles)  # the phases count as pixels
        tiles = WorkTiles(grid, position, features, problem.group_features, consumers, arrangement)
        return sinks.output(
            self.copies,
            spec,
            (*problem.y_shape[:-1], config.split_k * problem.groups, problem.group_features),
            pl.BlockSpec((images, *map(pl.Element, sizes), None, features), index_map),
            [by_group(operand, problem.groups) for operand in operands],
            tiles._replace(images=images, batch=problem.batch) if separates_images else tiles,
            config.stored_block,
            subtiles=config.epilogue_subtiles,
            step=(1, *self.phase_counts, 1, 1),
            order=SMEM_ORDER,
        )
