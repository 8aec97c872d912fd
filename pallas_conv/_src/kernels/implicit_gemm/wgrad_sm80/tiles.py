"""Lists the tiles of the weight gradient on `mma.sync`, and what each needs of the GPU."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pallas_conv._src.blocks.matrix import MATRIX_ROWS
from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.blocks.shared import Box, Stages
from pallas_conv._src.blocks.sinks import swizzle_for
from pallas_conv._src.blocks.sm80 import mma
from pallas_conv._src.kernels import prologues, tiling
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.implicit_gemm import wgrad_arrays, wgrad_geometry
from pallas_conv._src.kernels.implicit_gemm.geometry import SMEM_ORDER
from pallas_conv._src.kernels.implicit_gemm.sm80 import registers
from pallas_conv._src.kernels.implicit_gemm.wgrad_geometry import partial_bytes, pixel_shapes
from pallas_conv._src.kernels.resources_sm80 import Allocation
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import round_up

_MAX_ACCUMULATORS = 144  # registers of each thread: nine taps of 64 channels by 32 features
_MAX_ROWS = 9 * MATRIX_ROWS  # each 64 take a register for their address


@dataclasses.dataclass(frozen=True, slots=True)
class Config(wgrad_geometry.Config):
    """The kernel has one consumer, whose product is `tile_n × features`."""

    stages: int = 2

    @property
    def subtile_block(self) -> tuple[int, ...]:
        """Few features at a time leave more shared memory to the ring."""
        return (1, *self.taps, self.channels, 1, mma.SIDE)


def candidates(spec: Spec) -> Iterator[Config]:
    problem, workers, size = spec.problem, 2 * spec.device.sms, partial_bytes(spec.problem)
    for (stacked_rows, tap_columns, channels, features), (shape, steps) in itertools.product(
        _tiles(spec), pixel_shapes(problem)
    ):
        tile = Config(features, 1, 1, tap_columns, channels, *shape, stacked_rows=stacked_rows)
        if not tiling.takes_fusions(spec, tile.images, channels, features):
            continue
        splits = tiling.split_k_choices(math.prod(tile.grid(problem)), steps, workers, size)[:4]
        for split_k, stages in itertools.product(splits, (2, 3)):
            yield dataclasses.replace(tile, split_k=split_k, stages=stages)


def _tiles(spec: Spec) -> Iterator[tuple[int, int, int, int]]:
    """Lists each tile's rows of taps, columns of taps, channels and features."""
    problem, itemsize = spec.problem, spec.problem.dtype.itemsize
    _, rows, columns = problem.axes
    # Taps lie side by side only if each is one swizzle wide.
    widest = max(mma.SIDE, tiling.row_bytes(problem.group_channels * itemsize) // itemsize)
    widths = [n for n in (16, 32, 64) if n <= widest]
    tap_rows = tiling.even_sizes(rows.taps, (1, 4, 9))
    tap_columns = tiling.even_sizes(columns.taps, (1, 4, 9)) if columns.stride == 1 else [1]
    lefts = list(itertools.product(tap_rows, tap_columns, widths[-2:]))
    lefts += [(1, 1, n) for n in tiling.even_sizes(problem.group_channels, (128, 256), MATRIX_ROWS)]
    lefts.append((1, 1, widths[0]))  # for a seam, and for the widest strides and dilations
    all_features = tiling.even_sizes(problem.group_features, (32, 64, 128), mma.SIDE)
    if seams := prologues.seam_spacing(spec.prologues[1]):
        all_features.append(max(mma.SIDE, math.gcd(64, seams)))
    for left, features in itertools.product(dict.fromkeys(lefts), set(all_features)):
        height = round_up(math.prod(left), MATRIX_ROWS)
        if height <= _MAX_ROWS and height * features <= THREADS * _MAX_ACCUMULATORS:
            yield *left, features


def boxes(problem: Problem, config: Config) -> tuple[Box, Box]:
    def box(block: tuple[int, ...]) -> Box:
        return Box(block, SMEM_ORDER, problem.dtype, swizzle_for(block[-1], problem.dtype))

    return box(config.x_block(problem)), box(config.dy_block)


def allocate(spec: Spec, config: Config) -> Allocation | None:
    problem = spec.problem
    return resources.allocate(
        spec,
        Stages(prologues.loaded_boxes(spec, boxes(problem, config)), config.stages),
        subtile_box(problem, config).buffer_bytes(1),
        registers(config.tile_n, config.features),
        math.prod(config.grid(problem)),
    )


def subtile_box(problem: Problem, config: Config) -> Box:
    block, dtype = config.subtile_block, wgrad_arrays.partials_dtype(problem, config)
    return Box(block, tuple(range(len(block))), dtype, swizzle_for(block[-1], dtype), MATRIX_ROWS)
