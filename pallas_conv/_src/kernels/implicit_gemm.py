"""Implicit GEMM: a convolution as a sum of 1×1 convolutions over shifted windows, on tensor cores.

A tile is `features × pixels`: the weights are wgmma's left operand, whose height comes in steps of
64, and the pixels its right, whose width comes in steps of 8 and so fits any image. The pixels are
a box of the unpadded input. With a halo, one box serves several taps, each at its own offset.

One warpgroup fetches boxes and weights. Two more take tiles in turn, so that one multiplies while
the other runs its epilogue.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import output as outputs
from pallas_conv._src.blocks import tma
from pallas_conv._src.blocks.gemm import MATRIX_LAYOUT, Matrix, accumulator, gemm, gemm_result
from pallas_conv._src.blocks.launch import BUFFER_BYTES, launch
from pallas_conv._src.blocks.loops import Index, ceil_divide, divide, least, nested, unravel
from pallas_conv._src.blocks.output import Output, Piece
from pallas_conv._src.blocks.pipeline import Schedule, specialize
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, round_up
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.kernels import rewrite, tiling
from pallas_conv._src.kernels.taps import Phase, Taps, taps_of
from pallas_conv._src.problem import Problem

LONE_AXIS = 1  # a signal runs down the rows, where a halo is free
# Arrays are (image, plane, row, column, group, channel). In shared memory rows go outermost and
# columns next, so that moving by a tap is one offset for the whole box.
ORDER = (1, 2, 3, 0, 4, 5)
_CONSUMERS = 2
_MOST_PIXELS = {64: 256, 128: 200}  # by a tile's features: wgmma's limit, then the registers'
_PIECE_PIXELS = 32
_OUTPUT_SWIZZLE = 128


@dataclasses.dataclass(frozen=True)
class Halo:
    """How the taps of one axis share boxes: box `b` serves taps `b`, `b + period`, and so on."""

    period: int
    shift: int  # from one of those taps to the next, in the box

    @classmethod
    def of(cls, taps: Taps, shared: bool) -> "Halo":
        common = math.gcd(taps.stride, taps.dilation)
        period = min(taps.stride // common, taps.most) if shared else taps.most
        return cls(period, taps.dilation // common)


@dataclasses.dataclass(frozen=True)
class Config:
    features: int  # of a tile: 64 or 128
    images: int
    rows: int
    columns: int
    depth: int  # input channels in one step: 32, 64 or 128 bytes of them
    halo: (
        int  # a box serves one tap (0), a column of taps (1) or, if images × columns is 8, all (2)
    )
    pixel_slots: int = 2
    weight_slots: int = 2

    @property
    def pixels(self) -> int:
        return round_up(self.images * self.rows * self.columns, SWIZZLE_ROWS)

    @property
    def output_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, 1, self.features)

    def grid(self, problem: Problem) -> tuple[int, ...]:
        spatial = (taps_of(axis).outputs for axis in problem.axes)
        sizes = (problem.batch, *spatial, problem.groups, problem.group_features)
        return tuple(map(pl.cdiv, sizes, self.output_block))

    def halos(self, problem: Problem) -> list[Halo]:
        return [Halo.of(taps_of(axis), 0 < i <= self.halo) for i, axis in enumerate(problem.axes)]

    def input_block(self, problem: Problem) -> tuple[int, ...]:
        spatial = (
            size + (taps_of(axis).most - 1) // halo.period * halo.shift
            for size, axis, halo in zip(
                self.output_block[1:4], problem.axes, self.halos(problem), strict=True
            )
        )
        return (self.images, *spatial, 1, self.depth)

    def stages(self, problem: Problem) -> tuple[int, int]:
        """The boxes and the taps of one tile, summed over its phases."""
        boxes = taps = pl.cdiv(problem.group_channels, self.depth)
        for axis, halo in zip(problem.axes, self.halos(problem), strict=True):
            boxes *= sum(min(count, halo.period) for count in taps_of(axis).counts)
            taps *= sum(taps_of(axis).counts)
        return boxes, taps


def why_not(problem: Problem) -> str | None:
    if problem.exact_float32:
        return "tensor cores multiply float32 as TF32, which this precision rules out"
    return None


def prepare(problem: Problem) -> rewrite.Rewrite:
    forward = rewrite.as_forward(problem).then(rewrite.fold_thin_input)
    return forward.then(rewrite.note_alignment, problem.groups)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    itemsize = problem.dtype.itemsize
    depth = tiling.row_bytes(problem.group_channels * itemsize) // itemsize
    _, rows, columns = map(taps_of, problem.axes)
    for features in (64, 128)[: 1 + (problem.group_features > 64)]:
        for shape in _shapes(problem.batch, rows.outputs, columns.outputs, _MOST_PIXELS[features]):
            images, _, width = shape
            halos = [0] + [1] * (rows.most > 1)
            halos += [2] * (columns.most > 1 and images * width == SWIZZLE_ROWS)
            for halo in halos:
                yield from _with_slots(problem, epilogue, Config(features, *shape, depth, halo))


def _shapes(batch: int, height: int, width: int, most: int) -> Iterator[tuple[int, int, int]]:
    narrow = [size for size in tiling.powers_of_two(SWIZZLE_ROWS) if size < 2 * width]
    for columns in sorted({*narrow, *tiling.even_sizes(width, (16, 24, 32, 48, 64))}):
        filling = [most // (columns * height), most // (columns * height * 2)]
        counts = {*tiling.even_sizes(batch, [1, 2, 4, *filling]), pl.cdiv(SWIZZLE_ROWS, columns)}
        for images in sorted(count for count in counts if count < 2 * batch):
            limits = [pixels // (images * columns) for pixels in (most, 192, 160, 128, 64, 32, 16)]
            for rows in tiling.even_sizes(height, limits):
                yield images, rows, columns


def _with_slots(problem: Problem, epilogue: Epilogue, config: Config) -> Iterator[Config]:
    """The config with the deepest rings that fit, if any do."""
    block, dtype = config.input_block(problem), problem.dtype
    if max(block) > tma.MAX_EXTENT:
        return
    pixels = Box(block, ORDER, dtype, config.depth * dtype.itemsize)
    weights = Box((config.features, config.depth), (0, 1), dtype, pixels.swizzle)
    staging = Box(config.output_block, ORDER, problem.out_dtype, _OUTPUT_SWIZZLE)
    room = BUFFER_BYTES - outputs.shared_bytes(staging, epilogue, _CONSUMERS)
    boxes, taps = config.stages(problem)
    for weight_slots in (12, 8, 6, 5, 4, 3, 2):
        pixel_slots = max(2, pl.cdiv(weight_slots * boxes, max(taps, 1)))
        if pixels.buffer_bytes(pixel_slots) + weights.buffer_bytes(weight_slots) <= room:
            yield dataclasses.replace(config, pixel_slots=pixel_slots, weight_slots=weight_slots)
            return


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    boxes, taps = config.stages(problem)
    phases = math.prod(taps_of(axis).phases for axis in problem.axes)
    row_bytes = config.depth * problem.dtype.itemsize
    # An instruction takes a cycle for two pixels, unless reading its operands takes longer.
    instruction = max(config.pixels / 2, 20 + config.pixels / 3.4)
    tap = max(config.features // 64 * row_bytes // 32 * instruction, 200)
    tap = max(tap, tiling.LATENCY_CYCLES / (config.weight_slots - 1))
    rows = boxes * math.prod(config.input_block(problem)[:-1]) + taps * config.features
    fetch = rows * max(row_bytes, 64) / tiling.L2_BYTES_PER_CYCLE
    finish = 600 + config.features * config.pixels / 64 * tiling.epilogue_instructions(epilogue)
    tile = tiling.soft_max(taps * tap, fetch, (taps * tap + phases * finish) / _CONSUMERS)
    waves = pl.cdiv(math.prod(config.grid(problem)), cores)
    return tiling.soft_max(waves * tile, tiling.memory_cycles(problem, epilogue)) + finish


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
) -> tuple[jax.Array, ...]:
    kernel, groups = _Kernel(problem, config), problem.groups
    pixels = kernel.input_window(align_channels(by_group(x, groups)))
    weights = kernel.weight_window(by_group(w, groups))
    output = Output(
        jax.ShapeDtypeStruct(
            (*problem.y_shape[:-1], groups, problem.group_features), problem.out_dtype
        ),
        kernel.output_spec(),
        epilogue,
        [by_group(operand, groups) for operand in operands],
        consumers=_CONSUMERS,
        step=(1, *(taps.phases for taps in kernel.taps), 1, 1),
        order=ORDER,
        swizzle=_OUTPUT_SWIZZLE,
    )
    results = launch(
        kernel.run,
        pixels,
        weights,
        output,
        Ring(pixels.box, slots=config.pixel_slots, readers=_CONSUMERS),
        Ring(weights.box, slots=config.weight_slots, readers=_CONSUMERS),
        blocks=min(cores, math.prod(config.grid(problem))),
        warpgroups=_CONSUMERS + 1,
        name="implicit_gemm",
        interpret=interpret,
    )
    return tuple(result.reshape(problem.y_shape) for result in output.trim(results))


def by_group(array: jax.Array, groups: int) -> jax.Array:
    return array.reshape(*array.shape[:-1], min(groups, array.shape[-1]), -1)


class _Place(NamedTuple):
    """Positions in the ring of boxes and in the ring of weights."""

    box: Index
    tap: Index


class _Turn(NamedTuple):
    """One phase of one tile, which one consumer computes."""

    tile: tuple[Index, ...]
    offsets: tuple[Index, ...]  # of the phase's first output, along each axis
    phases: list[Phase]
    consumer: Index


class _Kernel:
    """Both sides walk the same boxes and taps, and count them to find their place in the rings."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config = problem, config
        self.taps, self.halos = [taps_of(axis) for axis in problem.axes], config.halos(problem)
        self.steps = pl.cdiv(problem.group_channels, config.depth)
        self.schedule = Schedule(config.grid(problem))
        # wgmma transposes only 16-bit operands, and a gradient's weights lie transposed already.
        self.features_lead = problem.mirrored or problem.dtype == jnp.float32

    def run(
        self, pixels: Window, weights: Window, output: Output, pixel_ring: Ring, weight_ring: Ring
    ) -> None:
        self.pixels, self.weights, self.output = pixels, weights, output
        self.pixel_ring, self.weight_ring = pixel_ring, weight_ring
        turns = self.schedule.count * math.prod(taps.phases for taps in self.taps)
        start = _Place(jnp.int32(0), jnp.int32(0))

        def produce() -> None:
            end = lax.fori_loop(0, turns, lambda i, at: self.fetch(self.turn(i), at), start)
            pixel_ring.drain(end.box)
            weight_ring.drain(end.tap)

        def consume(consumer: Index) -> None:
            def take_or_skip(number: Index, first: _Place) -> _Place:
                turn = self.turn(number)
                pl.when(turn.consumer == consumer)(lambda: self.compute(turn, first))
                taps = self.steps * math.prod(phase.taps for phase in turn.phases)
                return _Place(first.box + math.prod(self.boxes(turn)), first.tap + taps)

            lax.fori_loop(0, turns, take_or_skip, start)

        specialize(produce, consume)

    def turn(self, number: Index) -> _Turn:
        shape = [taps.phases for taps in self.taps]
        tile, phase = divide(number, math.prod(shape))
        offsets = unravel(phase, shape)
        phases = list(map(Taps.phase, self.taps, offsets))
        return _Turn(self.schedule[tile], offsets, phases, divide(number, _CONSUMERS)[1])

    def boxes(self, turn: _Turn) -> list[Index]:
        """The loop over a turn's boxes: steps of channels, then each spatial axis."""
        axes = zip(turn.phases, self.halos, strict=True)
        return [self.steps, *(least(phase.taps, halo.period) for phase, halo in axes)]

    def served(self, turn: _Turn, box: Sequence[Index]) -> list[Index]:
        """The loop over the taps that one box serves."""
        return [
            ceil_divide(phase.taps - first, halo.period) if halo.period < taps.most else 1
            for taps, halo, phase, first in zip(
                self.taps, self.halos, turn.phases, box[1:], strict=True
            )
        ]

    def fetch(self, turn: _Turn, first: _Place) -> _Place:
        def fetch_box(box: tuple[Index, ...], at: _Place) -> _Place:
            def fetch_tap(tap: tuple[Index, ...], position: Index) -> Index:
                self.weight_ring.fill(position, [self.weights], (turn, box, tap), turn.consumer)
                return position + 1

            self.pixel_ring.fill(at.box, [self.pixels], (turn, box), turn.consumer)
            return _Place(at.box + 1, nested(self.served(turn, box), fetch_tap, at.tap))

        return nested(self.boxes(turn), fetch_box, first)

    def compute(self, turn: _Turn, first: _Place) -> None:
        config, (_, down, across) = self.config, self.halos
        box_width = config.images * self.pixels.box.block[3]
        pitch = box_width if config.halo == 2 else SWIZZLE_ROWS

        def multiply_box(box: Sequence[Index], carry: tuple[jax.Array, _Place]) -> Any:
            acc, at = carry
            pixels = Matrix.of(*self.pixel_ring.wait(at.box, turn.consumer))

            def multiply_tap(tap: Sequence[Index], carry: tuple[jax.Array, Index]) -> Any:
                acc, position = carry
                weights = Matrix.of(*self.weight_ring.wait(position, turn.consumer))
                offset = tap[1] * down.shift * box_width + tap[2] * across.shift * config.images
                window = pixels.rows(offset, config.pixels, pitch)
                acc = gemm(acc, weights if self.features_lead else weights.T, window.T)

                @pl.when(position > first.tap)
                def _() -> None:  # the product before this one is done, so its operands are free
                    self.weight_ring.release(position - 1)
                    pl.when(position == at.tap)(lambda: self.pixel_ring.release(at.box - 1))

                return acc, position + 1

            acc, position = nested(self.served(turn, box), multiply_tap, (acc, at.tap))
            return acc, _Place(at.box + 1, position)

        self.output.prefetch((turn,), turn.consumer)
        acc = accumulator(config.features, config.pixels)
        acc, end = nested(self.boxes(turn), multiply_box, (acc, first))
        sums = gemm_result(acc)

        @pl.when(end.tap > first.tap)
        def _() -> None:
            self.pixel_ring.release(end.box - 1)
            self.weight_ring.release(end.tap - 1)

        self.output.store((turn,), turn.consumer, _pieces(sums), MATRIX_LAYOUT, feature_axis=0)

    def input_window(self, x: jax.Array) -> Window:
        config = self.config
        images, *extents, _, depth = config.input_block(self.problem)

        def index_map(turn: _Turn, box: Sequence[Index]) -> tuple[Index, ...]:
            starts = (
                turn.phases[i].origin
                + turn.tile[1 + i] * config.output_block[1 + i] * taps.stride
                + box[1 + i] * taps.dilation
                for i, taps in enumerate(self.taps)
            )
            return (turn.tile[0], *starts, turn.tile[4], box[0])

        spatial = (pl.Element(n, (t.low, 0)) for n, t in zip(extents, self.taps, strict=True))
        return Window(
            x,
            pl.BlockSpec((images, *spatial, None, depth), index_map),
            step=(1, *(taps.stride for taps in self.taps), 1, 1),
            order=ORDER,
            swizzle=depth * x.dtype.itemsize,
        )

    def weight_window(self, w: jax.Array) -> Window:
        config, mirrored = self.config, self.problem.mirrored

        def index_map(turn: _Turn, box: Sequence[Index], tap: Sequence[Index]) -> Sequence[Index]:
            taps = [
                phase.first + (box[1 + i] + tap[i] * self.halos[i].period) * self.taps[i].spacing
                for i, phase in enumerate(turn.phases)
            ]
            taps = [w.shape[i] - 1 - t for i, t in enumerate(taps)] if mirrored else taps
            return [*taps, *oriented((box[0], *turn.tile[-2:]))]

        def oriented[T](axes: Sequence[T]) -> Sequence[T]:
            return axes[::-1] if self.features_lead else axes

        block = oriented((config.depth, 1, config.features))
        return Window(
            align_channels(w.swapaxes(-3, -1) if self.features_lead and not mirrored else w),
            pl.BlockSpec((None, None, None, *block), index_map),
            swizzle=tiling.row_bytes(block[-1] * w.dtype.itemsize),
        )

    def output_spec(self) -> pl.BlockSpec:
        images, *extents, _, features = self.config.output_block

        def index_map(turn: _Turn) -> tuple[Index, ...]:
            starts = (
                turn.offsets[i] + turn.tile[1 + i] * extents[i] * taps.phases
                for i, taps in enumerate(self.taps)
            )
            return (turn.tile[0], *starts, *turn.tile[4:])

        return pl.BlockSpec((images, *map(pl.Element, extents), None, features), index_map)


def _pieces(sums: jax.Array) -> Iterator[Piece]:
    def piece(first: int) -> Piece:
        part = sums[:, first : first + _PIECE_PIXELS]
        return part, lambda tile: Matrix.of(tile).rows(first, part.shape[1]).T

    return map(piece, range(0, sums.shape[1], _PIECE_PIXELS))
