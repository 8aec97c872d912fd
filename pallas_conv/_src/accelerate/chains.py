"""The second pass: the elementwise work on a convolution's result becomes its epilogue."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_conv._src import fusion, jaxprs, primitive
from pallas_conv._src.accelerate import operands, program
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.epilogue import NotFusableError, tracing
from pallas_conv._src.epilogue.program import FLOATS

_MOST_STEPS = 64  # a kernel unrolls each over its whole tile
_MOST_WHOLE_ARRAYS = 2  # each takes a tile of shared memory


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
            before = operands.moved_inside(flat, chains[id(eqn)].steps, taken)
            values[eqn.outvars[0]] = _run(chains[id(eqn)], before, values)
        elif id(eqn) not in taken:
            _step(eqn, values)
    return _read(flat.outputs, values)


def _takes_epilogue(eqn: Any) -> bool:
    if eqn.primitive is not primitive.conv_p:
        return False
    call = eqn.params["call"]
    return (
        call.is_bilinear
        and call.problem.computes == "y"
        and {call.problem.dtype, call.problem.out_dtype} <= FLOATS
        and list(call.order("y")) == sorted(call.order("y"))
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
        elif len(steps) == _MOST_STEPS:
            obstacle = f"it has {_MOST_STEPS} steps"
        else:
            obstacle = _obstacle(
                eqn, result.aval, operands.whole_arrays(flat, outside, result.aval)
            )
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


def _interruption(flat: Program, eqn: Any, result: Any) -> str | None:
    """Pooling or the next layer ends a chain naturally. What keeps the size may be a surprise."""
    if eqn.primitive is primitive.conv_p or len(eqn.outvars) != 1:
        return None
    [var] = eqn.outvars
    resumes = any(map(tracing.is_elementwise, filter(None, flat.readers[var])))
    if var.aval.shape == result.shape or (var.aval.size == result.size and resumes):
        return f"it meets {eqn.params.get('name', eqn.primitive.name)}, which no kernel does"
    return None


def _obstacle(eqn: Any, result: Any, whole_arrays: set[Any]) -> str | None:
    if eqn.outvars[0].aval.shape != result.shape:
        return "the result is broadcast"
    if any(array.aval.dtype not in FLOATS for array in whole_arrays):
        return "it reads a mask, which XLA need not store"
    if len(whole_arrays) > _MOST_WHOLE_ARRAYS:
        return f"it reads more than {_MOST_WHOLE_ARRAYS} arrays of the result's size"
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


def _run(chain: _Chain, before: list[Any], values: dict[Any, Any]) -> Any:
    eqn = chain.convolution
    call = dataclasses.replace(eqn.params["call"], stopped_by=chain.stopped_by)
    x, w = _read(eqn.invars, values)
    activate = _activation(chain, before, values)
    with program.scope_of(eqn):
        if chain.steps:
            fused = dataclasses.replace(call, sum_dtype=np.dtype(np.float32), excess_precision=True)
            try:
                dtype = chain.last.outvars[0].aval.dtype
                return fusion.fuse(fused.with_problem(out_dtype=dtype), x, w, [], activate)
            except NotFusableError as error:
                call = dataclasses.replace(call, stopped_by=str(error))
        [result] = primitive.bind(call, x, w)
    return activate(result)


def _activation(chain: _Chain, before: list[Any], values: dict[Any, Any]) -> Callable[[Any], Any]:
    [result], steps = chain.convolution.outvars, [*before, *chain.steps]
    outside = {var: values[var] for eqn in steps for var in variables(eqn.invars) if var in values}

    def activate(sums: Any) -> Any:
        known = outside | {result: jnp.astype(sums, result.aval.dtype)}
        for eqn in steps:
            _step(eqn, known)
        return known[chain.last.outvars[0]]

    return activate


def _step(eqn: Any, values: dict[Any, Any]) -> None:
    with program.scope_of(eqn):
        values.update(zip(eqn.outvars, jaxprs.bind(eqn, _read(eqn.invars, values)), strict=True))


def _read(atoms: Sequence[Any], values: dict[Any, Any]) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]
