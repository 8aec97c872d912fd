"""The implicit GEMM's tiles: which fit, and how long each would take."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import output, tma
from pallas_conv._src.blocks.launch import BUFFER_BYTES
from pallas_conv._src.blocks.pipeline import consumer_registers, launch_registers
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, round_up
from pallas_conv._src.blocks.sums import PromotedSum, SplitSum, Sum
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.kernels import tiling
from pallas_conv._src.kernels.taps import Taps, taps_of
from pallas_conv._src.problem import Problem

CONSUMERS = 2
# Arrays are (image, plane, row, column, group, channel). In shared memory rows go outermost and
# columns next, so that moving by a tap is one offset for the whole box.
ORDER = (1, 2, 3, 0, 4, 5)


@dataclasses.dataclass(frozen=True)
class Halo:
    """How the taps of one axis share boxes: box `b` serves taps `b`, `b + period`, and so on."""

    period: int
    shift: int  # from one of those taps to the next, in the box

    @classmethod
    @functools.cache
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
    halo: int  # a box serves one tap (0), a column (1) or, if images × columns is 8, all (2)
    pixel_slots: int = 2
    weight_slots: int = 2  # with none, all the weights stay in shared memory
    stores: int = 1  # a tile leaves in so many bands of rows, each a multiple of 8 pixels

    @property
    def output_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, 1, self.features)

    @property
    def band(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows // self.stores, self.columns, 1, self.features)

    def pixels(self, problem: Problem) -> int:
        return round_up(self.images * self.rows * self.columns, _pixel_multiple(problem))

    def grid(self, problem: Problem) -> tuple[int, ...]:
        spatial = (taps_of(axis).outputs for axis in problem.axes)
        sizes = (problem.batch, *spatial, problem.groups, problem.group_features)
        return tuple(map(pl.cdiv, sizes, self.output_block))

    def halos(self, problem: Problem) -> list[Halo]:
        return [Halo.of(taps_of(axis), 0 < i <= self.halo) for i, axis in enumerate(problem.axes)]

    def input_block(self, problem: Problem) -> tuple[int, ...]:
        axes = zip(self.output_block[1:4], problem.axes, self.halos(problem), strict=True)
        spatial = (n + (taps_of(axis).most - 1) // h.period * h.shift for n, axis, h in axes)
        return (self.images, *spatial, 1, self.depth)

    def weight_block(self, problem: Problem) -> tuple[int, ...]:
        """Of (tap, channel, group, feature)."""
        if self.weight_slots:
            return (1, self.depth, 1, self.features)
        *taps, channels, features = problem.w_shape
        sizes = round_up(channels, self.depth), problem.groups, round_up(features, self.features)
        return (math.prod(taps), *sizes)

    def stages(self, problem: Problem) -> tuple[int, int]:
        """The boxes and the taps of one tile, summed over its phases."""
        boxes = taps = pl.cdiv(problem.group_channels, self.depth)
        for axis, halo in zip(problem.axes, self.halos(problem), strict=True):
            boxes *= sum(min(count, halo.period) for count in taps_of(axis).counts)
            taps *= sum(taps_of(axis).counts)
        return boxes, taps


def summation(problem: Problem) -> type[Sum]:
    if problem.exact_float32:
        return SplitSum
    return PromotedSum if problem.dtype == jnp.float8_e4m3fn else Sum


def converters(problem: Problem) -> int:
    """Float32 pixels are rounded to TF32, or split, by a warpgroup of its own."""
    return int(problem.dtype == jnp.float32)


def _pixel_multiple(problem: Problem) -> int:
    return 16 if problem.sum_dtype == jnp.int32 else 8


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    itemsize = problem.dtype.itemsize
    depth = tiling.row_bytes(problem.group_channels * itemsize) // itemsize
    _, rows, columns = map(taps_of, problem.axes)
    spare = consumer_registers(CONSUMERS, converters(problem)) - 32
    widest = min(256, 2 * (launch_registers(CONSUMERS + converters(problem) + 1) - 28))
    for features in (64, 128)[: 1 + (problem.group_features > 64)]:
        most = min(widest, spare * 128 // (features * summation(problem).tiles))
        most -= most % _pixel_multiple(problem)
        for shape in _shapes(problem.batch, rows.outputs, columns.outputs, most):
            images, _, width = shape
            # Pixels that only fill up an instruction hold anything, which a checksum would see.
            if math.prod(shape) % (1 + 7 * problem.spreads_nan) or (
                round_up(math.prod(shape), 8) % _pixel_multiple(problem)
            ):
                continue
            halos = [0] + [1] * (rows.most > 1)
            halos += [2] * (columns.most > 1 and images * width == SWIZZLE_ROWS)
            for halo in halos:
                yield from _fitting(problem, epilogue, Config(features, *shape, depth, halo))


def _shapes(batch: int, height: int, width: int, most: int) -> Iterator[tuple[int, int, int]]:
    narrow = [size for size in tiling.powers_of_two(SWIZZLE_ROWS) if size < 2 * width]
    for columns in sorted({*narrow, *tiling.even_sizes(width, (16, 32, 64))}):
        filling = [most // (columns * height), most // (columns * height * 2)]
        counts = {*tiling.even_sizes(batch, [1, 2, 4, *filling]), pl.cdiv(SWIZZLE_ROWS, columns)}
        for images in sorted(count for count in counts if count < 2 * batch):
            limits = [min(most, n) // (images * columns) for n in (most, 192, 128, 64, 16)]
            for rows in tiling.even_sizes(height, limits):
                yield images, rows, columns
    yield 1, 2, SWIZZLE_ROWS  # suits every dtype, and always fits


def _fitting(problem: Problem, epilogue: Epilogue, config: Config) -> Iterator[Config]:
    """The config with the rings that look furthest ahead, with weights resident and streamed."""
    block, parts = config.input_block(problem), summation(problem).parts
    if max(block) > tma.MAX_EXTENT:
        return
    box = Box(block, ORDER, problem.dtype, config.depth * problem.dtype.itemsize)
    boxes, taps = config.stages(problem)
    tap_bytes = parts * config.features * config.depth * problem.dtype.itemsize
    resident = dataclasses.replace(config, weight_slots=0).weight_block(problem)
    for stores in (1, 2, 4):
        band = (config.images, 1, config.rows // stores, config.columns, 1, config.features)
        if stores > 1 and (config.rows % stores or math.prod(band[:-1]) % SWIZZLE_ROWS):
            return
        room = BUFFER_BYTES - output.shared_bytes(
            band, problem.out_dtype, epilogue, CONSUMERS, True
        )
        rooms = {
            n: room - parts * (box.buffer_bytes(n) + 1024) - 3072 * problem.spreads_nan
            for n in (8, 6, 4, 3, 2)
        }
        rings = [
            (n, min(12, left // tap_bytes)) for n, left in rooms.items() if left >= 2 * tap_bytes
        ]
        rings = [max(rings, key=lambda ring: _lookahead(*ring, boxes, taps))] if rings else []
        if problem.groups == 1 and max(resident) <= tma.MAX_EXTENT:
            needed = parts * math.prod(resident) * problem.dtype.itemsize
            rings += itertools.islice(((n, 0) for n, left in rooms.items() if left >= needed), 1)
        for pixel_slots, weight_slots in rings:
            yield dataclasses.replace(
                config, pixel_slots=pixel_slots, weight_slots=weight_slots, stores=stores
            )


def _lookahead(pixel_slots: int, weight_slots: int, boxes: int, taps: int) -> float:
    """How many taps before its use a box is asked for."""
    by_pixels = (pixel_slots - 1) * max(taps, 1) / max(boxes, 1)
    return min(by_pixels, weight_slots - 1) if weight_slots else by_pixels


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    (boxes, taps), pixels = config.stages(problem), config.pixels(problem)
    phases = math.prod(taps_of(axis).phases for axis in problem.axes)
    row_bytes, products = config.depth * problem.dtype.itemsize, 1 + 2 * problem.exact_float32
    # An instruction takes a cycle for two pixels, unless reading its operands takes longer.
    instruction = max(pixels / 2, 14 + pixels / 3.6)
    tap = products * config.features // 64 * row_bytes // 32 * instruction
    tap = tiling.soft_max(tap, 200 if config.weight_slots else 70)
    box_rows = math.prod(config.input_block(problem)[:-1])
    latency = tiling.LATENCY_CYCLES + box_rows * (1 + 3 * converters(problem))
    tap = max(tap, latency / _lookahead(config.pixel_slots, config.weight_slots, boxes, taps))
    weight_rows = taps * config.features * summation(problem).parts if config.weight_slots else 0
    fetch = (boxes * box_rows + weight_rows) * max(row_bytes, 64) / tiling.L2_BYTES_PER_CYCLE
    finish = config.features * pixels / 64 * tiling.epilogue_instructions(epilogue)
    finish += 600 + (config.stores - 1) * (tiling.LATENCY_CYCLES if epilogue.operands else 400)
    tile = tiling.soft_max(taps * tap, fetch, (taps * tap + phases * finish) / CONSUMERS)
    waves = pl.cdiv(math.prod(config.grid(problem)), cores)
    return tiling.soft_max(waves * tile, tiling.memory_cycles(problem, epilogue)) + finish + latency
