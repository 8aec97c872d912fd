"""The second pass: the elementwise work on a convolution's result becomes its epilogue."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_conv._src.accelerate import layers, operands, program, stats
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.accelerate.recompute import Recomputer
from pallas_conv._src.primitive import primitive
from pallas_conv._src.spec.epilogue import roundings, tracing
from pallas_conv._src.spec.epilogue.program import FLOATS
from pallas_conv._src.util import jaxprs

_MAX_STEPS = 64  # a kernel unrolls each over its whole tile
_MAX_WHOLE_ARRAYS = 2  # each takes a tile of shared memory


@dataclasses.dataclass(frozen=True)
class _Chain:
    """A convolution, and steps of which only the last has a result that anything else reads."""

    convolution: Any
    steps: list[Any]
    stopped_by: str | None

    @property
    def last(self) -> Any:
        return self.steps[-1] if self.steps else self.convolution


def evaluate(jaxpr: Any) -> list[Any]:
    """Runs a jaxpr that has no arguments. Each chain runs where its last step stood."""
    flat = Program(jaxpr)
    chains: dict[int, _Chain] = {}
    taken: set[int] = set()
    # Backwards, so that a sum of two convolutions goes to the later one.
    for eqn in filter(_takes_epilogue, reversed(flat.eqns)):
        chain = _follow(flat, eqn, taken)
        chains[id(chain.last)] = chain
        taken.update(map(id, (eqn, *chain.steps)))

    values = dict(flat.constants)
    for eqn in flat.eqns:
        if id(eqn) in chains:
            values.update(_layer(flat, chains[id(eqn)], taken).run(values))
        elif id(eqn) not in taken and not any(var in values for var in eqn.outvars):
            layers.step(eqn, values)
            _hurry_weight_gradient(flat, eqn, values)
    return layers.read(flat.outputs, values)


def _hurry_weight_gradient(flat: Program, eqn: Any, values: dict[Any, Any]) -> None:
    """Makes a layer's `dx` wait for its `dw`. XLA may put that off, and keep `x` and `dy` for it.

    With several devices `dw` can end in a sum over them, which is better left to overlap.
    """
    if eqn.primitive is not primitive.conv_p or eqn.params["call"].problem.computes != "dw":
        return
    for dy in variables(eqn.invars[1:]):
        later = (e for e in flat.readers[dy] if e and flat.place(e) > flat.place(eqn))
        if jax.device_count() == 1 and any(e.primitive is primitive.conv_p for e in later):
            [dw] = eqn.outvars
            with program.scope_of(eqn):
                values[dy], values[dw] = lax.optimization_barrier((values[dy], values[dw]))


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


def _follow(flat: Program, convolution: Any, taken: set[int]) -> _Chain:
    """The longest chain. It takes steps in the program's order, then backs up to a clean cut."""
    [result] = convolution.outvars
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
        if id(eqn) in taken:
            obstacle = "another convolution's kernel joins the two"
        elif len(steps) == _MAX_STEPS:
            obstacle = f"it has {_MAX_STEPS} steps"
        else:
            masks, arrays = _whole_operands(flat, outside, result.aval)
            recipe = Recomputer(flat, result.aval, eqn, taken).recipe(masks, arrays)
            obstacle = _obstacle(eqn, result.aval, arrays | (recipe.arrays if recipe else masks))
        if obstacle:
            break

        steps.append(eqn)
        inside.add(eqn.outvars[0])
        waiting = [reader for reader in waiting if reader is not eqn]
        if not waiting and _is_worth_storing(flat, eqn, result.aval.dtype):
            length = len(steps)
        waiting += flat.readers[eqn.outvars[0]]

    left_out = filter(None, (*steps[length:], *waiting))
    readers = len({id(eqn) for eqn in waiting if eqn}) + waiting.count(None)
    if readers > 1 and any(map(tracing.is_elementwise, left_out)):
        obstacle = "a value is used more than once"
    return _Chain(convolution, steps[:length], obstacle)


def _whole_operands(flat: Program, outside: set[Any], result: Any) -> tuple[set[Any], set[Any]]:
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
    return tracing.obstacle(eqn)


def _is_worth_storing(flat: Program, step: Any, dtype: np.dtype) -> bool:
    """XLA widens a value as it reads it, and stores nothing that it only reduces."""
    [var] = step.outvars
    if var.aval.dtype not in FLOATS:
        return False
    reduced = any(eqn and eqn.primitive.name.startswith("reduce_") for eqn in flat.readers[var])
    return var.aval.dtype.itemsize <= dtype.itemsize or not (
        reduced or step.primitive is lax.convert_element_type_p
    )


def _layer(flat: Program, chain: _Chain, taken: set[int]) -> layers.Layer:
    """The chain, with the work on its operands that moves inside, and the stats that it makes."""
    [result], call = chain.convolution.outvars, chain.convolution.params["call"]
    eqns = [*operands.moved_inside(flat, chain.steps, taken), *chain.steps]
    inside = {result, *(eqn.outvars[0] for eqn in eqns)}
    outside = {var for eqn in eqns for var in variables(eqn.invars)} - inside
    masks, arrays = _whole_operands(flat, outside, result.aval)

    recomputer = Recomputer(flat, result.aval, chain.last, taken)
    again, arrays = recomputer.with_fewer_arrays(eqns, masks, arrays)
    is_static = not any(map(jax.export.is_symbolic_dim, result.aval.shape))
    sums = stats.find(recomputer, again, arrays) if is_static and not call.out_sharding else []
    wanted = [*again, *(eqn.invars[0] for eqn in sums)]
    recipe = recomputer.recipe(wanted, {*arrays, *chain.last.outvars})
    eqns += recipe.eqns if recipe else []
    eqns = sorted({id(eqn): eqn for eqn in eqns}.values(), key=flat.place)
    [stored] = chain.last.outvars
    is_observed = bool(chain.steps) and _is_observed(flat, stored, taken)
    return layers.Layer(chain.convolution, eqns, stored, sums, chain.stopped_by, is_observed)


def _is_observed(flat: Program, stored: Any, taken: set[int]) -> bool:
    """Whether a comparison, a conversion or the like follows from it, before the next layers."""
    waiting, seen = [stored], {stored}
    while waiting:
        for eqn in filter(None, flat.readers[waiting.pop()]):
            if eqn.primitive in (primitive.conv_p, lax.dot_general_p):
                continue
            if any(map(_observes, (eqn, *jaxprs.equations(*jaxprs.callees(eqn))))):
                return True
            if id(eqn) not in taken:
                waiting += set(eqn.outvars) - seen
                seen.update(eqn.outvars)
    return False


def _observes(eqn: Any) -> bool:
    if not (sources := variables(eqn.invars)) or len(eqn.outvars) != 1:
        return False
    source: Any = sources[0].aval
    result = eqn.outvars[0].aval
    if getattr(source, "dtype", None) not in FLOATS or not hasattr(result, "dtype"):
        return False
    return roundings.observes(eqn.primitive.name, source.dtype, result.dtype)
