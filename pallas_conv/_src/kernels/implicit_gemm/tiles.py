"""The implicit GEMM's tiles: which fit, and how long each would take."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import BUFFER_BYTES
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, round_up
from pallas_conv._src.blocks.sm90 import output, tma, wgmma
from pallas_conv._src.blocks.sm90.accumulators import (
    Accumulator,
    HalvedAccumulator,
    SplitAccumulator,
)
from pallas_conv._src.blocks.sm90.pipeline import consumer_registers, launch_registers
from pallas_conv._src.kernels import tiling
from pallas_conv._src.kernels.rates import Gemm as Rate
from pallas_conv._src.kernels.taps import Taps, taps_of
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

CONSUMERS = 2
# Arrays are (image, plane, row, column, group, channel). In shared memory rows go outermost and
# columns next, so that moving by a tap is one offset for the whole box.
ORDER = (1, 2, 3, 0, 4, 5)
_MAX_UNSPILLED = 176  # pixels of a float8 tile, beyond which its registers run out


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
    features: int  # of a tile: 64 or 128, or with the operands swapped 16 or 32
    images: int
    rows: int
    columns: int
    depth: int  # input channels in one step: 32, 64 or 128 bytes of them
    halo: int  # a box serves one tap (0), a column (1) or, if images × columns is 8, all (2)
    pixel_slots: int = 2
    weight_slots: int = 2  # with none, the weights stay in shared memory
    stores: int = 1  # a tile leaves in so many bands of rows, each a multiple of 8 pixels
    own_weights: bool = False  # a block keeps to one of the `weight_tiles`, and holds just that

    @property
    def output_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, 1, self.features)

    @property
    def swapped(self) -> bool:
        """Few features go on wgmma's right, which may be narrow, and the pixels on its left."""
        return self.features < wgmma.ROWS

    def used_depth(self, problem: Problem) -> int:
        multiple = wgmma.DEPTH_BYTES // problem.dtype.itemsize
        return min(self.depth, round_up(problem.group_channels, multiple))

    @property
    def band(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows // self.stores, self.columns, 1, self.features)

    def pixels(self, problem: Problem) -> int:
        return round_up(self.images * self.rows * self.columns, _pixel_multiple(problem))

    def product_shape(self, problem: Problem) -> tuple[int, int]:
        pixels = self.pixels(problem)
        return (pixels, self.features) if self.swapped else (self.features, pixels)

    def grid(self, problem: Problem) -> tuple[int, ...]:
        spatial = (taps_of(axis).outputs for axis in problem.axes)
        sizes = (problem.batch, *spatial, problem.groups, problem.group_features)
        return tuple(map(pl.cdiv, sizes, self.output_block))

    def weight_tiles(self, problem: Problem) -> int:
        """One for each group and each tile of its features."""
        return problem.groups * pl.cdiv(problem.group_features, self.features)

    def team(self, problem: Problem) -> int:
        """The blocks come in teams of so many, which between them hold all the weights."""
        return self.weight_tiles(problem) if self.own_weights else 1

    def blocks(self, problem: Problem, cores: int) -> int:
        return min(cores - cores % self.team(problem), math.prod(self.grid(problem)))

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
        features = self.features if self.own_weights else round_up(features, self.features)
        return (math.prod(taps), round_up(channels, self.depth), 1, features)

    def stages(self, problem: Problem) -> tuple[int, int]:
        """The boxes and the taps of one tile, summed over its phases."""
        boxes = taps = pl.cdiv(problem.group_channels, self.depth)
        for axis, halo in zip(problem.axes, self.halos(problem), strict=True):
            boxes *= sum(min(count, halo.period) for count in taps_of(axis).counts)
            taps *= sum(taps_of(axis).counts)
        return boxes, taps


def accumulator_type(problem: Problem) -> type[Accumulator]:
    if problem.exact_float32:
        return SplitAccumulator
    return HalvedAccumulator if problem.dtype == jnp.float8_e4m3fn else Accumulator


def converters(problem: Problem) -> int:
    """Float32 pixels are rounded to TF32, or split, by a warpgroup of its own."""
    return int(problem.dtype == jnp.float32)


def features_lead(problem: Problem) -> bool:
    """wgmma transposes only 16-bit operands, and a gradient's weights lie transposed already."""
    return problem.mirrored or problem.dtype.itemsize != 2


def _pixel_multiple(problem: Problem) -> int:
    return 16 if problem.dtype.itemsize == 1 else 8


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    _, rows, columns = map(taps_of, problem.axes)
    for features, depth in itertools.product(_features(problem, epilogue), _depths(problem)):
        for images, height, width in _shapes(problem, features):
            if epilogue.stats and not tiling.divides(problem, (images, 1, height, width)):
                continue
            halos = [0] + [1] * (rows.most > 1)
            halos += [2] * (columns.most > 1 and images * width == SWIZZLE_ROWS)
            for halo in halos:
                config = Config(features, images, height, width, depth, halo)
                yield from _fitting(problem, epilogue, config, cores)


def _features(problem: Problem, epilogue: Epilogue) -> list[int]:
    if problem.group_features > 64 and accumulator_type(problem) is not HalvedAccumulator:
        return [64, 128]
    narrowest = 32 if problem.out_dtype.itemsize == 1 else 16  # rows of the narrowest swizzle
    fits = [n for n in (16, 32) if n >= max(narrowest, problem.group_features)]
    return (
        [64]
        if problem.spreads_nan or accumulator_type(problem) is HalvedAccumulator
        else [64, *fits[:1]]
    )


def _depths(problem: Problem) -> list[int]:
    size = problem.group_channels * problem.dtype.itemsize
    narrowest = 64 * converters(problem)  # to give each thread of a converter an element
    wasteful = 128 < size < 1024 and 0 < size % 128 <= 64
    return [
        n // problem.dtype.itemsize
        for n in [max(tiling.row_bytes(size), narrowest)] + [64] * wasteful
    ]


def _shapes(problem: Problem, features: int) -> Iterator[tuple[int, int, int]]:
    """Each (images, rows, columns) worth a thought."""
    spare = consumer_registers(CONSUMERS, converters(problem)) - 32
    widest = 2 * (launch_registers(CONSUMERS + converters(problem) + 1) - 28)
    most = min(256, widest, spare * 128 // (features * accumulator_type(problem).tiles))
    most -= most % _pixel_multiple(problem)
    # A few pixels that only fill up an instruction may be read from beyond the box. But they hold
    # anything, which a checksum would see.
    multiple = 64 if features < 64 else _pixel_multiple(problem)
    exact = multiple > SWIZZLE_ROWS or problem.spreads_nan

    batch, height, width = problem.batch, *(taps_of(axis).outputs for axis in problem.axes[1:])
    narrow = [size for size in tiling.powers_of_two(SWIZZLE_ROWS) if size < 2 * width]
    for columns in sorted({*narrow, *tiling.even_sizes(width, (16, 32, 64))}):
        filling = [most // (columns * height), most // (columns * height * 2)]
        counts = {*tiling.even_sizes(batch, [1, 2, 4, *filling]), pl.cdiv(SWIZZLE_ROWS, columns)}
        for images in sorted(count for count in counts if count < 2 * batch):
            limits = [min(most, n) // (images * columns) for n in (most, 192, 128, 64, 16)]
            step = multiple // math.gcd(multiple, images * columns) if exact else 1
            yield from ((images, rows, columns) for rows in tiling.even_sizes(height, limits, step))


def _fitting(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> Iterator[Config]:
    """The config with the rings that look furthest ahead, with weights streamed and resident."""
    block, parts = config.input_block(problem), accumulator_type(problem).parts
    if max(block) > tma.MAX_EXTENT:
        return
    itemsize, (boxes, taps) = problem.dtype.itemsize, config.stages(problem)
    box = Box(block, ORDER, problem.dtype, config.depth * itemsize)
    pixel_bytes = {slots: parts * box.buffer_bytes(slots) for slots in (8, 6, 4, 3, 2)}
    tap_bytes = parts * round_up(config.features * config.depth * itemsize, 1024)
    resident = dict(_resident(problem, config, cores))
    # A weight buffer's overrun, and the scratch that Pallas sets aside for any reduction.
    reserved = 1024 * parts + 2048 * problem.spreads_nan

    for stores in (1,) if config.swapped else (1, 2, 4):
        band = (config.images, 1, config.rows // stores, config.columns, 1, config.features)
        if stores > 1 and (config.rows % stores or math.prod(band[:-1]) % SWIZZLE_ROWS):
            return
        staging = output.shared_bytes(band, problem.out_dtype, epilogue, CONSUMERS, swizzled=True)
        rooms = {n: BUFFER_BYTES - reserved - staging - size for n, size in pixel_bytes.items()}
        streamed = [(n, min(9, room // tap_bytes)) for n, room in rooms.items()]
        streamed.sort(
            key=lambda ring: (-min(ring[1], 2), -_lookahead(ring[0], ring[1], boxes, taps), ring[0])
        )
        slots, weight_slots = streamed[0]
        if weight_slots >= 2:
            yield replace(config, stores=stores, pixel_slots=slots, weight_slots=weight_slots)
        for kept, needed in resident.items():
            if fitting := [n for n, room in rooms.items() if room >= needed]:
                yield replace(kept, stores=stores, pixel_slots=fitting[0])


def _resident(problem: Problem, config: Config, cores: int) -> Iterator[tuple[Config, int]]:
    """Each way to keep weights in shared memory, and its bytes."""
    if (
        accumulator_type(problem) is not Accumulator
    ):  # with no barrier between taps, those run out of registers
        return
    whole = replace(config, weight_slots=0)
    own = replace(whole, own_weights=True)
    for kept in [whole] * (problem.groups == 1) + [own] * (1 < own.team(problem) <= cores):
        taps, channels, _, features = block = kept.weight_block(problem)
        if features_lead(problem):  # a box's last axis may be of any length
            fits = features <= tma.MAX_EXTENT
        else:  # whole steps of channels can count as taps, and 256 of them would not fit anyway
            fits = channels <= tma.MAX_EXTENT or channels == problem.group_channels
        if fits and taps <= tma.MAX_EXTENT:
            yield kept, round_up(math.prod(block) * problem.dtype.itemsize, 1024)


def _lookahead(pixel_slots: int, weight_slots: int, boxes: int, taps: int) -> float:
    """How many taps before its use a box is asked for."""
    served = max(taps, 1) / max(boxes, 1)
    if not weight_slots:  # nothing then keeps the consumers from holding a box each
        return (pixel_slots - 1.7) * served
    return min(math.floor((pixel_slots - 1) * served), weight_slots - 1)


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    boxes, taps = config.stages(problem)
    phases = math.prod(taps_of(axis).phases for axis in problem.axes)
    waves = pl.cdiv(math.prod(config.grid(problem)), config.blocks(problem, cores))
    memory = tiling.memory_cycles(problem, epilogue)
    tap = _tap_cycles(problem, config, copies=bool(config.weight_slots) + boxes / max(taps, 1))

    # A box must arrive while the taps before it run, and a busy memory answers later.
    box_bytes = math.prod(config.input_block(problem)) * problem.dtype.itemsize
    busy = min(1, memory / (waves * max(taps, 1) * tap))
    latency = Rate.latency + Rate.busy_latency * busy
    latency += box_bytes * (Rate.box_byte + Rate.converted_byte * converters(problem))
    waits = [latency / _lookahead(config.pixel_slots, config.weight_slots, boxes, taps)]
    if config.weight_slots:  # a slot is free only once the next product has started
        waits.append(Rate.refill * boxes / max(taps, 1) / (config.pixel_slots - 1))
    multiply = taps * tiling.smooth_max(tap, *waits) + Rate.phase * phases
    multiply += Rate.pause * boxes * accumulator_type(problem).pauses
    if accumulator_type(problem) is HalvedAccumulator and config.pixels(problem) > _MAX_UNSPILLED:
        multiply *= Rate.spilling

    outputs = config.features * config.pixels(problem)
    finish = Rate.finish + Rate.instruction * outputs * tiling.epilogue_instructions(epilogue)
    finish += (config.stores - 1) * (Rate.band_with_operands if epilogue.operands else Rate.band)
    finish += epilogue.stat_count * (Rate.total_across_warps if config.swapped else Rate.total)
    copy = _load_cycles(problem, config, boxes, taps)
    copy += Rate.stored_byte * phases * outputs * problem.out_dtype.itemsize
    convert = Rate.converter_byte * boxes * box_bytes * converters(problem)
    tile = tiling.smooth_max(multiply, copy, convert, (multiply + phases * finish) / CONSUMERS)
    narrow = Rate.narrow_traffic / config.columns  # wide tiles touch longer runs of addresses
    shared = Rate.split_sector_traffic * _splits_sectors(problem, config)
    memory *= Rate.traffic + narrow + shared + Rate.operand_traffic * tiling.tiles_read(epilogue)
    resident = 0 if config.weight_slots else math.prod(config.weight_block(problem))
    after = tiling.stats_cycles(problem, epilogue, config.output_block)
    return (
        tiling.smooth_max(waves * tile, memory)
        + Rate.last_finish * finish
        + latency
        + Rate.resident_byte * resident * problem.dtype.itemsize
        + after
        + Rate.start
    )


def _splits_sectors(problem: Problem, config: Config) -> bool:
    """Whether two tiles each write a part of the same 32 bytes, which L2 must then merge."""
    pixel = round_up(problem.group_features * problem.out_dtype.itemsize, tma.ALIGNMENT)
    sharing = config.weight_tiles(problem) * taps_of(problem.axes[-1]).phases
    return pixel % 32 > 0 and sharing > 1


def _tap_cycles(problem: Problem, config: Config, copies: float) -> float:
    """An instruction takes a cycle for two columns, unless reading its operands takes longer."""
    rows, columns = config.product_shape(problem)
    steps = config.used_depth(problem) * problem.dtype.itemsize // wgmma.DEPTH_BYTES
    instructions = (2 * accumulator_type(problem).parts - 1) * rows // wgmma.ROWS * steps
    reading = Rate.left_operand + Rate.right_column * columns
    multiply = Rate.product * instructions * max(columns / 2, reading)
    return tiling.smooth_max(multiply, Rate.tap + Rate.copy * copies)  # or the producer is slow


def _load_cycles(problem: Problem, config: Config, boxes: int, taps: int) -> float:
    pixel_rows = boxes * math.prod(config.input_block(problem)[:-1])
    pixels = pixel_rows * _row_cycles(problem, config.depth, problem.channels)
    if features_lead(problem):
        tap = config.features * _row_cycles(problem, config.depth, problem.channels)
    else:
        tap = config.depth * _row_cycles(problem, config.features, problem.features)
    outside = 1 - problem.group_features / round_up(problem.group_features, config.features)
    tap += Rate.outside_row * outside * config.features
    return pixels + taps * accumulator_type(problem).parts * tap * bool(config.weight_slots)


def _row_cycles(problem: Problem, width: int, channels: int) -> float:
    """TMA's time goes by rows, and a row that it must fill with zeros costs more."""
    size = tiling.row_bytes(width * problem.dtype.itemsize)
    count = width * problem.dtype.itemsize // size
    row = Rate.row + Rate.row_byte * size
    row *= Rate.straddling if channels * problem.dtype.itemsize % size else 1
    return count * row + Rate.ragged_row * (channels // problem.groups < width)
