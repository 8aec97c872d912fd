"""Winograd's tiles: which fit, and how long each would take."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import BUFFER_BYTES
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, round_up
from pallas_conv._src.blocks.sm90 import output, tma
from pallas_conv._src.kernels import tiling
from pallas_conv._src.kernels.rates import Winograd as Rate
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem, span

FEATURES = 64  # of one consumer
_MAX_PAIRS = 184  # what a consumer's registers hold, with two outputs for each


class Roles(NamedTuple):
    """Which spatial axis is which, from the outermost in shared memory."""

    outer: int
    paired: int  # the transformed one
    across: int  # its taps share a box


def roles(problem: Problem) -> Iterator[Roles]:
    for paired, axis in enumerate(problem.axes):
        if (axis.taps, axis.stride, axis.dilation) == (3, 1, 1):
            outer, across = (i for i in range(3) if i != paired)
            yield Roles(outer, paired, across)


@dataclasses.dataclass(frozen=True)
class Config:
    axis: int  # the one that is transformed
    consumers: int  # they share the pixels, and each has its own features
    images: int
    pairs: int  # of outputs, along that axis
    width: int  # across it
    depth: int  # input channels in one step: 64 or 128 bytes of them
    halo: bool  # whether a box serves all the taps across, which needs images × width = 8
    stores: int = 1  # each parity of a tile leaves in so many bands
    input_slots: int = 1
    operand_slots: int = 2
    weight_slots: int = 2

    def roles(self, problem: Problem) -> Roles:
        return next(each for each in roles(problem) if each.paired == self.axis)

    @property
    def pixels(self) -> int:
        return round_up(self.images * self.pairs * self.width, SWIZZLE_ROWS)

    def grid(self, problem: Problem) -> tuple[int, ...]:
        """Of (image, outer, paired, across, group, feature)."""
        spatial = (problem.axes[i].outputs for i in self.roles(problem))
        sizes = (problem.batch, *spatial, problem.groups, problem.group_features)
        block = (self.images, 1, 2 * self.pairs, self.width, 1, self.consumers * FEATURES)
        return tuple(map(pl.cdiv, sizes, block))

    def boxes(self, problem: Problem) -> tuple[int, ...]:
        """The loop over the boxes of one pass: steps of channels, outer taps and taps across."""
        outer, _, across = (problem.axes[i].taps for i in self.roles(problem))
        return (pl.cdiv(problem.group_channels, self.depth), outer, 1 if self.halo else across)

    def served(self, problem: Problem) -> int:
        return problem.axes[self.roles(problem).across].taps if self.halo else 1

    def box_width(self, problem: Problem) -> int:
        dilation = problem.axes[self.roles(problem).across].dilation
        return self.width + span(self.served(problem), dilation) - 1

    def operand_box(self, problem: Problem) -> Box:
        """One product's transformed inputs."""
        rows = round_up(self.pairs * self.box_width(problem) * self.images, SWIZZLE_ROWS)
        return Box((rows, self.depth), (0, 1), problem.dtype, self.depth * problem.dtype.itemsize)

    @property
    def band(self) -> tuple[int, ...]:
        return (self.images, 1, self.pairs // self.stores, self.width, 1, FEATURES)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    if epilogue.stats:  # it has no registers to spare for them
        return
    itemsize = problem.dtype.itemsize
    depth = max(64, tiling.row_bytes(problem.group_channels * itemsize)) // itemsize
    consumers = 1 + (problem.group_features > FEATURES)
    for _, paired, across in roles(problem):
        pairs, other = pl.cdiv(problem.axes[paired].outputs, 2), problem.axes[across]
        for width in tiling.powers_of_two(min(SWIZZLE_ROWS, 2 * other.outputs - 1)):
            for images in {1, SWIZZLE_ROWS // width}:
                limits = [n // (images * width) for n in (_MAX_PAIRS, 160, 144, 128, 64)]
                halo = images * width == SWIZZLE_ROWS and other.stride == 1
                counts = {n for m in (1, 2) for n in tiling.even_sizes(pairs, limits, m)}
                for count, shares in itertools.product(sorted(counts), {False, halo}):
                    config = Config(paired, consumers, images, count, width, depth, shares)
                    yield from _fitting(problem, epilogue, config)


def _fitting(problem: Problem, epilogue: Epilogue, config: Config) -> Iterator[Config]:
    width, dtype = config.box_width(problem), problem.dtype
    if max(width, config.pairs + 1) > tma.MAX_EXTENT:
        return
    parity = Box((config.pairs + 1, width, config.images, config.depth), (), dtype, None)
    tap_bytes = config.consumers * FEATURES * config.depth * dtype.itemsize
    for stores, inputs, operands in itertools.product(range(1, 12), (1, 2), (3, 4)):
        config = dataclasses.replace(
            config, stores=stores, input_slots=inputs, operand_slots=operands
        )
        band = config.band
        if stores > 1 and (config.pairs % stores or math.prod(band[:-1]) % SWIZZLE_ROWS):
            continue
        room = BUFFER_BYTES - 1024 - 2 * parity.buffer_bytes(inputs)
        room -= config.operand_box(problem).buffer_bytes(operands)
        room -= output.shared_bytes(band, problem.out_dtype, epilogue, config.consumers, True)
        if room >= 2 * tap_bytes:
            yield dataclasses.replace(config, weight_slots=min(8, room // tap_bytes))


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    row_bytes, served = config.depth * problem.dtype.itemsize, config.served(problem)
    rows, weight_rows = config.operand_box(problem).rows, served * config.consumers * FEATURES
    instructions = served * config.consumers * row_bytes // 32
    # One product of one box. Its operands are written, read by the transform, and written again.
    shared = instructions * (16 + config.pixels / 4) + (3.5 * rows + weight_rows) * row_bytes / 128
    weights = Rate.weight_latency * served / (config.weight_slots - 1)
    transform = (Rate.input_latency + Rate.input_row * rows) / config.input_slots
    transform += Rate.transformed_row * rows
    product = tiling.smooth_max(
        Rate.product * instructions * config.pixels, Rate.shared * shared, weights, transform
    )
    product *= Rate.float32 if problem.dtype.itemsize == 4 else 1
    finish = Rate.finish + Rate.instruction * config.pixels * tiling.epilogue_instructions(epilogue)
    finish += config.stores * (Rate.band_with_operands if epilogue.operands else Rate.band)
    tile = 4 * math.prod(config.boxes(problem)) * product + finish
    total = pl.cdiv(math.prod(config.grid(problem)), cores) * tile
    before = tiling.pass_cycles(2 * math.prod(problem.w_shape) * problem.dtype.itemsize)
    return tiling.smooth_max(total, tiling.memory_cycles(problem, epilogue)) + before + Rate.start
