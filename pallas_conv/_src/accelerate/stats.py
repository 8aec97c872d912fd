"""Finds the sums over a layer's pixels that its kernel can make while it has the result at hand.

They are a norm's statistics, or squeeze-excite's, and in the backward pass the gradients of scales
and biases. Each is over all images, or over each one's pixels.
"""

from collections.abc import Collection, Iterator
from typing import Any

from jax import lax

from pallas_conv._src.accelerate.moments import is_moments
from pallas_conv._src.accelerate.recompute import Recomputer
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import moments

_MAX_STATS = 6  # each takes registers. The gradients of two batch norms have so many
_MAX_WHOLE_ARRAYS = 3  # with those of the epilogue
_FURTHEST = 8  # operations between the result and its sum


def find(recomputer: Recomputer, again: Collection[Any], given: Collection[Any]) -> list[Any]:
    """The reductions to take, for an epilogue that computes values `again` and reads `given`."""
    [result] = recomputer.last.outvars
    chosen: list[Any] = []
    for eqn in sorted(_reductions(recomputer, result), key=recomputer.flat.place):
        if _rows([*chosen, eqn]) > _MAX_STATS:
            continue
        terms = [each.invars[0] for each in (*chosen, eqn)]
        recipe = recomputer.recipe([*again, *terms], {result, *given})
        if recipe and len((recipe.arrays | set(given)) - {result}) <= _MAX_WHOLE_ARRAYS:
            chosen.append(eqn)
    return sorted(chosen, key=is_moments)


def _rows(reductions: Collection[Any]) -> int:
    """The limit leaves room for one set of moments, which a kernel wants last."""
    return sum(moments.ROWS if is_moments(eqn) else 1 for eqn in reductions)


def _reductions(recomputer: Recomputer, result: Any) -> Iterator[Any]:
    *pixels, _ = result.aval.shape
    long = {axis for axis, size in enumerate(pixels) if size != 1}
    kinds = [axes for axes in (long, long - {0}) if axes]
    for var in (result, *recomputer.followers(_FURTHEST)):
        for eqn in filter(None, recomputer.flat.readers[var]):
            if is_moments(eqn):
                yield eqn
            elif eqn.primitive is lax.reduce_sum_p and var.aval.dtype in FLOATS:
                axes = {axis for axis in eqn.params["axes"] if var.aval.shape[axis] != 1}
                if axes in kinds:
                    yield eqn
