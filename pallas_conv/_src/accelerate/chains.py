"""The third pass: the elementwise work around a convolution moves into its kernel."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_conv._src.accelerate import layers, movable, operands, program, prologues, stats
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.accelerate.recompute import Recomputer
from pallas_conv._src.accelerate.storage import Storage, images_of
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.primitive import primitive
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import roundings, tracing

_MAX_STEPS = 64  # a kernel unrolls each over its whole tile
_MAX_WHOLE_ARRAYS = 2  # each takes a tile of shared memory, like the next
_MAX_EXTRAS = 2
_FURTHEST_EXTRA = 16  # operations after the result
# With so many products for each output, a layer waits for them, and one more store is hidden.
_COMPUTE_BOUND = 1024


@dataclasses.dataclass(frozen=True)
class _Chain:
    """A convolution, and steps of which only the last has a result that anything else reads."""

    convolution: Any
    steps: list[Any]
    stopped_by: str | None = None
    extras: list[Any] = dataclasses.field(default_factory=list)  # stored beside that result

    @property
    def last(self) -> Any:
        return self.steps[-1] if self.steps else self.convolution


def evaluate(jaxpr: Any) -> list[Any]:
    """Runs a jaxpr that has no arguments. Each chain runs where its last step stood."""
    flat = Program(jaxpr)
    chains, storage, found = _plan(flat)
    values, observed = dict(flat.constants), _observed(flat, storage.taken)
    for eqn in flat.eqns:
        if id(eqn) in chains:
            _after_weight_gradient(flat, chains[id(eqn)].convolution, values)
            values.update(_layer(storage, chains[id(eqn)], found, observed).run(values))
        elif storage.is_free(eqn) and not any(var in values for var in eqn.outvars):
            layers.step(eqn, values)
    return layers.read(flat.outputs, values)


def _plan(flat: Program) -> tuple[dict[int, _Chain], Storage, dict[Any, prologues.Prologue]]:
    """The chains, by their last equation, and the prologues, by the value that they compute."""
    storage = Storage(flat)
    # Until prologues are found, any input that might have one counts as not stored.
    inputs = {var for eqn in flat.eqns for var in variables(images_of(eqn))}
    storage.deferred.update(filter(storage.could_be_deferred, inputs))
    # Backwards, so that a sum of two convolutions goes to the later one. Gradients come last, as
    # they read what the forward pass stores.
    convolutions = list(filter(_takes_epilogue, reversed(flat.eqns)))
    gradients = [eqn for eqn in convolutions if eqn.params["call"].problem.computes == "dx"]
    forward = [eqn for eqn in convolutions if eqn.params["call"].problem.computes != "dx"]
    chains = _follow_each(storage, forward)
    if gradients:
        storage.deferred.difference_update(_stored_inputs(storage, forward))
        chains += _follow_each(storage, gradients)

    storage.deferred.clear()
    found = prologues.find(storage)
    claimed: set[Any] = set()
    for i, chain in enumerate(chains):
        chains[i] = _with_extras(storage, chain, claimed)
        claimed.update(chains[i].extras)
    storage.deferred.difference_update(claimed)
    found = {var: prologue for var, prologue in found.items() if var not in claimed}

    for eqn in filter(storage.is_free, flat.eqns):  # weight gradients, which take no epilogue
        if not found.keys().isdisjoint(variables(images_of(eqn))):
            chains.append(_Chain(eqn, []))
    return {id(chain.last): chain for chain in chains}, storage, found


def _follow_each(storage: Storage, convolutions: list[Any]) -> list[_Chain]:
    chains = []
    for eqn in convolutions:
        chains.append(_follow(storage, eqn))
        storage.taken.update(map(id, (eqn, *chains[-1].steps)))
    return chains


def _stored_inputs(storage: Storage, convolutions: list[Any]) -> set[Any]:
    """Those that will get no prologue."""
    prologues.find(trial := Storage(storage.flat, storage.taken))
    return {var for eqn in convolutions for var in variables(images_of(eqn))} - trial.deferred


def _after_weight_gradient(flat: Program, convolution: Any, values: layers.Values) -> None:
    """Makes a layer's `dx` wait for its `dw`. XLA may put that off, and keep `x` and `dy` for it.

    With several devices `dw` can end in a sum over them, which is better left to overlap.
    """
    if convolution.params["call"].problem.computes == "dw" or jax.device_count() > 1:
        return
    if len(inputs := variables(convolution.invars)) != 2:
        return
    dy, w = inputs
    for eqn in filter(None, flat.readers[dy]):
        is_dw = eqn.primitive is primitive.conv_p and eqn.params["call"].problem.computes == "dw"
        if is_dw and eqn.invars[1] is dy and flat.place(eqn) < flat.place(convolution):
            [dw] = eqn.outvars
            with program.scope_of(eqn):  # `dy` itself may never be stored, so `w` waits
                values[w], values[dw] = lax.optimization_barrier((values[w], values[dw]))


def _takes_epilogue(eqn: Any) -> bool:
    if eqn.primitive is not primitive.conv_p:
        return False
    call = eqn.params["call"]
    order = call.order(call.roles[-1])
    return (
        call.is_bilinear
        and call.problem.computes != "dw"
        and {call.problem.dtype, call.problem.out_dtype} <= FLOATS
        and list(order) == sorted(order)
    )


def _follow(storage: Storage, convolution: Any) -> _Chain:
    """The longest chain. It takes steps in the program's order, then backs up to a clean cut."""
    flat, [result] = storage.flat, convolution.outvars
    inside, outside = {result}, set[Any]()
    waiting = list(flat.readers[result])  # all that reads a value inside, and is not inside
    steps: list[Any] = []
    length, obstacle = 0, None
    while any(waiting):
        eqn = min(filter(None, waiting), key=flat.place)
        if not tracing.is_elementwise(eqn):
            obstacle = _interruption(flat, eqn, result.aval)
            break
        outside |= set(variables(eqn.invars)) - inside
        if not storage.is_free(eqn):
            obstacle = "another convolution's kernel joins the two"
        elif len(steps) == _MAX_STEPS:
            obstacle = f"it has {_MAX_STEPS} steps"
        else:
            masks, arrays = _whole_operands(flat, outside, result.aval)
            recomputer = Recomputer(storage, result.aval, eqn)
            masks, arrays = recomputer.with_fewer_arrays([*steps, eqn], masks, arrays)
            recipe = recomputer.recipe(masks, arrays)
            obstacle = _obstacle(eqn, result.aval, arrays | (recipe.arrays if recipe else masks))
        if obstacle:
            break

        steps.append(eqn)
        inside.add(eqn.outvars[0])
        waiting = [reader for reader in waiting if reader is not eqn]
        if not waiting and _is_worth_storing(flat, eqn, result.aval.dtype):
            length = len(steps)
        waiting += flat.readers[eqn.outvars[0]]

    if len({id(eqn) for eqn in waiting if eqn}) + waiting.count(None) > 1:
        obstacle = None  # other results, stats and prologues go on from a value with several uses
    return _Chain(convolution, steps[:length], obstacle)


def _whole_operands(
    flat: Program, outside: Collection[Any], result: Any
) -> tuple[set[Any], set[Any]]:
    """The masks, and the other arrays of the result's size."""
    arrays = operands.whole_arrays(flat, outside, result)
    masks = {array for array in arrays if array.aval.dtype not in FLOATS}
    return masks, arrays - masks


def _interruption(flat: Program, eqn: Any, result: Any) -> str | None:
    """Pooling or the next layer ends a chain naturally. What keeps the size may be a surprise."""
    if eqn.primitive is primitive.conv_p or len(eqn.outvars) != 1:
        return None
    [var] = eqn.outvars
    resumes = any(map(tracing.is_elementwise, filter(None, flat.readers[var])))
    if var.aval.shape == result.shape or (var.aval.size == result.size and resumes):
        return f"it meets {eqn.params.get('name', jaxprs.name(eqn))}, which no kernel does"
    return None


def _obstacle(eqn: Any, result: Any, whole_arrays: set[Any]) -> str | None:
    if eqn.outvars[0].aval.shape != result.shape:
        return "the result is broadcast"
    if any(array.aval.dtype not in FLOATS for array in whole_arrays):
        return "it reads a mask, which XLA need not store"
    if len(whole_arrays) > _MAX_WHOLE_ARRAYS:
        return f"it reads more than {_MAX_WHOLE_ARRAYS} arrays of the result's size"
    return movable.obstacle(eqn)


def _is_worth_storing(flat: Program, step: Any, dtype: np.dtype) -> bool:
    """XLA widens a value as it reads it, and stores nothing that it only reduces."""
    [var] = step.outvars
    if var.aval.dtype not in FLOATS:
        return False
    reduced = any(eqn and eqn.primitive.name.startswith("reduce_") for eqn in flat.readers[var])
    return var.aval.dtype.itemsize <= dtype.itemsize or not (
        reduced or step.primitive is lax.convert_element_type_p
    )


def _with_extras(storage: Storage, chain: _Chain, claimed: set[Any]) -> _Chain:
    """It also stores values that follow from its result alone, and would cost a pass."""
    flat, [result], call = storage.flat, chain.last.outvars, chain.convolution.params["call"]
    if call.out_sharding or any(map(jax.export.is_symbolic_dim, result.aval.shape)):
        return chain
    products = call.problem.useful_multiply_adds / max(1, math.prod(call.problem.result_shape))
    recomputer, extras = Recomputer(storage, result.aval, chain.last), []
    for var in recomputer.followers(_FURTHEST_EXTRA):
        is_wanted = storage.is_stored(var)
        is_wanted |= var in storage.deferred and products >= _COMPUTE_BOUND
        if not is_wanted or var in claimed or not storage.is_free(flat.producer(var)):
            continue
        recipe = recomputer.recipe_for_result(var, given={result})
        if recipe and recipe.arrays == {result} and var.aval.dtype in FLOATS:
            extras.append(var)
    if len(extras) > _MAX_EXTRAS:
        chain = dataclasses.replace(chain, stopped_by=f"it has {1 + _MAX_EXTRAS} results")
    return dataclasses.replace(chain, extras=extras[:_MAX_EXTRAS])


def _layer(
    storage: Storage, chain: _Chain, found: dict[Any, prologues.Prologue], observed: set[Any]
) -> layers.Layer:
    """The chain, with the work on its operands that moves inside, and the stats that it makes."""
    flat, convolution, [stored] = storage.flat, chain.convolution, chain.last.outvars
    own = {var: found[var] for var in variables(images_of(convolution)) if var in found}
    if not _takes_epilogue(convolution):
        return layers.Layer(convolution, own, [], [stored])

    [result], call = convolution.outvars, convolution.params["call"]
    eqns = [*operands.moved_inside(flat, chain.steps, storage.taken), *chain.steps]
    masks, arrays = _whole_operands(flat, layers.outside(convolution, eqns), result.aval)
    recomputer = Recomputer(storage, result.aval, chain.last)
    again, arrays = recomputer.with_fewer_arrays(eqns, masks, arrays)
    is_static = not any(map(jax.export.is_symbolic_dim, result.aval.shape))
    sums = stats.find(recomputer, again, arrays) if is_static and not call.out_sharding else []
    wanted = [*again, *(eqn.invars[0] for eqn in sums)]
    recipes = [recomputer.recipe(wanted, {*arrays, stored})]
    recipes += [recomputer.recipe_for_result(var, given={stored}) for var in chain.extras]
    eqns += [eqn for recipe in filter(None, recipes) for eqn in recipe.eqns]
    for var in layers.outside(convolution, eqns) if is_static else ():
        eqns += storage.joins(var) if var.aval.shape == result.aval.shape else []
    eqns = sorted({id(eqn): eqn for eqn in eqns}.values(), key=flat.place)

    results = [stored, *chain.extras]
    computed = results if chain.steps else chain.extras
    is_observed = not observed.isdisjoint(computed)
    return layers.Layer(convolution, own, eqns, results, sums, chain.stopped_by, is_observed)


def _observed(flat: Program, taken: set[int]) -> set[Any]:
    """Returns the values that lead to a comparison, a conversion or the like before any layer."""
    observed = set[Any]()
    for eqn in reversed(flat.eqns):
        if eqn.primitive in (primitive.conv_p, lax.dot_general_p):
            continue
        passes_on = id(eqn) not in taken and not observed.isdisjoint(eqn.outvars)
        if passes_on or any(map(_observes, (eqn, *jaxprs.equations(*jaxprs.callees(eqn))))):
            observed.update(variables(eqn.invars))
    return observed


def _observes(eqn: Any) -> bool:
    if not (sources := variables(eqn.invars)) or len(eqn.outvars) != 1:
        return False
    source: Any = sources[0].aval
    result = eqn.outvars[0].aval
    if getattr(source, "dtype", None) not in FLOATS or not hasattr(result, "dtype"):
        return False
    is_wider = result.dtype in FLOATS and result.dtype.itemsize > source.dtype.itemsize
    if is_wider:  # as a norm widens it. What follows may still tell
        return False
    return roundings.observes(eqn.primitive.name, source.dtype, result.dtype)
