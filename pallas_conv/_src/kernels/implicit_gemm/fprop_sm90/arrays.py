"""Says where Hopper's forward kernel finds the operands of each product."""

import functools
import math
import operator
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import gates
from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Tile
from pallas_conv._src.blocks.sm90.accumulators import tf32_parts
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.stored_input import Core, StoredInput
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.kernels.implicit_gemm import fprop_arrays, geometry
from pallas_conv._src.kernels.implicit_gemm.fprop_arrays import BoxIndex, Spatial, WorkTile
from pallas_conv._src.kernels.implicit_gemm.fprop_sm90 import tiles
from pallas_conv._src.kernels.implicit_gemm.geometry import Config, Halo, Weights
from pallas_conv._src.kernels.rewrites.groups import by_group
from pallas_conv._src.spec.problem import PaddingMode, Problem


def boxes_cover_x(problem: Problem) -> bool:
    """Says whether every input has an output at its own place, which reads it."""
    has_zeros = problem.padding_mode == PaddingMode.ZEROS  # or further outputs would store again
    return all(
        axis.stride == axis.lhs_dilation == 1
        and (axis.outputs >= axis.size if has_zeros else axis.outputs == axis.size)
        and axis.low in range(0, axis.taps * axis.dilation, axis.dilation)
        for axis in problem.axes
    )


class TmaArrays(fprop_arrays.Arrays):
    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(TMA, problem, config, tiles.used_k(problem, config))
        self._features_lead = geometry.features_lead(problem)

    def x_matrix(self, x_smem: Tile, tap: Spatial) -> Matrix:
        """Returns one tap's `pixels × tile_k`."""
        problem, config = self.problem, self.config
        pitch = self.box_row if config.halo == Halo.ROWS_AND_COLUMNS else SWIZZLE_ROWS
        matrix = Matrix.of(x_smem).rows(self.first_pixel(tap), tiles.pixels(problem, config), pitch)
        return matrix.columns(0, self.used_k)

    def stored_input(self, x: Window) -> StoredInput:
        """Makes the output for a prologue's result. A tile stores the inputs at its own pixels."""
        axes = zip(self.problem.axes, self._storing_taps, strict=True)
        start = (0, *(axis.low - tap * axis.dilation for axis, tap in axes), 0, 0)
        return StoredInput(x, Core(start, (*self.config.y_block[:-1], self.config.tile_k)))

    def stores(self, work: WorkTile, step: BoxIndex) -> Any:
        """Says whether a box is the one to store its pixels. Tiles of features take turns."""
        turn = divide(step.k, geometry.grid(self.problem, self.config)[-1])[1]
        tests = map(operator.eq, step.first_tap, self._storing_taps)
        return functools.reduce(operator.and_, tests, work.tile.feature == turn)

    @property
    def _storing_taps(self) -> list[int]:
        """Returns the first tap of the box in which outputs meet the inputs at their own place."""
        axes = zip(self.problem.axes, self.boxes.axes, strict=True)
        return [axis.low // axis.dilation % sharing.period for axis, sharing in axes]

    def w_windows(self, w: jax.Array, box: Box, is_gated: bool) -> list[Window]:
        """Makes a window for each part of the weights."""
        problem = self.problem
        w = by_group(w.reshape(-1, *w.shape[-2:]), problem.groups)  # (tap, channel, group, feature)
        if self._features_lead and not problem.mirrored:
            w = (gates.interleaved(w) if is_gated else w).swapaxes(1, 3)  # in one copy
        window = gates.InterleavedWindow if is_gated and not self._features_lead else Window
        if box.block[0] > len(w):  # steps of channels count as taps
            w = w.reshape(*box.block[:2], *w.shape[2:])
        parts = (
            tf32_parts(w, tiles.accumulator_type(problem).parts) if problem.exact_float32 else [w]
        )
        streams = self.config.weights == Weights.STREAMED
        spec = pl.BlockSpec(box.block, self._w_index if streams else self._resident_w_index)
        to_tf32 = problem.traits.is_tf32 and not problem.exact_float32
        return [
            window(TMA, align_channels(part), spec, swizzle=box.swizzle, to_tf32=to_tf32)
            for part in parts
        ]

    def w_matrix(self, w_smem: Tile, work: WorkTile, step: BoxIndex, tap: Spatial) -> Matrix:
        """Finds one tap's `features × tile_k`, in a stage of just that or of all that stays."""
        config = self.config
        number: Index = 0
        k: Index = 0
        feature: Index = 0
        if config.weights != Weights.STREAMED:
            number, k = self._tap_number(work, step, tap), step.k
        if config.weights == Weights.RESIDENT:
            feature = work.tile.feature

        _, tap_channels, _, tap_features = tiles.w_block(self.problem, config)
        used_k, matrix = self.used_k, Matrix.of(w_smem)
        if self._features_lead:
            matrix = matrix.rows(number * tap_features + feature * config.features, config.features)
            return matrix.columns(k * used_k, used_k)
        matrix = matrix.rows(number * tap_channels + k * used_k, used_k)
        return matrix.columns(feature * config.features, config.features).T

    def _tap_number(self, work: WorkTile, step: BoxIndex, tap: Spatial) -> Index:
        """Returns a tap's position among all the filter's taps."""
        counts = self.problem.w_shape[:3]
        number: Index = 0
        for axis, (phase, sharing) in enumerate(zip(work.phases, self.boxes.axes, strict=True)):
            in_phase = step.first_tap[axis] + tap[axis] * sharing.period
            number = number * counts[axis] + phase.first + in_phase * self.taps[axis].spacing
        return math.prod(counts) - 1 - number if self.problem.mirrored else number

    def _w_index(self, work: WorkTile, step: BoxIndex, tap: Spatial) -> tuple[Index, ...]:
        number = self._tap_number(work, step, tap)
        return self._as_w_lies(number, step.k, work.tile.group, work.tile.feature)

    def _resident_w_index(self, tile: fprop_arrays.TileIndex) -> tuple[Index, ...]:
        if self.config.weights == Weights.STATIONARY:
            return self._as_w_lies(0, 0, tile.group, tile.feature)
        return (0, 0, 0, 0)

    def _as_w_lies(self, tap: Index, k: Index, group: Index, feature: Index) -> tuple[Index, ...]:
        return (tap, feature, group, k) if self._features_lead else (tap, k, group, feature)
