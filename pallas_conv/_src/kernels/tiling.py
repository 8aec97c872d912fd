"""Holds what every kernel's search for a tile shares."""

import functools
import math
from collections.abc import Iterable, Sequence

from pallas_conv._src.blocks.images import COUNTS
from pallas_conv._src.kernels import prologues
from pallas_conv._src.kernels.taps import taps_of
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv, round_up

SCRATCH_BYTES = 64 * 2**20  # for a weight gradient's partial sums
_LARGE_IMAGE = 1024  # pixels of a plane, from which tiles of one image waste little


def even_sizes(whole: int, limits: Iterable[int], multiple: int = 1) -> list[int]:
    """Lists, for each limit, the smallest tile that covers `whole` in as few tiles as it does."""
    counts = {cdiv(whole, limit // multiple * multiple) for limit in limits if limit >= multiple}
    return sorted({round_up(cdiv(whole, count), multiple) for count in counts})


def powers_of_two(limit: int) -> list[int]:
    return [2**i for i in range(limit.bit_length())]


def row_bytes(size: int) -> int:
    """Returns the narrowest swizzle that holds a row of `size` bytes, or the widest."""
    return next((width for width in (32, 64) if size <= width), 128)


def ragged_axes(problem: Problem, block: Sequence[int]) -> list[int]:
    """Lists the axes of (image, plane, row, column) along which such tiles pass the end."""
    phases = (1, *(taps.phases for taps in taps_of(problem)))
    return [axis for axis in range(4) if problem.y_shape[axis] % (block[axis] * phases[axis])]


def takes_fusions(
    spec: Spec, images: int, channels: int, features: int, separates_images: bool = False
) -> bool:
    """Says whether a tile of this size can do the spec's prologues, joins and stats.

    Several images can each have their own stats only if the tile's `Output` `separates_images`.
    """
    x, dy = spec.prologues
    if images > 1 and not _may_share(spec, images, separates_images):
        return False
    boxes_fit = prologues.box_fits(x, channels) and prologues.box_fits(dy, features)
    return boxes_fit and prologues.tile_fits(spec.epilogue, features)


@functools.lru_cache(maxsize=256)
def _may_share(spec: Spec, images: int, separates_images: bool) -> bool:
    """Says whether so many images can share a tile, and might gain by it."""
    has_stats = spec.epilogue.stats_per_image
    if not (has_stats or any(prologue.program.has_image_vectors for prologue in spec.prologues)):
        return True
    tells_apart = separates_images if has_stats else images in COUNTS
    return tells_apart and math.prod(spec.problem.y_shape[2:4]) < _LARGE_IMAGE


def prefers_one_image(spec: Spec) -> bool:
    """Says whether anything is done for each image, which suits most tiles of several badly."""
    programs = (spec.epilogue, *(prologue.program for prologue in spec.prologues))
    return spec.epilogue.stats_per_image or any(each.has_image_vectors for each in programs)


def split_k_choices(tiles: int, steps: int, workers: int, partial_bytes: int) -> list[int]:
    """Lists splits of a sum of `steps` steps, with which its `tiles` fill one or a few waves."""
    most = min(steps, max(2, SCRATCH_BYTES // partial_bytes))
    wanted = {max(1, min(most, waves * workers // tiles)) for waves in (0, 1, 2, 3, 4, 6)}
    return sorted({cdiv(steps, cdiv(steps, splits)) for splits in wanted})
