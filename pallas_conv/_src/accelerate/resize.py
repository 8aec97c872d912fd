"""Recognises nearest upsampling in a gather, as `jax.image.resize` has it, and in its gradient."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.util import mesh_types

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
}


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
    if tuple(shape) != large.shape or (known := _constant(flat, indices)) is None:
        return None
    return (axis, count) if np.array_equal(known.ravel(), np.arange(shape[axis]) // count) else None


def _constant(flat: Program, atom: Any) -> np.ndarray | None:
    """The value of a vector that depends on no argument."""
    if isinstance(atom, core.Literal):
        return np.asarray(atom.val)
    if (eqn := flat.producer(atom)) is None:
        value = flat.constants.get(atom)
        return None if value is None or isinstance(value, jax.core.Tracer) else np.asarray(value)

    name, aval = eqn.primitive.name, atom.aval
    if name == "iota" and aval.ndim == 1:
        return np.arange(aval.size, dtype=aval.dtype)
    if name not in (*_OPERATIONS, "broadcast_in_dim"):
        return None
    inputs: list[Any] = [_constant(flat, each) for each in eqn.invars]
    if any(each is None for each in inputs):
        return None
    if name == "broadcast_in_dim":
        return inputs[0].reshape(aval.shape) if inputs[0].size == aval.size else None
    return np.asarray(_OPERATIONS[name](*inputs)).astype(aval.dtype)
