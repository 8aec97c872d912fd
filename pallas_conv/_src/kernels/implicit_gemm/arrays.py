"""How the implicit GEMM's arrays are cut into the blocks that a turn needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.blocks.sm90.accumulators import tf32_parts
from pallas_conv._src.blocks.sm90.gemm import Matrix
from pallas_conv._src.blocks.sm90.output import Output
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels import fold, tiling
from pallas_conv._src.kernels.implicit_gemm.tiles import (
    CONSUMERS,
    ORDER,
    Config,
    accumulator_type,
    features_lead,
)
from pallas_conv._src.kernels.rewrite import by_group
from pallas_conv._src.kernels.taps import Phase, taps_of
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem


class Turn(NamedTuple):
    """One phase of one tile, which one consumer computes."""

    tile: tuple[Index, ...]  # image, plane, row, column, group, feature
    offsets: tuple[Index, ...]  # of the phase's first output, along each axis
    phases: list[Phase]
    consumer: Index


class Arrays:
    """A `box` is a step of channels and a box of each axis; a `tap` is one of those it serves."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config = problem, config
        self.taps, self.halos = [taps_of(axis) for axis in problem.axes], config.halos(problem)
        self._features_lead = features_lead(problem)

    def pixels(self, x: jax.Array) -> Window:
        config = self.config
        images, *extents, _, depth = config.input_block(self.problem)

        def index_map(turn: Turn, box: Sequence[Index]) -> tuple[Index, ...]:
            starts = (
                turn.phases[i].origin
                + turn.tile[1 + i] * config.output_block[1 + i] * taps.stride
                + box[1 + i] * taps.dilation
                for i, taps in enumerate(self.taps)
            )
            return (turn.tile[0], *starts, turn.tile[4], box[0])

        spatial = (pl.Element(n, (t.low, 0)) for n, t in zip(extents, self.taps, strict=True))
        return fold.pixel_window(
            self.problem,
            x,
            pl.BlockSpec((images, *spatial, None, depth), index_map),
            step=(1, *(taps.stride for taps in self.taps), 1, 1),
            order=ORDER,
            swizzle=depth * x.dtype.itemsize,
        )

    def weights(self, w: jax.Array) -> list[Window]:
        """A window for each part of the weights."""
        config = self.config
        w = by_group(w.reshape(-1, *w.shape[-2:]), self.problem.groups)
        w = w.swapaxes(1, 3) if self._features_lead and not self.problem.mirrored else w
        taps, *sizes = config.weight_block(self.problem)
        if sizes[0] > tma.MAX_EXTENT and not self._features_lead:
            taps, sizes[0] = taps * sizes[0] // config.depth, config.depth
            w = w.reshape(taps, config.depth, *w.shape[2:])
        parts = (
            tf32_parts(w, accumulator_type(self.problem).parts) if w.dtype == jnp.float32 else [w]
        )
        index_map = self._weight_index if config.weight_slots else self._resident_index
        spec = pl.BlockSpec((taps, *self._oriented(sizes)), index_map)
        width = self._oriented((config.depth, config.features))[-1]
        swizzle = tiling.row_bytes(width * w.dtype.itemsize)
        return [Window(align_channels(part), spec, swizzle=swizzle) for part in parts]

    def weight_matrix(
        self, tile: Tile, turn: Turn, box: Sequence[Index], tap: Sequence[Index]
    ) -> Matrix:
        """One tap's `features × depth`, from a tile of just that or of the resident weights."""
        config = self.config
        if config.own_weights:
            turn = turn._replace(tile=(*turn.tile[:-1], 0))
        number, row, _, column = (
            (0,) * 4 if config.weight_slots else self._weight_index(turn, box, tap)
        )
        height, width = self._oriented((config.used_depth(self.problem), config.features))
        tap_rows = self._oriented(config.weight_block(self.problem)[1:])[0]
        matrix = Matrix.of(tile).rows(number * tap_rows + row * height, height)
        matrix = matrix.columns(column * width, width)
        return matrix if self._features_lead else matrix.T

    def output(self, epilogue: Epilogue, operands: Sequence[jax.Array]) -> Output:
        problem, config = self.problem, self.config
        images, *extents, _, features = config.band

        def index_map(turn: Turn, band: int) -> tuple[Index, ...]:
            blocks = turn.tile[1], turn.tile[2] * config.stores + band, turn.tile[3]
            starts = (
                turn.offsets[i] + blocks[i] * extents[i] * taps.phases
                for i, taps in enumerate(self.taps)
            )
            return (turn.tile[0], *starts, *turn.tile[4:])

        shape = (*problem.y_shape[:-1], problem.groups, problem.group_features)
        return Output(
            jax.ShapeDtypeStruct(shape, problem.out_dtype),
            pl.BlockSpec((images, *map(pl.Element, extents), None, features), index_map),
            epilogue,
            [by_group(operand, problem.groups) for operand in operands],
            consumers=CONSUMERS,
            swizzled=True,
            step=(1, *(taps.phases for taps in self.taps), 1, 1),
            order=ORDER,
        )

    def _weight_index(self, turn: Turn, box: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        counts = self.problem.w_shape[:3]
        number: Index = 0
        for i, (phase, halo) in enumerate(zip(turn.phases, self.halos, strict=True)):
            in_phase = box[1 + i] + tap[i] * halo.period
            number = number * counts[i] + phase.first + in_phase * self.taps[i].spacing
        number = math.prod(counts) - 1 - number if self.problem.mirrored else number
        return [number, *self._oriented((box[0], *turn.tile[-2:]))]

    def _resident_index(self, *tile: Index) -> list[Index]:
        group, feature = tile[-2:] if self.config.own_weights else (0, 0)
        return [0, *self._oriented((0, group, feature))]

    def _oriented[T](self, axes: Sequence[T]) -> Sequence[T]:
        return axes[::-1] if self._features_lead else axes
