"""Recognises nearest upsampling in a gather, as `jax.image.resize` has it, and in its gradient."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.jax_compat import mesh_types

# What indices are computed with. NumPy does it without compiling anything.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # of integers it is then truncated, as in lax
    "floor": np.floor,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": np.asarray,
    "broadcast_in_dim": np.asarray,
}
_MAX_EQUATIONS = 64
_CHUNK = 2**16  # indices at a time, so that a long signal takes no more memory


def repeated_axis(flat: Program, eqn: Any) -> tuple[int, int] | None:
    """The axis whose elements a gather repeats, and how many times, if that is all that it does.

    For a scatter it is the same of the gather whose gradient it is.
    """
    numbers, (small, indices, *updates) = eqn.params["dimension_numbers"], eqn.invars
    large = (updates or eqn.outvars)[0].aval
    kept, collapsed, indexed, batched, _ = numbers
    if len(indexed) != 1 or tuple(collapsed) != tuple(indexed) or batched:
        return None
    if updates and not flat.is_zero(small):
        return None
    if mesh_types.explicit_sharding(large) or any(map(jax.export.is_symbolic_dim, large.shape)):
        return None

    axis, shape = int(indexed[0]), list(small.aval.shape)
    if list(kept) != [i for i in range(len(shape)) if i != axis] or large.ndim != len(shape):
        return None
    if 0 in shape or (count := large.shape[axis] // shape[axis]) < 2:
        return None
    shape[axis] *= count
    if tuple(shape) != large.shape or indices.aval.size != shape[axis]:
        return None
    return (axis, count) if _repeats(flat, indices, count) else None


def _repeats(flat: Program, indices: Any, count: int) -> bool:
    """Whether the indices depend on no argument, and each of 0, 1, 2… comes so many times."""
    size = indices.aval.size
    if (eqns := _equations(flat, indices)) is None:
        return False
    for start in range(0, size, _CHUNK):
        positions = np.arange(start, min(start + _CHUNK, size))
        if not np.all(_evaluate(flat, eqns, indices, positions) == positions // count):
            return False
    return True


def _equations(flat: Program, vector: Any) -> list[Any] | None:
    """Returns those that compute a vector from constants, each element by itself."""
    eqns, waiting = dict[int, Any](), [vector]
    while waiting:
        atom = waiting.pop()
        eqn = flat.producer(atom)
        if atom.aval.size not in (1, vector.aval.size) or sum(n > 1 for n in atom.aval.shape) > 1:
            return None
        if eqn is None:
            if _constant(flat, atom) is None:
                return None
        elif eqn.primitive.name not in (*_OPERATIONS, "iota") or len(eqns) == _MAX_EQUATIONS:
            return None
        elif flat.place(eqn) not in eqns:
            eqns[flat.place(eqn)] = eqn
            waiting += eqn.invars
    return [eqns[place] for place in sorted(eqns)]


def _evaluate(flat: Program, eqns: list[Any], vector: Any, positions: np.ndarray) -> np.ndarray:
    """Returns the vector's elements at these positions."""
    values: dict[Any, np.ndarray] = {}

    def read(atom: Any) -> np.ndarray:
        if flat.producer(atom):
            return values[atom]
        array = np.ravel(_constant(flat, atom))
        return array[positions] if array.size > 1 else array

    for eqn in eqns:
        [var] = eqn.outvars
        if eqn.primitive.name != "iota":
            value = _OPERATIONS[eqn.primitive.name](*map(read, eqn.invars))
        elif var.aval.shape[eqn.params["dimension"]] > 1:
            value = positions
        else:
            value = np.zeros(1)
        values[var] = value.astype(var.aval.dtype)
    return read(vector)


def _constant(flat: Program, atom: Any) -> Any:
    value = atom.val if isinstance(atom, core.Literal) else flat.constants.get(atom)
    return None if isinstance(value, jax.core.Tracer) else value
