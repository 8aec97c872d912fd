"""Lists the tiles of the forward kernel on `mma.sync`, and what each needs of the GPU."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from pallas_conv._src.blocks.matrix import MATRIX_ROWS
from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.blocks.shared import Box, Stages
from pallas_conv._src.blocks.sinks import swizzle_for
from pallas_conv._src.blocks.sm80 import mma
from pallas_conv._src.kernels import prologues, sinks, tiling
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.implicit_gemm import fprop_split_k, geometry, sm80
from pallas_conv._src.kernels.implicit_gemm.geometry import SMEM_ORDER, Boxes, Halo
from pallas_conv._src.kernels.resources_sm80 import Allocation
from pallas_conv._src.kernels.taps import phase_count, taps_of
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv

_MAX_ACCUMULATORS = 128  # registers of each thread
_MAX_TAPS = 9  # of a stage, which are unrolled
_SHAPES_OF_A_SIZE = 3


@dataclasses.dataclass(frozen=True, slots=True)
class Config(geometry.Config):
    tap_rows: int = 1  # that one box serves
    stages: int = 2
    tiles_per_cta: int = 1

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.columns

    def boxes(self, problem: Problem) -> Boxes:
        return geometry.boxes_of(problem, self.halo, self.tap_rows)


def grid(problem: Problem, config: Config) -> tuple[int, ...]:
    """Counts the work tiles along (image, plane, row, column, phase, group, feature)."""
    *pixels, groups, features = geometry.grid(problem, config)
    return (*pixels, phase_count(problem), groups, features)


def steps(problem: Problem, config: Config) -> tuple[int, ...]:
    """Counts the steps of channels, then the boxes along each axis, in the longest phase."""
    axes = zip(config.boxes(problem).axes, taps_of(problem), strict=True)
    return geometry.split_steps(problem, config), *(each.boxes(taps.most) for each, taps in axes)


def candidates(spec: Spec) -> Iterator[Config]:
    problem = spec.problem
    for features, tile_k in itertools.product(_feature_sizes(spec), _tile_ks(problem)):
        for shape, (halo, tap_rows) in itertools.product(_shapes(spec, features), _halos(problem)):
            tile = Config(features, *shape, tile_k, halo, tap_rows=tap_rows)
            if tiling.takes_fusions(spec, tile.images, tile_k, features):
                yield from _schedules(spec, tile)


def _feature_sizes(spec: Spec) -> list[int]:
    """Lists the sizes that fit the features best, or else the widest that crosses no seam."""
    sizes = tiling.even_sizes(spec.problem.group_features, (64, 128), multiple=mma.SIDE)
    fits = functools.partial(prologues.tile_fits, spec.epilogue)
    return list(filter(fits, sizes)) or list(filter(fits, (16, 32, 64)))[-1:]


def _tile_ks(problem: Problem) -> list[int]:
    widest = tiling.row_bytes(problem.group_channels * problem.dtype.itemsize)
    return [width // problem.dtype.itemsize for width in (32, 64, 128) if width <= widest]


def _halos(problem: Problem) -> list[tuple[Halo, int]]:
    """Lists the halos, each with the rows of taps that a box serves."""
    _, rows, columns = geometry.boxes_of(problem, Halo.ROWS_AND_COLUMNS).axes
    halos = [(Halo.NONE, 1)]
    if rows.served > 1:
        halos += [(Halo.ROWS, n) for n in tiling.even_sizes(rows.served, (4, _MAX_TAPS))]
    if columns.served > 1:
        counts = tiling.even_sizes(rows.served, [_MAX_TAPS // columns.served])
        halos += [(Halo.ROWS_AND_COLUMNS, n) for n in counts]
    return halos


def _shapes(spec: Spec, features: int) -> list[tuple[int, int, int]]:
    """Lists each (images, rows, columns) worth a thought."""
    accumulators = _MAX_ACCUMULATORS - spec.epilogue.stat_count * features // 4
    most = max(
        MATRIX_ROWS, min(512, accumulators * THREADS // features) // MATRIX_ROWS * MATRIX_ROWS
    )
    sizes = {most, *(size for size in (64, 128, 192, 256) if most // 4 <= size <= most)}
    kinds = (False, True) if tiling.prefers_one_image(spec) else (False,)
    shapes = (_shapes_within(spec.problem, *each) for each in itertools.product(sizes, kinds))
    return sorted(set(itertools.chain(*shapes)))


@functools.lru_cache(maxsize=1024)
def _shapes_within(problem: Problem, pixels: int, one_image: bool) -> list[tuple[int, int, int]]:
    """Lists the shapes that cover the outputs with the fewest instructions and smallest halos."""
    _, height, width = (taps.outputs for taps in taps_of(problem))
    _, down, across = geometry.boxes_of(problem, Halo.ROWS_AND_COLUMNS).axes
    limits, costs = tiling.powers_of_two(pixels), {}
    for columns in {*tiling.even_sizes(width, limits), *(n for n in (8, 16) if n < width)}:
        most = pixels // columns
        for rows in tiling.even_sizes(height, [most, *(n for n in limits if n < most)]):
            [images] = tiling.even_sizes(problem.batch, [1 if one_image else most // rows])
            count = cdiv(problem.batch, images) * cdiv(height, rows) * cdiv(width, columns)
            box = images * (rows + min(down.halo, rows)) * (columns + min(across.halo, columns))
            each = pixels + box / 4 + images * rows / 2  # the last for each run in global memory
            costs[images, rows, columns] = count * each * bank_conflicts(images * columns) ** 0.25
    return sorted(costs, key=lambda shape: (costs[shape], shape))[:_SHAPES_OF_A_SIZE]


def bank_conflicts(run: int) -> float:
    """Returns the slowdown of reads. Eight pixels are read at once only if they are neighbours."""
    return 1 if run % 8 == 0 else 1 + min(1, 8 / run)


def _schedules(spec: Spec, tile: Config) -> Iterator[Config]:
    problem = spec.problem
    k_steps, count = geometry.k_steps(problem, tile), math.prod(steps(problem, tile))
    splits = {1}
    for wanted in fprop_split_k.choices(spec, tile, ctas=2 * spec.device.sms):
        splits.add(max(n for n in range(1, wanted + 1) if k_steps % n == 0))
    fits = (n for n in (2, 4) if tile.rows % n == 0 and tile.pixels % (n * MATRIX_ROWS) == 0)
    pipelines = [(1, 1), (1, 2), (4, 2), (4, 3)] if count <= 3 else [(1, 2), (1, 3), (1, 4)]
    for split_k, subtiles, (tiles_per_cta, stages) in itertools.product(
        sorted(splits), {1, max(fits, default=1)}, pipelines
    ):
        if stages <= tiles_per_cta * count:
            yield dataclasses.replace(
                tile,
                epilogue_subtiles=subtiles,
                split_k=split_k,
                stages=stages,
                tiles_per_cta=tiles_per_cta,
            )


def allocate(spec: Spec, config: Config) -> Allocation | None:
    spec = fprop_split_k.launched(spec, config)
    problem, row_bytes = spec.problem, config.tile_k * spec.problem.dtype.itemsize
    x = Box(geometry.x_block(problem, config), SMEM_ORDER, problem.dtype, row_bytes)
    boxes = (*prologues.loaded_boxes(spec, [x]), _w_box(problem, config))
    return resources.allocate(
        spec,
        Stages(boxes, config.stages),
        sinks.smem_bytes(spec, config.subtile_block, consumers=1, row_multiple=MATRIX_ROWS),
        sm80.registers(config.pixels, config.features),
        math.prod(grid(problem, config)),
        config.tiles_per_cta,
    )


def _w_box(problem: Problem, config: Config) -> Box:
    taps = [sharing.served for sharing in config.boxes(problem).axes]
    rows, width = config.tile_k, config.features
    if geometry.features_lead(problem):
        rows, width = width, rows
    return Box(
        (*taps, rows, 1, width), tuple(range(6)), problem.dtype, swizzle_for(width, problem.dtype)
    )
