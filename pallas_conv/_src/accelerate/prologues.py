"""Finds the work on a layer's input that its kernel can do, so that the input is never stored."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from pallas_conv._src.accelerate import movable, operands
from pallas_conv._src.accelerate.program import variables
from pallas_conv._src.accelerate.storage import Storage, images_of
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import tracing

_MAX_EQUATIONS = 64
_MAX_ARRAYS = 3  # of the input's size
# With more products for each element, a weight gradient loads it so often that a pass costs less.
_MAX_DW_PRODUCTS = 768


@dataclasses.dataclass(frozen=True)
class Prologue:
    eqns: list[Any]  # in the program's order, and none if it was stopped
    readers: int = 1
    stopped_by: str | None = None


def find(storage: Storage) -> dict[Any, Prologue]:
    """For each input that would cost a pass of its own. Those that need not are now deferred."""
    flat, found = storage.flat, {}
    # Each may go on from what is stored for earlier ones. Any may read a join, so those come first.
    inputs = dict.fromkeys(var for eqn in flat.eqns for var in variables(images_of(eqn)))
    for var in sorted(inputs, key=lambda var: not storage.join(var)):
        eqn = flat.producer(var)
        if not storage.is_free(eqn) or not _is_image(var):
            continue
        if storage.join(var) or (tracing.is_elementwise(eqn) and storage.could_be_deferred(var)):
            storage.deferred.add(var)
            found[var] = _prologue(storage, var)
            if not found[var].eqns:
                storage.deferred.remove(var)
    return found


def _is_image(var: Any) -> bool:
    is_static = not any(map(jax.export.is_symbolic_dim, var.aval.shape))
    return is_static and var.aval.dtype in FLOATS and var.aval.size > var.aval.shape[-1]


class _Cone(NamedTuple):
    """The places of the equations that give a value, and the whole arrays that they read."""

    places: frozenset[int] = frozenset()
    arrays: frozenset[Any] = frozenset()


def _prologue(storage: Storage, value: Any) -> Prologue:
    flat = storage.flat
    deep, shallow = (_cone(storage, value, stops_at_shared) for stops_at_shared in (False, True))
    is_no_worse = len(deep.arrays) <= len(shallow.arrays) and not _obstacle(storage, value, deep)
    cone = deep if is_no_worse else shallow
    if obstacle := _obstacle(storage, value, cone):
        return Prologue([], stopped_by=obstacle)
    # Were it stored, it would be made once for all these, and that by a pass that reads the same.
    layers = [eqn for eqn in filter(None, flat.readers[value]) if value in images_of(eqn)]
    arrays, readers = len(cone.arrays), len(layers)
    if arrays * readers >= arrays + 1 + readers:
        return Prologue([], stopped_by=f"it would read {arrays} arrays in {readers} kernels")
    if not storage.join(value) and any(_repeats_it_often(eqn, value) for eqn in layers):
        return Prologue([], stopped_by="the weight gradient is faster on the stored value")
    return Prologue([flat.eqns[place] for place in sorted(cone.places)], readers)


def _repeats_it_often(layer: Any, value: Any) -> bool:
    problem = layer.params["call"].problem
    is_deep = problem.useful_multiply_adds > _MAX_DW_PRODUCTS * value.aval.size
    return problem.computes == "dw" and is_deep


def _cone(storage: Storage, value: Any, stops_at_shared: bool) -> _Cone:
    """What follows from several arrays, and has other uses too, may be cheaper to store."""
    flat = storage.flat
    path: list[set[Any]] = [set()]  # the arrays found on the way down to each depth

    def age(var: Any) -> int:
        return -flat.place(eqn) if (eqn := flat.producer(var)) else -len(flat.eqns)

    @functools.cache
    def cone(var: Any) -> _Cone:
        eqn = flat.producer(var)
        is_view = storage.is_free(eqn) and operands.view(flat, var) is not None
        if not is_view and not operands.whole_arrays(flat, [var], value.aval):
            return _Cone()
        as_it_is = _Cone(frozenset(map(flat.place, storage.joins(var))), frozenset([var]))
        is_out_of_reach = len(path) > _MAX_EQUATIONS or len(path[-1]) > _MAX_ARRAYS
        if storage.is_stored(var) or not storage.is_step(eqn) or is_out_of_reach:
            return as_it_is
        # A residual stream has no end. It is the oldest input, so the others' arrays cut it short.
        below = []
        path.append(set(path[-1]))
        for each in sorted(variables(eqn.invars), key=age):
            below.append(cone(each))
            path[-1] |= below[-1].arrays
        path.pop()
        places = frozenset([flat.place(eqn)]).union(*(each.places for each in below))
        arrays = frozenset[Any]().union(*(each.arrays for each in below))
        is_shared = len(set(map(id, flat.readers[var]))) > 1 or None in flat.readers[var]
        if stops_at_shared and var is not value and len(arrays) > 1 and is_shared:
            return as_it_is
        return _Cone(places, arrays)

    return cone(value)


def _obstacle(storage: Storage, value: Any, cone: _Cone) -> str | None:
    places, arrays = cone
    if len(places) > _MAX_EQUATIONS:
        return f"it has over {_MAX_EQUATIONS} steps"
    if len(arrays) > _MAX_ARRAYS:
        return f"it reads more than {_MAX_ARRAYS} arrays of the input's size"
    for array in sorted(arrays, key=lambda array: str(array.aval)):
        eqn = storage.flat.producer(array)
        if not (storage.is_stored(array) or storage.join(array) or storage.is_step(eqn)):
            # XLA would do all the rest in the same pass.
            name = eqn.params.get("name", jaxprs.name(eqn))
            return movable.obstacle(eqn) or f"it uses {name}, which no kernel does"
        if array.aval.dtype != value.aval.dtype:
            return f"it reads {array.aval.dtype}"
    return None
