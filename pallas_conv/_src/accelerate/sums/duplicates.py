"""Merges equal sums, and equal work on the way to sums and layers. XLA would, but after fusion."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend import core

from pallas_conv._src.accelerate.moments import is_moments
from pallas_conv._src.accelerate.program import variables
from pallas_conv._src.accelerate.storage import images_of
from pallas_conv._src.accelerate.sums.pixels import PixelSums
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.elementwise import tracing

_OTHERS = {"reduce_sum", "reshape", "broadcast_in_dim", "slice"}


def edits(sums: PixelSums) -> dict[Any, Any]:
    """For each value that an earlier one equals, that one."""
    wanted, eqns = {each.result for each in sums.found}, []
    for eqn in reversed(sums.flat.eqns):
        wanted.update(eqn.outvars if is_moments(eqn) else variables(images_of(eqn)))
        if wanted.intersection(eqn.outvars) and _can_merge(eqn):
            wanted.update(variables(eqn.invars))
            eqns.append(eqn)

    first: dict[Hashable, Any] = {}
    merged: dict[Any, Any] = {}
    for eqn in reversed(eqns):
        [var], inputs = eqn.outvars, tuple(_key(atom, merged) for atom in eqn.invars)
        key = eqn.primitive, inputs, frozenset(eqn.params.items()), eqn.ctx
        if first.setdefault(key, var) is not var:
            merged[var] = first[key]
    return merged


def _can_merge(eqn: Any) -> bool:
    is_plain = tracing.is_elementwise(eqn) and not jaxprs.callees(eqn)
    return is_plain or is_moments(eqn) or eqn.primitive.name in _OTHERS


def _key(atom: Any, merged: dict[Any, Any]) -> Hashable:
    if isinstance(atom, core.Literal):
        return atom.aval, np.asarray(atom.val).tobytes()
    return merged.get(atom, atom)
