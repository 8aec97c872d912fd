"""Sums a max pool's `dy` in place of its larger `dx`, which only hands each value to a winner.

That is the gradient of the bias before the pool, and the kernel that makes `dy` can give it.
"""

import functools
from typing import Any

import jax

from pallas_conv._src.accelerate.program import Formula, Read, variables
from pallas_conv._src.accelerate.sums.pixels import PixelSum, PixelSums, total


def edits(sums: PixelSums) -> dict[Any, Formula]:
    return sums.formulas(_formula)


def _formula(sums: PixelSums, pixel_sum: PixelSum) -> Formula | None:
    term = pixel_sum.term
    if cast := sums.flat.producer(term, "convert_element_type"):
        [term] = cast.invars
    scatter = sums.flat.producer(term, "select_and_scatter_add")
    if scatter is None or not variables(scatter.invars[:1]) or not _keeps_sums(scatter):
        return None
    dy = scatter.invars[0]
    return Formula([dy], functools.partial(_sum_of, pixel_sum, dy))


def _keeps_sums(scatter: Any) -> bool:
    """Whether each window lies in one image and one channel, and must be won by a pixel.

    Padding counts as −∞, so it can win beside a NaN or a mask of −∞. That window's `dy` is dropped.
    """
    dy, x = (atom.aval.shape for atom in scatter.invars)
    taps, padding = scatter.params["window_dimensions"], scatter.params["padding"]
    if any(taps[axis] != 1 or dy[axis] != x[axis] for axis in (0, -1)):
        return False
    return not any(edge for edges in padding for edge in edges)


def _sum_of(pixel_sum: PixelSum, dy: Any, read: Read) -> jax.Array:
    return pixel_sum.finish(total(read(dy), pixel_sum.per_image))
