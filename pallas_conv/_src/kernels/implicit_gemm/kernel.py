"""The implicit GEMM's kernel.

One warpgroup fetches boxes and weights. Two more take turns, so that one multiplies while the other
runs its epilogue. In float32 a fourth rounds each box as it arrives. All walk the same boxes and
taps, and count them to find their place in the rings.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import launch_with
from pallas_conv._src.blocks.loops import Index, ceil_divide, divide, minimum, nested, unravel
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Tile, round_up
from pallas_conv._src.blocks.sm90.accumulators import tf32_parts
from pallas_conv._src.blocks.sm90.convert import convert
from pallas_conv._src.blocks.sm90.gemm import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.sm90.output import Output, Piece, transposed_pieces
from pallas_conv._src.blocks.sm90.pipeline import Schedule, specialize
from pallas_conv._src.blocks.sm90.ring import RelayRing, Ring
from pallas_conv._src.blocks.sm90.stats import Stats, reduce_partials
from pallas_conv._src.blocks.sm90.window import Window
from pallas_conv._src.kernels.implicit_gemm.arrays import Arrays, Turn
from pallas_conv._src.kernels.implicit_gemm.tiles import (
    CONSUMERS,
    Config,
    accumulator_type,
    converters,
)
from pallas_conv._src.kernels.taps import Taps
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

_MAX_UNROLLED = 9  # taps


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
    arrays, grid = Arrays(problem, config), config.grid(problem)
    pixels, weights, output = arrays.pixels(x), arrays.weights(w), arrays.output(epilogue, operands)
    pixel_ring = (RelayRing if converters(problem) else Ring)(
        *[pixels.box] * len(weights), slots=config.pixel_slots, readers=CONSUMERS
    )
    weight_ring = Ring(
        *(part.box for part in weights),
        slots=config.weight_slots or 1,
        readers=CONSUMERS,
        together=not config.weight_slots,
    )
    phases = [taps.phases for taps in arrays.taps]
    stats = Stats.of(epilogue, (*phases, *grid), config.features, CONSUMERS)
    sums = (*grid, *phases, config.features)
    checksums = [jax.ShapeDtypeStruct(sums, jnp.float32)] * problem.spreads_nan
    results = launch_with(
        lambda *resources: _Kernel(arrays, *resources).run(),
        (pixels, weights, output, pixel_ring, weight_ring, stats, checksums),
        blocks=config.blocks(problem, cores),
        team=config.team(problem),
        warpgroups=CONSUMERS + converters(problem) + 1,
        name="implicit_gemm",
        interpret=interpret,
    )
    count = 1 + len(epilogue.saved)
    rest = [reduce_partials(results[count], problem.group_features)] if stats else results[count:]
    return *(y.reshape(problem.y_shape) for y in output.trim(results[:count])), *rest


class _Place(NamedTuple):
    """Positions in the ring of boxes and in the ring of weights."""

    box: Index
    tap: Index


@dataclasses.dataclass
class _Kernel:
    arrays: Arrays
    pixels: Window
    weights: list[Window]
    output: Output
    pixel_ring: Any
    weight_ring: Ring
    stats: Stats | None
    checksums: list[Any]

    def __post_init__(self) -> None:
        self.problem, self.config = self.arrays.problem, self.arrays.config
        self.schedule = Schedule(self.config.grid(self.problem))
        self.steps = pl.cdiv(self.problem.group_channels, self.config.depth)
        self.streams_weights = self.config.weight_slots > 0

    def run(self) -> None:
        def produce() -> None:
            if not self.streams_weights:
                self.weight_ring.fill(0, self.weights, self.schedule[0])
            end = self.walk(self.fetch)
            self.pixel_ring.drain(end.box)
            if self.streams_weights:
                self.weight_ring.drain(end.tap)

        def consume(consumer: Index) -> None:
            resident = None if self.streams_weights else self.weight_ring.wait(0)

            def take_or_skip(turn: Turn, first: _Place) -> None:
                pl.when(turn.consumer == consumer)(lambda: self.compute(turn, first, resident))

            self.walk(take_or_skip)

        def round_pixels() -> None:
            self.walk(self.round_boxes)

        specialize(produce, consume, round_pixels if converters(self.problem) else None)

    def walk(self, visit: Callable[[Turn, _Place], None]) -> _Place:
        """Visits each of this block's turns, with its first place in the rings."""
        shape = [taps.phases for taps in self.arrays.taps]

        def step(number: Index, first: _Place) -> _Place:
            tile, phase = divide(number, math.prod(shape))
            offsets = unravel(phase, shape)
            phases = list(map(Taps.phase, self.arrays.taps, offsets))
            turn = Turn(self.schedule[tile], offsets, phases, divide(number, CONSUMERS)[1])
            visit(turn, first)
            taps = self.steps * math.prod(phase.taps for phase in phases)
            return _Place(first.box + math.prod(self.boxes(turn)), first.tap + taps)

        start = _Place(jnp.int32(0), jnp.int32(0))
        return lax.fori_loop(0, self.schedule.count * math.prod(shape), step, start)

    def boxes(self, turn: Turn) -> list[Index]:
        """The loop over a turn's boxes: steps of channels, then each spatial axis."""
        axes = zip(turn.phases, self.arrays.halos, strict=True)
        return [self.steps, *(minimum(phase.taps, halo.period) for phase, halo in axes)]

    def served(self, turn: Turn, box: Sequence[Index]) -> list[Index]:
        """The loop over the taps that one box serves."""
        axes = zip(self.arrays.taps, self.arrays.halos, turn.phases, box[1:], strict=True)
        return [
            ceil_divide(phase.taps - first, halo.period) if halo.period < taps.most else 1
            for taps, halo, phase, first in axes
        ]

    def fetch(self, turn: Turn, first: _Place) -> None:
        def fetch_box(box: tuple[Index, ...], at: _Place) -> _Place:
            def fetch_tap(tap: tuple[Index, ...], position: Index) -> Index:
                self.weight_ring.fill(position, self.weights, (turn, box, tap), turn.consumer)
                return position + 1

            self.pixel_ring.fill(at.box, [self.pixels], (turn, box), turn.consumer)
            if not self.streams_weights:
                return _Place(at.box + 1, at.tap)
            return _Place(at.box + 1, nested(self.served(turn, box), fetch_tap, at.tap))

        nested(self.boxes(turn), fetch_box, first)

    def round_boxes(self, turn: Turn, first: _Place) -> None:
        @pl.loop(first.box, first.box + math.prod(self.boxes(turn)))
        def _(position: Index) -> None:
            rows = round_up(self.pixels.box.rows, SWIZZLE_ROWS)
            parts = [Matrix.of(tile).rows(0, rows) for tile in self.pixel_ring.intercept(position)]
            convert(lambda layout, x: tf32_parts(x, len(parts), layout), parts[:1], parts)
            self.pixel_ring.publish(position, turn.consumer)

    def compute(self, turn: Turn, first: _Place, resident: list[Tile] | None) -> None:
        config, (_, down, across) = self.config, self.arrays.halos
        count, box_width = config.pixels(self.problem), config.images * self.pixels.box.block[3]
        pitch = box_width if config.halo == 2 else SWIZZLE_ROWS
        rows, columns = config.product_shape(self.problem)
        sums = accumulator_type(self.problem)(rows, columns, self.problem.acc_dtype)
        depth = config.used_depth(self.problem)

        def release_before(at: _Place, ends_box: Any) -> None:
            @pl.when(at.tap > first.tap)
            def _() -> None:
                if self.streams_weights:
                    self.weight_ring.release(at.tap - 1)
                pl.when(ends_box)(lambda: self.pixel_ring.release(at.box - 1))

        def multiply_box(box: Sequence[Index], carry: tuple[Any, _Place]) -> tuple[Any, _Place]:
            state, at = carry
            pixels = self.pixel_ring.wait(at.box, turn.consumer)

            def multiply_tap(tap: Sequence[Index], carry: tuple[Any, Index]) -> tuple[Any, Index]:
                state, position = carry
                weights = resident or self.weight_ring.wait(position, turn.consumer)
                offset = tap[1] * down.shift * box_width + tap[2] * across.shift * config.images
                a = [self.arrays.weight_matrix(part, turn, box, tap) for part in weights]
                b = [
                    Matrix.of(part).rows(offset, count, pitch).columns(0, depth) for part in pixels
                ]
                a, b = (b, a) if config.swapped else (a, b)
                state = sums.add(state, a, [matrix.T for matrix in b])
                release_before(_Place(at.box, position), position == at.tap)  # that product is done
                return state, position + 1

            def multiply_taps(outer: Sequence[Index], carry: tuple[Any, Index]) -> Any:
                for inner in np.ndindex(*unrolled):
                    carry = multiply_tap([a + b for a, b in zip(outer, inner, strict=True)], carry)
                return sums.pause(carry[0]), carry[1]

            served: Any = self.served(turn, box)
            short = all(isinstance(n, int) for n in served) and math.prod(served) <= _MAX_UNROLLED
            looped, unrolled = ([1] * 3, served) if sums.pauses and short else (served, [1] * 3)
            state, position = nested(looped, multiply_taps, (state, at.tap), rolled=False)
            return state, _Place(at.box + 1, position)

        self.output.prefetch((turn, 0), turn.consumer)
        state, end = nested(self.boxes(turn), multiply_box, (sums.start(), first))
        result = sums.result(state)
        release_before(end, True)
        self.finish(turn, result)

    def finish(self, turn: Turn, sums: jax.Array) -> None:
        for checksums in self.checksums:
            checksums[*turn.tile, *turn.offsets] = sums.sum(axis=1)
        width = round_up(math.prod(self.config.band[:-1]), SWIZZLE_ROWS)
        place = MATRIX_LAYOUT, int(self.config.swapped)  # of the features
        terms: Sequence[jax.Array] = ()
        for band in range(self.config.stores):
            if band:
                self.output.prefetch((turn, band), turn.consumer)
            pieces: Iterable[Piece] = [(sums, Matrix.of)]
            if not self.config.swapped:
                pieces = transposed_pieces(sums[:, band * width : (band + 1) * width])
            terms = self.output.store((turn, band), turn.consumer, pieces, *place, terms)
        if self.stats:
            self.stats.store((*turn.offsets, *turn.tile), turn.consumer, terms, *place)
