"""The second pass: the elementwise work on a convolution's result becomes its epilogue."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_conv._src import fusion, primitive
from pallas_conv._src.accelerate import program
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.epilogue import NotFusableError, tracing
from pallas_conv._src.epilogue.program import FLOATS

_MOST_STEPS = 64  # a kernel unrolls each over its whole tile
_MOST_WHOLE_OPERANDS = 2  # each takes a tile of shared memory


@dataclasses.dataclass
class _Chain:
    """A convolution, and steps of which only the last has a result that anything else reads."""

    convolution: Any
    steps: list[Any]
    stopped_by: str | None = None

    @property
    def last(self) -> Any:
        return self.steps[-1] if self.steps else self.convolution


def evaluate(jaxpr: Any) -> list[Any]:
    """Runs a jaxpr that has no arguments. Each chain runs where its last step stood."""
    flat = Program(jaxpr)
    places = {id(eqn): i for i, eqn in enumerate(flat.eqns)}
    chains: dict[int, _Chain] = {}
    taken: set[int] = set()
    # Backwards, so that a sum of two convolutions goes to the later one.
    for eqn in filter(_takes_epilogue, reversed(flat.eqns)):
        chain = _follow(flat, eqn, places, taken)
        chains[id(chain.last)] = chain
        taken.update(map(id, (eqn, *chain.steps)))

    values = dict(flat.constants)
    for eqn in flat.eqns:
        if id(eqn) in chains:
            chain = chains[id(eqn)]
            views = sorted(_views(flat, chain, taken), key=lambda view: places[id(view)])
            values[eqn.outvars[0]] = _run(chain, views, values)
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


def _follow(flat: Program, convolution: Any, places: dict[int, int], taken: set[int]) -> _Chain:
    """The longest chain. It takes steps in the program's order, then backs up to a clean cut."""
    [result] = convolution.outvars
    inside, operands = {result}, set[Any]()
    waiting = list(flat.readers[result])  # all that reads a value inside, and is not inside
    steps: list[Any] = []
    chain, obstacle = _Chain(convolution, []), None
    while readers := [eqn for eqn in waiting if eqn is not None]:
        eqn = min(readers, key=lambda eqn: places[id(eqn)])
        operands |= {_source(flat, var) for var in variables(eqn.invars) if var not in inside}
        if not tracing.is_elementwise(eqn):
            break
        if id(eqn) in taken:
            obstacle = "another convolution's kernel adds the two"
        elif len(steps) == _MOST_STEPS:
            obstacle = f"a kernel takes at most {_MOST_STEPS} steps"
        else:
            obstacle = _obstacle(eqn, result.aval, [var.aval for var in operands])
        if obstacle:
            break

        steps.append(eqn)
        inside.add(eqn.outvars[0])
        waiting = [reader for reader in waiting if reader is not eqn]
        if not waiting and _is_worth_storing(flat, eqn, result.aval.dtype):
            chain = _Chain(convolution, list(steps))
        waiting += flat.readers[eqn.outvars[0]]
    if len(waiting) > 1 and any(
        eqn and tracing.is_elementwise(eqn) for eqn in (*steps[len(chain.steps) :], *waiting)
    ):
        obstacle = "a value is used more than once"
    return dataclasses.replace(chain, stopped_by=obstacle)


def _obstacle(eqn: Any, result: Any, operands: Sequence[Any]) -> str | None:
    name = eqn.params.get("name", eqn.primitive.name)
    if obstacle := tracing.obstacle(eqn):
        return obstacle
    if eqn.outvars[0].aval.shape != result.shape:
        return f"{name} broadcasts the result"
    whole = [operand for operand in operands if _is_whole(operand, result)]
    if any(operand.dtype not in FLOATS for operand in whole):
        return f"{name} reads a mask, which XLA need not store"
    if len(whole) > _MOST_WHOLE_OPERANDS:
        return f"a kernel reads at most {_MOST_WHOLE_OPERANDS} other arrays of the result's shape"
    return None


def _is_whole(operand: Any, result: Any) -> bool:
    """Whether it has the result's shape, and that is more than a vector of channels."""
    return operand.shape == result.shape and any(size != 1 for size in result.shape[:-1])


def _is_worth_storing(flat: Program, step: Any, dtype: np.dtype) -> bool:
    """XLA widens a value as it reads it, and stores nothing that it only reduces."""
    [var] = step.outvars
    if var.aval.dtype not in FLOATS:
        return False
    reduced = any(eqn and eqn.primitive.name.startswith("reduce_") for eqn in flat.readers[var])
    return var.aval.dtype.itemsize <= dtype.itemsize or not (
        reduced or step.primitive is lax.convert_element_type_p
    )


def _view(flat: Program, var: Any) -> Any:
    """The equation of an operand, if a kernel does better to read that equation's input."""
    eqn = flat.producer(var, "broadcast_in_dim", "pvary", "reshape", "convert_element_type")
    if eqn is None or eqn.primitive.name in ("broadcast_in_dim", "pvary"):
        return eqn
    before = eqn.invars[0].aval
    if sum(size != 1 for size in before.shape) <= 1:  # a vector: this spares XLA a launch
        return eqn if not before.shape or before.dtype in FLOATS else None
    return (
        eqn if before.dtype in FLOATS and before.dtype.itemsize < var.aval.dtype.itemsize else None
    )


def _source(flat: Program, var: Any) -> Any:
    """The array that a kernel reads for this operand."""
    while (eqn := _view(flat, var)) and variables(eqn.invars):
        [var] = eqn.invars
    return core.Var(eqn.invars[0].aval) if eqn else var


def _views(flat: Program, chain: _Chain, taken: set[int]) -> list[Any]:
    found = {}
    wanted = [var for step in chain.steps for var in variables(step.invars)]
    while wanted:
        if (eqn := _view(flat, wanted.pop())) and id(eqn) not in taken:
            found[id(eqn)] = eqn
            wanted += variables(eqn.invars)
    return list(found.values())


def _run(chain: _Chain, views: list[Any], values: dict[Any, Any]) -> Any:
    eqn = chain.convolution
    call = dataclasses.replace(eqn.params["call"], stopped_by=chain.stopped_by)
    x, w = _read(eqn.invars, values)
    activate = _activation(chain, views, values)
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


def _activation(chain: _Chain, views: list[Any], values: dict[Any, Any]) -> Callable[[Any], Any]:
    [result], steps = chain.convolution.outvars, [*views, *chain.steps]
    outside = {var: values[var] for eqn in steps for var in variables(eqn.invars) if var in values}

    def activate(sums: Any) -> Any:
        known = outside | {result: jnp.astype(sums, result.aval.dtype)}
        for eqn in steps:
            _step(eqn, known)
        return known[chain.last.outvars[0]]

    return activate


def _step(eqn: Any, values: dict[Any, Any]) -> None:
    with program.scope_of(eqn):
        values.update(zip(eqn.outvars, program.bind(eqn, _read(eqn.invars, values)), strict=True))


def _read(atoms: Sequence[Any], values: dict[Any, Any]) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]
