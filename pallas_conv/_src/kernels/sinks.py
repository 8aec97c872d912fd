"""Gives a forward kernel the `Output` that its spec asks for, and says what the sinks cost.

A new sink is a `Reduction`, a row of `_REDUCTIONS` and a field of `Outputs`. No kernel changes.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.output import Output, Staging
from pallas_conv._src.blocks.sinks import Reduction, WorkTiles
from pallas_conv._src.blocks.stats import Stats
from pallas_conv._src.blocks.window import Copies
from pallas_conv._src.kernels import cost, tiling
from pallas_conv._src.kernels.kernel import Outputs
from pallas_conv._src.kernels.nan_fallback import Checksums
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.spec.problem import ALIGNMENT
from pallas_conv._src.spec.spec import Spec

_PIXEL_READ = 0.5  # of a full-size operand's instructions: a load serves two features or more


class _Kind(NamedTuple):
    field: str  # of `Outputs`
    sink: type[Reduction]
    is_wanted: Callable[[Spec], object]
    cycles: Callable[[Spec, Sequence[int]], float]  # after the kernel, with such a tile


def _stats_cycles(spec: Spec, tile: Sequence[int]) -> float:
    """Estimates the passes over the tiles' float32 partials, which are written and then read."""
    partials = spec.epilogue.stat_count * math.prod(spec.problem.y_shape) / math.prod(tile[1:4])
    partials /= 1 if spec.epilogue.stats_per_image else tile[0]
    passes = 2 if spec.epilogue.ends_in_moments else 1
    return passes * cost.pass_cycles(spec, 2 * 4 * partials)


def _checksum_cycles(spec: Spec, tile: Sequence[int]) -> float:
    """Estimates two launches: one adds the checksums, and the other is the fallback's."""
    return 2 * cost.pass_cycles(spec, 0)


_REDUCTIONS = (
    _Kind("stats", Stats, lambda spec: spec.epilogue.stats, _stats_cycles),
    _Kind("met_nan", Checksums, lambda spec: spec.problem.spreads_nan, _checksum_cycles),
)


@functools.lru_cache(maxsize=256)
def _wanted(spec: Spec) -> list[_Kind]:
    return [kind for kind in _REDUCTIONS if kind.is_wanted(spec)]


def output(
    copies: Copies,
    spec: Spec,
    shape: Sequence[int],
    blocks: pl.BlockSpec,
    operands: Sequence[Source],
    tiles: WorkTiles,
    y_block: Sequence[int],
    **options: Any,
) -> Output:
    """Makes the output of a kernel that sees `y` in this shape, and cuts it into `y_block`s."""
    return Output(
        copies,
        jax.ShapeDtypeStruct(shape, spec.problem.out_dtype),
        blocks,
        spec.epilogue,
        operands,
        consumers=tiles.consumers,
        arrangement=tiles.arrangement,
        reductions=[kind.sink(spec.epilogue, tiles) for kind in _wanted(spec)],
        separates_images=tiles.images > 1,
        ragged=tiling.ragged_axes(spec.problem, y_block),
        **options,
    )


def outputs(spec: Spec, output: Output, launched: Iterable[jax.Array]) -> Outputs:
    results, stored = output.results(launched), 1 + len(spec.epilogue.saved)
    y, *saved = (array.reshape(*spec.problem.y_shape[:-1], -1) for array in results[:stored])
    fields = (kind.field for kind in _wanted(spec))
    return Outputs(y, saved, **dict(zip(fields, results[stored:], strict=True)))


@functools.lru_cache(maxsize=1024)
def smem_bytes(
    spec: Spec,
    block: tuple[int, ...],
    consumers: int,
    swizzled: bool = True,
    row_multiple: int = 1,
    separates_images: bool = False,
) -> int:
    """Returns the shared memory of an output that is stored in such blocks."""
    dtype, epilogue = spec.problem.out_dtype, spec.epilogue
    staging = Staging.of(block, (), dtype, epilogue, swizzled, row_multiple, separates_images)
    return staging.bytes(consumers) + sum(kind.sink.smem_bytes(consumers) for kind in _wanted(spec))


def cycles(spec: Spec, tile: Sequence[int]) -> float:
    """Estimates XLA's launches for the output of (image, plane, row, column) tiles."""
    return _packing_cycles(spec) + sum(kind.cycles(spec, tile) for kind in _wanted(spec))


@functools.lru_cache(maxsize=256)
def _packing_cycles(spec: Spec) -> float:
    """Estimates the pass that packs the operands with one value for each pixel."""
    sizes = [math.prod(each.shape) for each in spec.epilogue.operands if each.is_per_pixel]
    return cost.pass_cycles(spec, ALIGNMENT * max(sizes)) if sizes else 0


@functools.lru_cache(maxsize=1024)
def instructions(spec: Spec, tile: tuple[int, ...], separates_images: bool = False) -> float:
    """Counts roughly those of the epilogue and the sinks, for each output of such a tile."""
    epilogue, coef = spec.epilogue, spec.coefficients[cost.Common]
    plain, slow = cost.epilogue_steps(epilogue)
    plain += epilogue.stat_count
    if epilogue.stats and tiling.ragged_axes(spec.problem, tile):  # each term is masked
        plain += epilogue.stat_count + 1
    reads: float = cost.tiles_read(epilogue, images=1 if separates_images else tile[0])
    reads += _PIXEL_READ * sum(operand.is_per_pixel for operand in epilogue.operands)
    return coef.store + coef.step * plain + coef.slow_step * slow + coef.operand * reads
