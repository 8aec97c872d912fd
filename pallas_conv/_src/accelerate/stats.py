"""Finds the sums over a layer's pixels that its kernel can make while it has the result at hand.

They are a batch norm's statistics and, in the backward pass, the gradients of scales and biases.
"""

from collections.abc import Collection, Iterator
from typing import Any

from jax import lax

from pallas_conv._src.accelerate.recompute import Recomputer
from pallas_conv._src.spec.epilogue import tracing
from pallas_conv._src.spec.epilogue.program import FLOATS

_MAX_STATS = 6  # each takes registers. The gradients of two batch norms have so many
_MAX_WHOLE_ARRAYS = 3  # with those of the epilogue
_FURTHEST = 6  # operations between the result and its sum


def find(recomputer: Recomputer, again: Collection[Any], given: Collection[Any]) -> list[Any]:
    """The reductions to take, for an epilogue that computes values `again` and reads `given`."""
    [result] = recomputer.last.outvars
    chosen: list[Any] = []
    for eqn in sorted(_reductions(recomputer, result), key=recomputer.flat.place):
        terms = [each.invars[0] for each in (*chosen, eqn)]
        recipe = recomputer.recipe([*again, *terms], {result, *given})
        if recipe and len((recipe.arrays | set(given)) - {result}) <= _MAX_WHOLE_ARRAYS:
            chosen.append(eqn)
    return chosen[:_MAX_STATS]


def _reductions(recomputer: Recomputer, result: Any) -> Iterator[Any]:
    *pixels, features = result.aval.shape
    long = {axis for axis, size in enumerate(pixels) if size != 1}
    values, seen = [result], set[int]()
    for _ in range(_FURTHEST + 1):
        readers = {id(e): e for var in values for e in filter(None, recomputer.flat.readers[var])}
        values = []
        for key, eqn in readers.items():
            if key in seen or len(eqn.outvars) != 1:
                continue
            seen.add(key)
            aval = eqn.outvars[0].aval
            if eqn.primitive is lax.reduce_sum_p and long and aval.dtype in FLOATS:
                if long <= set(eqn.params["axes"]) and aval.size == features:
                    yield eqn
            elif tracing.is_elementwise(eqn) and aval.shape == result.aval.shape:
                values += eqn.outvars
