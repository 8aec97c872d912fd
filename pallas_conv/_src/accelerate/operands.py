"""Decides which arrays an epilogue reads. XLA must store whatever a kernel is given.

So a broadcast, a widening or a gate's activation moves into the epilogue. Other work on vectors,
such as a batch norm's `rsqrt`, stays outside, where it is done once for each channel.
"""

from collections.abc import Collection, Sequence
from typing import Any

from pallas_conv._src.accelerate import movable
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.spec.dtypes import FLOATS

VIEWS = ("broadcast_in_dim", "pvary", "convert_element_type")
_LONGEST_GATE = 10  # equations, which is enough for GELU


def whole_arrays(flat: Program, operands: Collection[Any], result: Any) -> set[Any]:
    """Those of the result's size that a kernel reads for these operands."""
    sources = set()
    for var in operands:
        while (eqn := view(flat, var)) and variables(eqn.invars):
            [var] = eqn.invars
        if not eqn and var.aval.shape == result.shape and not _is_vector(result):
            sources.add(var)
    return sources


def moved_inside(flat: Program, steps: Sequence[Any], taken: Collection[int]) -> list[Any]:
    """The equations that an epilogue of these steps should run first. `taken` ones cannot."""
    found = {}
    wanted = [var for step in steps for var in variables(step.invars)]
    while wanted:
        var = wanted.pop()
        viewed = view(flat, var)
        for eqn in [viewed] if viewed else _gate(flat, var, steps, taken):
            if id(eqn) not in taken and id(eqn) not in found:
                found[id(eqn)] = eqn
                wanted += variables(eqn.invars)
    return sorted(found.values(), key=flat.place)


def view(flat: Program, var: Any) -> Any:
    """The equation of an operand, if it only repeats or widens an array, or converts a vector."""
    eqn = flat.producer(var, *VIEWS)
    if eqn is None or eqn.primitive.name != "convert_element_type":
        return eqn
    before = eqn.invars[0].aval
    widens = before.dtype in FLOATS and before.dtype.itemsize < var.aval.dtype.itemsize
    is_float_vector = {before.dtype, var.aval.dtype} <= FLOATS and len(before.shape) == 1
    return eqn if widens or is_float_vector or not before.shape else None


def _gate(flat: Program, var: Any, steps: Sequence[Any], taken: Collection[int]) -> list[Any]:
    """The equations of an operand that is a function of one array, and that only `steps` read."""
    result = steps[-1].outvars[0].aval
    inside, eqns, leaves = set(map(id, steps)), list[Any](), {var}

    def can_move(eqn: Any) -> bool:
        return (
            eqn is not None
            and id(eqn) not in taken
            and movable.is_step(eqn)
            and bool(whole_arrays(flat, eqn.outvars, result))
            and all(id(reader) in inside for reader in flat.readers[eqn.outvars[0]])
        )

    while eqn := next(filter(can_move, map(flat.producer, leaves)), None):
        if len(eqns) == _LONGEST_GATE:
            return []
        eqns.append(eqn)
        inside.add(id(eqn))
        leaves = (leaves | set(variables(eqn.invars))) - set(eqn.outvars)
    dtypes = [array.aval.dtype for array in whole_arrays(flat, leaves, result)]
    return eqns if dtypes == [var.aval.dtype] else []


def _is_vector(aval: Any) -> bool:
    return sum(size != 1 for size in aval.shape) <= 1
