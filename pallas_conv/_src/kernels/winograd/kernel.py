"""The fused Winograd kernel.

One warpgroup fetches weights. A second fetches boxes of even and of odd inputs, and turns them into
each product's operand. The consumers multiply that by their own features. They pass over a tile's
boxes twice: for the two products that both outputs share, and then for each output's own.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import winograd
from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.loops import Index, divide, nested, repeat, unravel, where
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Layout, Tile, round_up
from pallas_conv._src.blocks.sm90.accumulators import tf32_parts
from pallas_conv._src.blocks.sm90.convert import convert
from pallas_conv._src.blocks.sm90.gemm import (
    MATRIX_LAYOUT,
    Matrix,
    accumulator,
    as_accumulator,
    gemm,
    gemm_result,
)
from pallas_conv._src.blocks.sm90.output import Output, transposed_pieces
from pallas_conv._src.blocks.sm90.pipeline import Schedule, specialize
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels.rewrite import by_group
from pallas_conv._src.kernels.winograd.tiles import FEATURES, Config
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.standalone.winograd_weights import transform_weights

_PASSES = ((1, 2), (0, 3))  # the products of each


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
    arrays, consumers = _Arrays(problem, config), config.consumers
    x = align_channels(by_group(x, problem.groups))
    inputs = [arrays.inputs(x, parity) for parity in range(2)]
    weights, output = arrays.weights(w, cores, interpret), arrays.output(epilogue, operands)
    shared = functools.partial(Ring, readers=consumers, together=True)
    results = launch(
        lambda *resources: _Kernel(problem, config, *resources).run(),
        *(inputs, weights, output),
        Ring(*(window.box for window in inputs), slots=config.input_slots),
        shared(config.operand_box(problem), slots=config.operand_slots),
        shared(weights.box, slots=config.weight_slots),
        blocks=min(cores, math.prod(config.grid(problem))),
        warpgroups=consumers + 2,
        name="winograd",
        interpret=interpret,
    )
    return tuple(result.reshape(problem.y_shape) for result in output.trim(results))


@dataclasses.dataclass
class _Kernel:
    problem: Problem
    config: Config
    inputs: list[Window]
    weights: Window
    output: Output
    input_ring: Ring
    operand_ring: Ring
    weight_ring: Ring

    def __post_init__(self) -> None:
        self.schedule = Schedule(self.config.grid(self.problem))
        self.boxes, self.served = self.config.boxes(self.problem), self.config.served(self.problem)
        self.per_pass = math.prod(self.boxes)
        self.line = self.config.box_width(self.problem) * self.config.images  # pixels in one pair

    def run(self) -> None:
        def consume(consumer: Index) -> None:
            pl.loop(0, self.schedule.count)(functools.partial(self.compute, consumer))

        specialize(self.fetch_weights, consume, self.transform_inputs)

    def locate(self, number: Index) -> tuple[Any, Index, Any]:
        """The tile, the pass and the box that a block's box `number` is."""
        passes, box = divide(number, self.per_pass)
        turn, second = divide(passes, len(_PASSES))
        return self.schedule[turn], second, unravel(box, self.boxes)

    def fetch_weights(self) -> None:
        count = self.schedule.count * len(_PASSES) * self.per_pass

        @pl.loop(0, count)
        def _(number: Index) -> None:
            tile, second, box = self.locate(number)

            def fetch(index: Sequence[Index], position: Index) -> Index:
                which, tap = index
                product = where(second == 0, 1 + which, 3 * which)
                self.weight_ring.fill(position, [self.weights], (tile, box, product, tap))
                return position + 1

            nested((2, self.served), fetch, number * 2 * self.served)

        self.weight_ring.drain(count * 2 * self.served)

    def transform_inputs(self) -> None:
        count = self.schedule.count * len(_PASSES) * self.per_pass

        def fetch(number: Index) -> None:
            tile, _, box = self.locate(number)
            pl.when(number < count)(lambda: self.input_ring.fill(number, self.inputs, (tile, box)))

        repeat(self.config.input_slots, fetch)

        @pl.loop(0, count)
        def _(number: Index) -> None:
            parities = self.input_ring.wait(number)
            for i, products in enumerate(_PASSES):

                @pl.when(self.locate(number)[1] == i)
                def _() -> None:
                    # The first pass's products read the same inputs, which then serve both.
                    groups = [products] if i == 0 else [products[:1], products[1:]]
                    for which, group in enumerate(groups):
                        self.transform(parities, group, 2 * number + which)

            self.input_ring.release(number)
            fetch(number + self.config.input_slots)

        self.input_ring.drain(count)
        self.operand_ring.drain(2 * count)

    def transform(self, parities: list[Tile], products: Sequence[int], first: Index) -> None:
        """Makes the operands of products that read the same two inputs."""
        inputs = winograd.INPUTS[products[0]][::2]

        def operands(layout: Layout, *tiles: jax.Array) -> list[jax.Array]:
            d = dict(zip(inputs, tiles, strict=True))
            pairs = ((i, *winograd.INPUTS[i][::2]) for i in products)
            values = [winograd.transform_input(i, d[a], d[b]) for i, a, b in pairs]
            return [tf32_parts(v, 1, layout)[0] if v.dtype == jnp.float32 else v for v in values]

        positions = [first + i for i in range(len(products))]
        targets = [Matrix.of(*self.operand_ring.reserve(position)) for position in positions]
        rows = targets[0].shape[0]
        sources = [Matrix.of(parities[i % 2]).rows(i // 2 * self.line, rows) for i in inputs]
        convert(operands, sources, targets)
        for position in positions:
            self.operand_ring.publish(position)

    def compute(self, consumer: Index, turn: Index) -> None:
        config, tile = self.config, self.schedule[turn]
        self.output.prefetch((tile, consumer, 0, 0), consumer)
        zeros = [accumulator(FEATURES, config.pixels) for _ in range(2)]
        shared = winograd.transform_output(*self.multiply(consumer, 2 * turn, zeros))
        outputs = self.multiply(consumer, 2 * turn + 1, list(map(as_accumulator, shared)))
        width = round_up(math.prod(config.band[:-1]), SWIZZLE_ROWS)
        for parity, sums in enumerate(outputs):
            for band in range(config.stores):
                index = (tile, consumer, parity, band)
                if parity or band:
                    self.output.prefetch(index, consumer)
                pieces = transposed_pieces(sums[:, band * width : (band + 1) * width])
                self.output.store(index, consumer, pieces, MATRIX_LAYOUT, feature_axis=0)

    def multiply(self, consumer: Index, number: Index, sums: list[jax.Array]) -> list[jax.Array]:
        """A block's pass `number`, which adds one product to each of the two sums."""
        config, first = self.config, number * 2 * self.per_pass
        shift = self.problem.axes[config.roles(self.problem).across].dilation * config.images
        pitch = self.line if config.halo else SWIZZLE_ROWS

        def release_before(position: Index, tap: Index) -> None:
            @pl.when((position > first) | (tap > 0))
            def _() -> None:
                self.weight_ring.release(position * self.served + tap - 1)
                pl.when(tap == 0)(lambda: self.operand_ring.release(position - 1))

        def add_product(position: Index, acc: jax.Array) -> jax.Array:
            pixels = Matrix.of(*self.operand_ring.wait(position))

            def add_tap(tap: Sequence[Index], acc: jax.Array) -> jax.Array:
                weights = Matrix.of(*self.weight_ring.wait(position * self.served + tap[0]))
                own = weights.rows(consumer * FEATURES, FEATURES)
                acc = gemm(acc, own, pixels.rows(tap[0] * shift, config.pixels, pitch).T)
                release_before(position, tap[0])  # that product is done
                return acc

            return nested([self.served], add_tap, acc, rolled=False)

        def add_box(box: Sequence[Index], sums: list[jax.Array]) -> list[jax.Array]:
            return [add_product(first + 2 * box[0] + i, acc) for i, acc in enumerate(sums)]

        results = list(map(gemm_result, nested([self.per_pass], add_box, sums)))
        release_before(first + 2 * self.per_pass, 0)
        return results


class _Arrays:
    """Tiles and boxes are indexed by the axes' roles, which this turns into the arrays' order."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config, self.roles = problem, config, config.roles(problem)
        self.outer, self.paired, self.across = (problem.axes[i] for i in self.roles)
        self.order = (*(1 + axis for axis in self.roles), 0, 4, 5)

    def spatial[T](self, *by_role: T) -> list[T]:
        return [by_role[self.roles.index(axis)] for axis in range(3)]

    def inputs(self, x: jax.Array, parity: int) -> Window:
        config, outer, across = self.config, self.outer, self.across

        def index_map(tile: Sequence[Index], box: Sequence[Index]) -> tuple[Index, ...]:
            starts = self.spatial(
                tile[1] * outer.stride + box[1] * outer.dilation,
                tile[2] * 2 * config.pairs + parity,
                tile[3] * config.width * across.stride + box[2] * across.dilation,
            )
            return (tile[0], *starts, tile[4], box[0])

        extents = self.spatial(1, config.pairs + 1, config.box_width(self.problem))
        lows = (axis.low for axis in self.problem.axes)
        elements = (pl.Element(n, (low, 0)) for n, low in zip(extents, lows, strict=True))
        spec = pl.BlockSpec((config.images, *elements, None, config.depth), index_map)
        return Window(x, spec, step=(1, *self.spatial(1, 2, across.stride), 1, 1), order=self.order)

    def weights(self, w: jax.Array, cores: int, interpret: bool) -> Window:
        config, mirrored, taps = self.config, self.problem.mirrored, list(w.shape[:3])
        w = by_group(w, self.problem.groups)
        w = w.reshape(math.prod(taps[: config.axis]), 3, -1, *w.shape[3:])
        options: dict[str, Any] = {"cores": cores, "interpret": interpret}
        w = transform_weights(w, transpose=not mirrored, reverse=mirrored, **options)
        taps[config.axis] = 4

        def index_map(tile: Any, box: Any, product: Index, tap: Index) -> tuple[Index, ...]:
            outer, across = box[1], box[2] + tap
            if mirrored:
                outer, across = self.outer.taps - 1 - outer, self.across.taps - 1 - across
            return (*self.spatial(outer, product, across), tile[5], tile[4], box[0])

        block = (None, None, None, config.consumers * FEATURES, None, config.depth)
        spec, swizzle = pl.BlockSpec(block, index_map), config.depth * w.dtype.itemsize
        return Window(w.reshape(*taps, *w.shape[3:]), spec, swizzle=swizzle)

    def output(self, epilogue: Epilogue, operands: Sequence[jax.Array]) -> Output:
        problem, config = self.problem, self.config
        images, *extents, _, _ = config.band

        def index_map(tile: Any, consumer: Index, parity: int, band: int) -> tuple[Index, ...]:
            pair = tile[2] * config.pairs + band * extents[1]
            starts = self.spatial(tile[1], 2 * pair + parity, tile[3] * config.width)
            return (tile[0], *starts, tile[4], tile[5] * config.consumers + consumer)

        shape = (*problem.y_shape[:-1], problem.groups, problem.group_features)
        block = (images, *map(pl.Element, self.spatial(*extents)), None, FEATURES)
        return Output(
            jax.ShapeDtypeStruct(shape, problem.out_dtype),
            pl.BlockSpec(block, index_map),
            epilogue,
            [by_group(operand, problem.groups) for operand in operands],
            consumers=config.consumers,
            swizzled=True,
            step=(1, *self.spatial(1, 2, 1), 1, 1),
            order=self.order,
        )
