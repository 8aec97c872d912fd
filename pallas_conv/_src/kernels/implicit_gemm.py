"""Implicit GEMM: a convolution as a sum of 1×1 convolutions over shifted windows, on tensor cores.

A tile is `features × pixels`: the weights are wgmma's left operand, whose height comes in steps of
64, and the pixels its right, whose width comes in steps of 8 and so fits any image. The pixels are
a box of the unpadded input. With a halo, one box serves several taps, each at its own offset.

One warpgroup fetches boxes and weights. Two more take tiles in turn, so that one multiplies while
the other runs its epilogue.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.gemm import MATRIX_LAYOUT, Matrix, accumulator, gemm, gemm_result
from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.pipeline import Schedule, specialize, unravel
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Index, round_up
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.blocks.output import Output, Piece
from pallas_conv._src.problem import Axis, Problem

CONSUMERS = 2
OUTPUT_SWIZZLE = 128
# Arrays are (image, plane, row, column, group, channel). Rows go outermost in shared memory, so
# that moving down by a tap is one offset for the whole box.
ORDER = (2, 0, 1, 3, 4, 5)
_PIECE_PIXELS = 64


@dataclasses.dataclass(frozen=True)
class Config:
    features: int  # of a tile: 64 or 128
    images: int
    rows: int
    columns: int
    depth: int  # input channels in one step: 32, 64 or 128 bytes of them
    halo: int  # one box serves a single tap (0), a column of taps (1) or, 8 columns wide, all (2)
    pixel_slots: int = 2
    weight_slots: int = 2

    @property
    def pixels(self) -> int:
        return round_up(self.images * self.rows * self.columns, SWIZZLE_ROWS)

    def grid(self, problem: Problem) -> tuple[int, ...]:
        planes, rows, columns = (axis.outputs for axis in problem.axes)
        sizes = (problem.batch, planes, rows, columns, problem.groups, problem.group_features)
        return tuple(map(pl.cdiv, sizes, self.output_block))

    @property
    def output_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, 1, self.features)

    def input_block(self, problem: Problem) -> tuple[int, ...]:
        rows, columns = (phases(axis)[0] for axis in problem.axes[1:])
        below = (rows.count - 1) * rows.shift if self.halo >= 1 else 0
        beside = (columns.count - 1) * columns.shift if self.halo == 2 else 0
        return (self.images, 1, self.rows + below, self.columns + beside, 1, self.depth)


@dataclasses.dataclass(frozen=True)
class Phase:
    """The taps of one axis that read the same subsampling of a strided input."""

    first: int
    spacing: int  # from one of these taps to the next, in the filter
    shift: int  # and in the subsampled input
    count: int


def phases(axis: Axis) -> list[Phase]:
    """The first has the most taps."""
    common = math.gcd(axis.stride, axis.dilation)
    spacing, shift = axis.stride // common, axis.dilation // common
    return [
        Phase(first, spacing, shift, pl.cdiv(axis.taps - first, spacing))
        for first in range(min(spacing, axis.taps))
    ]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The part of a tile's sum that comes from one phase of the rows and one of the columns."""

    rows: Phase
    columns: Phase
    boxes: tuple[int, ...]  # the loop over boxes: channel steps, then taps of each axis
    taps: tuple[int, ...]  # the loop inside a box: taps of the rows and of the columns


def sweeps(problem: Problem, config: Config) -> Iterator[Sweep]:
    planes, *others = problem.axes
    steps = pl.cdiv(problem.group_channels, config.depth)
    for rows, columns in itertools.product(*map(phases, others)):
        taps = (rows.count if config.halo >= 1 else 1, columns.count if config.halo == 2 else 1)
        boxes = (steps, planes.taps, rows.count // taps[0], columns.count // taps[1])
        yield Sweep(rows, columns, boxes, taps)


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
    def by_group(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:-1], min(problem.groups, array.shape[-1]), -1)

    x = align_channels(by_group(x))
    inputs = [_input_window(problem, config, x, sweep) for sweep in sweeps(problem, config)]
    weights = _weight_window(config, by_group(w))
    shape = (*problem.y_shape[:-1], problem.groups, problem.group_features)
    output = Output(
        jax.ShapeDtypeStruct(shape, problem.out_dtype),
        pl.BlockSpec(config.output_block, lambda *tile: tile),
        epilogue,
        [by_group(operand) for operand in operands],
        consumers=CONSUMERS,
        order=ORDER,
        swizzle=OUTPUT_SWIZZLE,
    )
    pixel_ring = Ring(inputs[0].box, slots=config.pixel_slots, readers=CONSUMERS)
    weight_ring = Ring(weights.box, slots=config.weight_slots, readers=CONSUMERS)
    (y,) = launch(
        lambda *resources: _Kernel(problem, config, *resources).run(),
        inputs,
        weights,
        output,
        pixel_ring,
        weight_ring,
        blocks=min(cores, math.prod(config.grid(problem))),
        warpgroups=CONSUMERS + 1,
        name="implicit_gemm",
        interpret=interpret,
    )
    return y[..., : problem.group_features].reshape(problem.y_shape)


def _input_window(problem: Problem, config: Config, x: jax.Array, sweep: Sweep) -> Window:
    planes, rows, columns = problem.axes
    block = config.input_block(problem)

    def index_map(tile: Sequence[Index], step: Index, *taps: Index) -> tuple[Index, ...]:
        image, plane, row, column, group, _ = tile
        return (
            image,
            plane * planes.stride + taps[0] * planes.dilation,
            row * config.rows + taps[1] * sweep.rows.shift,
            column * config.columns + taps[2] * sweep.columns.shift,
            group,
            step,
        )

    lows = (
        planes.low,
        rows.low - sweep.rows.first * rows.dilation,
        columns.low - sweep.columns.first * columns.dilation,
    )
    spatial = (pl.Element(size, (low, 0)) for size, low in zip(block[1:4], lows, strict=True))
    return Window(
        x,
        pl.BlockSpec((config.images, *spatial, None, config.depth), index_map),
        step=(1, 1, rows.stride, columns.stride, 1, 1),
        order=ORDER,
        swizzle=config.depth * x.dtype.itemsize,
    )


def _weight_window(config: Config, w: jax.Array) -> Window:
    if w.dtype == jnp.float32:  # wgmma transposes only 16-bit operands
        w = jnp.moveaxis(w, 3, -1)
        spec = pl.BlockSpec(
            (None, None, None, None, config.features, config.depth),
            lambda tile, step, *taps: (*taps, *tile[-2:], step),
        )
    else:
        spec = pl.BlockSpec(
            (None, None, None, config.depth, None, config.features),
            lambda tile, step, *taps: (*taps, step, *tile[-2:]),
        )
    return Window(align_channels(w), spec, swizzle=config.depth * w.dtype.itemsize)


class _Kernel:
    """Both sides walk the same boxes and taps, and count them to find their place in the rings."""

    def __init__(
        self,
        problem: Problem,
        config: Config,
        inputs: list[Window],
        weights: Window,
        output: Output,
        pixel_ring: Ring,
        weight_ring: Ring,
    ) -> None:
        self.config, self.inputs, self.weights, self.output = config, inputs, weights, output
        self.pixel_ring, self.weight_ring = pixel_ring, weight_ring
        self.schedule = Schedule(config.grid(problem))
        self.sweeps = list(sweeps(problem, config))
        self.boxes_per_tile = sum(math.prod(s.boxes) for s in self.sweeps)
        self.taps_per_tile = sum(math.prod(s.boxes + s.taps) for s in self.sweeps)

    def run(self) -> None:
        def produce() -> None:
            pl.loop(0, self.schedule.count)(self.fetch_tile)
            self.pixel_ring.drain(self.schedule.count * self.boxes_per_tile)
            self.weight_ring.drain(self.schedule.count * self.taps_per_tile)

        def consume(consumer: Index) -> None:
            pl.loop(consumer, self.schedule.count, step=CONSUMERS)(self.compute_tile)

        specialize(produce, consume)

    def walk(self, turn: Index) -> Iterator[tuple[Sweep, Index, Index]]:
        """Each sweep of a tile, with the ring positions of its first box and its first tap."""
        box, tap = turn * self.boxes_per_tile, turn * self.taps_per_tile
        for sweep in self.sweeps:
            yield sweep, box, tap
            box, tap = box + math.prod(sweep.boxes), tap + math.prod(sweep.boxes + sweep.taps)

    def fetch_tile(self, turn: Index) -> None:
        for window, place in zip(self.inputs, self.walk(turn), strict=True):
            self.fetch_sweep(turn, window, *place)

    def fetch_sweep(
        self, turn: Index, window: Window, sweep: Sweep, first_box: Index, first_tap: Index
    ) -> None:
        tile, consumer, taps = self.schedule[turn], turn % CONSUMERS, math.prod(sweep.taps)

        @pl.loop(0, math.prod(sweep.boxes))
        def _(box: Index) -> None:
            step, plane, row, column = unravel(box, sweep.boxes)
            self.pixel_ring.fill(first_box + box, [window], (tile, step, plane, row, column), consumer)

            @pl.loop(0, taps)
            def _(tap: Index) -> None:
                down, across = unravel(tap, sweep.taps)
                tap_row = sweep.rows.first + (row + down) * sweep.rows.spacing
                tap_column = sweep.columns.first + (column + across) * sweep.columns.spacing
                index = (tile, step, plane, tap_row, tap_column)
                self.weight_ring.fill(first_tap + box * taps + tap, [self.weights], index, consumer)

    def compute_tile(self, turn: Index) -> None:
        tile, consumer = self.schedule[turn], turn % CONSUMERS
        self.output.prefetch(tile, consumer)
        acc = accumulator(self.config.features, self.config.pixels)
        for place in self.walk(turn):
            acc = self.multiply_sweep(acc, turn, *place)
        sums = gemm_result(acc)
        self.pixel_ring.release((turn + 1) * self.boxes_per_tile - 1)
        self.weight_ring.release((turn + 1) * self.taps_per_tile - 1)
        self.output.store(tile, consumer, _pieces(sums), MATRIX_LAYOUT, feature_axis=0)

    def multiply_sweep(
        self, acc: jax.Array, turn: Index, sweep: Sweep, first_box: Index, first_tap: Index
    ) -> jax.Array:
        config, consumer, taps = self.config, turn % CONSUMERS, math.prod(sweep.taps)
        box_columns = self.inputs[0].box.block[3]
        pitch = box_columns if config.halo == 2 else SWIZZLE_ROWS

        def multiply_box(box: Index, acc: jax.Array) -> jax.Array:
            pixels = Matrix.of(*self.pixel_ring.wait(first_box + box, consumer))

            def multiply_tap(tap: Index, acc: jax.Array) -> jax.Array:
                position = first_tap + box * taps + tap
                weights = Matrix.of(*self.weight_ring.wait(position, consumer))
                weights = weights if self.weights.box.dtype == jnp.float32 else weights.T
                down, across = unravel(tap, sweep.taps)
                offset = down * sweep.rows.shift * config.images * box_columns
                offset += across * sweep.columns.shift
                acc = gemm(acc, weights, pixels.rows(offset, config.pixels, pitch).T)

                @pl.when(position > turn * self.taps_per_tile)
                def _() -> None:  # the product before this one is done, so its operands are free
                    self.weight_ring.release(position - 1)
                    pl.when(tap == 0)(lambda: self.pixel_ring.release(first_box + box - 1))

                return acc

            return lax.fori_loop(0, taps, multiply_tap, acc)

        return lax.fori_loop(0, math.prod(sweep.boxes), multiply_box, acc)


def _pieces(sums: jax.Array) -> Iterator[Piece]:
    def piece(first: int) -> Piece:
        part = sums[:, first : first + _PIECE_PIXELS]
        return part, lambda tile: Matrix.of(tile).rows(first, part.shape[1]).T

    return map(piece, range(0, sums.shape[1], _PIECE_PIXELS))
