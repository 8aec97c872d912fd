"""Lists Winograd's tiles, and what each needs of the GPU."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Box, Stages, buffer_room
from pallas_conv._src.blocks.sm90 import roles, tma
from pallas_conv._src.kernels import kernel, sinks, tiling
from pallas_conv._src.spec.problem import Axis, Problem, span
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv, round_up

FEATURES = 64  # of one consumer
_MAX_PAIRS = 184  # what a consumer's registers hold, with two outputs for each
MAX_WEIGHT_STAGES = 8


class Axes(NamedTuple):
    """This says which spatial axis is which, from the outermost in shared memory."""

    outer: int
    paired: int  # the transformed one
    across: int  # its taps share a box


def axis_choices(problem: Problem) -> Iterator[Axes]:
    for paired, axis in enumerate(problem.axes):
        if (axis.taps, axis.stride, axis.dilation) == (3, 1, 1):
            outer, across = (i for i in range(3) if i != paired)
            yield Axes(outer, paired, across)


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    axis: int  # the one that is transformed
    consumers: int  # they share the pixels, and each has its own features
    images: int
    pairs: int  # of outputs, along that axis
    width: int  # across it
    tile_k: int  # input channels in one step: 64 or 128 bytes of them
    halo: bool  # whether a box serves all the taps across, which needs images × width = 8
    epilogue_subtiles: int = 1  # each parity of a tile is stored in so many
    # Each of these takes shared memory from the ring of weights.
    prefetch_inputs: bool = False  # the next box loads while this one is transformed
    spare_operand: bool = False  # the transform stage may run one more operand ahead

    def axes(self, problem: Problem) -> Axes:
        return next(each for each in axis_choices(problem) if each.paired == self.axis)

    @property
    def pixels(self) -> int:
        return round_up(self.images * self.pairs * self.width, SWIZZLE_ROWS)

    def grid(self, problem: Problem) -> tuple[int, ...]:
        """Counts the work tiles along (image, outer, paired, across, group, feature)."""
        spatial = (problem.axes[i].outputs for i in self.axes(problem))
        sizes = (problem.batch, *spatial, problem.groups, problem.group_features)
        block = (self.images, 1, 2 * self.pairs, self.width, 1, self.consumers * FEATURES)
        return tuple(map(cdiv, sizes, block))

    def boxes(self, problem: Problem) -> tuple[int, ...]:
        """Counts the boxes of one sweep: steps of channels, outer taps and taps across."""
        outer, _, across = (problem.axes[i].taps for i in self.axes(problem))
        return (cdiv(problem.group_channels, self.tile_k), outer, 1 if self.halo else across)

    def served(self, problem: Problem) -> int:
        return problem.axes[self.axes(problem).across].taps if self.halo else 1

    def box_width(self, problem: Problem) -> int:
        dilation = problem.axes[self.axes(problem).across].dilation
        return self.width + span(self.served(problem), dilation) - 1

    def operand_box(self, problem: Problem) -> Box:
        """Returns one product's transformed inputs."""
        rows = round_up(self.pairs * self.box_width(problem) * self.images, SWIZZLE_ROWS)
        return Box((rows, self.tile_k), (0, 1), problem.dtype, self.tile_k * problem.dtype.itemsize)

    @property
    def subtile_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.pairs // self.epilogue_subtiles, self.width, 1, FEATURES)

    def y_block(self, problem: Problem) -> tuple[int, ...]:
        """Returns a tile's outputs, along (image, plane, row, column)."""
        return (self.images, *self.spatial(problem, 1, 2 * self.pairs, self.width))

    def smem_order(self, problem: Problem) -> tuple[int, ...]:
        return (*(1 + axis for axis in self.axes(problem)), 0, 4, 5)

    def spatial[T](self, problem: Problem, outer: T, paired: T, across: T) -> list[T]:
        """Puts the three in the arrays' order."""
        by_axis = dict(zip(self.axes(problem), (outer, paired, across), strict=True))
        return [by_axis[axis] for axis in range(3)]


@dataclasses.dataclass(frozen=True)
class Allocation(kernel.Allocation):
    inputs: Stages  # of a box of even inputs, and one of odd
    operands: Stages
    weights: Stages


def candidates(spec: Spec) -> Iterator[Config]:
    problem, itemsize = spec.problem, spec.problem.dtype.itemsize
    tile_k = max(64, tiling.row_bytes(problem.group_channels * itemsize)) // itemsize
    consumers = 2 if problem.group_features > FEATURES else 1
    for _, paired, across in axis_choices(problem):
        for images, pairs, width in _shapes(problem.axes[paired], problem.axes[across]):
            if not tiling.takes_fusions(spec, images, tile_k, FEATURES):
                continue
            halos = [False]
            if images * width == SWIZZLE_ROWS and problem.axes[across].stride == 1:
                halos.append(True)
            even = [n for n in range(2, 12) if pairs % n == 0]
            subtiles = [1, *(n for n in even if images * pairs // n * width % SWIZZLE_ROWS == 0)]
            for options in itertools.product(halos, subtiles, (False, True), (False, True)):
                yield Config(paired, consumers, images, pairs, width, tile_k, *options)


def _shapes(paired: Axis, across: Axis) -> Iterator[tuple[int, int, int]]:
    """Lists each (images, pairs, width) worth a thought."""
    all_pairs = cdiv(paired.outputs, 2)
    for width in tiling.powers_of_two(min(SWIZZLE_ROWS, 2 * across.outputs - 1)):
        for images in {1, SWIZZLE_ROWS // width}:
            limits = [n // (images * width) for n in (_MAX_PAIRS, 160, 144, 128, 64)]
            counts = {n for step in (1, 2) for n in tiling.even_sizes(all_pairs, limits, step)}
            yield from ((images, pairs, width) for pairs in sorted(counts))


def allocate(spec: Spec, config: Config) -> Allocation | None:
    problem, width = spec.problem, config.box_width(spec.problem)
    if max(width, config.pairs + 1) > tma.MAX_EXTENT:
        return None
    block = (config.images, *config.spatial(problem, 1, config.pairs + 1, width), 1, config.tile_k)
    parity = Box(block, config.smem_order(problem), problem.dtype, None)
    inputs = Stages((parity, parity), 2 if config.prefetch_inputs else 1)
    operands = Stages((config.operand_box(problem),), 4 if config.spare_operand else 3)
    room = buffer_room(spec.architecture) - inputs.bytes - operands.bytes
    room -= sinks.smem_bytes(spec, config.subtile_block, config.consumers)

    block = (1, 1, 1, config.consumers * FEATURES, 1, config.tile_k)
    tap = Box(block, tuple(range(6)), problem.dtype, config.tile_k * problem.dtype.itemsize)
    if (count := min(MAX_WEIGHT_STAGES, tap.tiles_in(room))) < 2:
        return None
    return Allocation(
        ctas=min(spec.device.sms, math.prod(config.grid(problem))),
        warpgroups=roles.warpgroups(config.consumers, roles.PRODUCER_AND_TRANSFORM),
        inputs=inputs,
        operands=operands,
        weights=Stages((tap,), count),
    )
