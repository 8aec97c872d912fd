"""Sums a concatenation of channels part by part, so that each part's own kernel can do it.

A U-Net's skip connection has then been summed already, for the norm that read it first.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_conv._src.accelerate.program import Formula, Read
from pallas_conv._src.accelerate.sums.pixels import PixelSum, PixelSums, total
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.elementwise import tracing

_MAX_STEPS = 8  # between the concatenation and the sum


def edits(sums: PixelSums) -> dict[Any, Formula]:
    return sums.formulas(_formula)


def _formula(sums: PixelSums, pixel_sum: PixelSum) -> Formula | None:
    """The term must be a function of one concatenation, and of small operands."""
    steps: set[int] = set()
    joined, reads, waiting = set(), [], [pixel_sum.term]
    while waiting:
        atom = waiting.pop()
        eqn = sums.flat.producer(atom)
        if small := sums.small(atom):
            reads.append(small.source)
        elif atom.aval.shape != pixel_sum.term.aval.shape or eqn is None:
            return None
        elif _joins_channels(eqn):
            joined.add(atom)
        elif not tracing.is_elementwise(eqn) or jaxprs.callees(eqn) or len(steps) == _MAX_STEPS:
            return None
        elif sums.flat.place(eqn) not in steps:
            steps.add(sums.flat.place(eqn))
            waiting += eqn.invars
    if len(joined) != 1:
        return None
    [whole] = joined
    parts = parts_of(sums, whole)
    eqns = [sums.flat.eqns[place] for place in sorted(steps)]
    compute = functools.partial(_part_by_part, sums, pixel_sum, eqns, whole, parts)
    return Formula([*reads, *parts], compute)


def _part_by_part(
    sums: PixelSums, pixel_sum: PixelSum, eqns: list[Any], whole: Any, parts: list[Any], read: Read
) -> jax.Array:
    def operand(atom: Any, channels: slice, shape: tuple[int, ...]) -> Any:
        if not (small := sums.small(atom)):
            return values[atom]
        if not atom.aval.shape:
            return read(atom)
        rows = small.rows(read)[:, channels] if small.channels > 1 else small.rows(read)
        return lax.broadcast_in_dim(rows, shape, (0, len(shape) - 1))

    totals, start = [], 0
    for part in map(read, parts):
        values, channels = {whole: part}, slice(start, start + part.shape[-1])
        for eqn in eqns:
            inputs = [operand(atom, channels, part.shape) for atom in eqn.invars]
            [values[eqn.outvars[0]]] = jaxprs.bind(eqn, inputs)
        totals.append(total(values[pixel_sum.term], pixel_sum.per_image))
        start = channels.stop
    return pixel_sum.finish(jnp.concatenate(totals, -1))


def _joins_channels(eqn: Any) -> bool:
    is_join = eqn is not None and eqn.primitive is lax.concatenate_p
    return is_join and eqn.params["dimension"] == eqn.outvars[0].aval.ndim - 1


def parts_of(sums: PixelSums, whole: Any) -> list[Any]:
    """Returns the arrays that a value is joined from along its channels, or itself."""
    if not _joins_channels(eqn := sums.flat.producer(whole)):
        return [whole] if whole.aval.size else []
    parts = []
    for atom in eqn.invars:
        is_stored = isinstance(atom, core.Var) and atom in sums.stored_joins
        parts += [atom] if is_stored else parts_of(sums, atom)
    return parts
