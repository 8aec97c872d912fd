"""Decides whether a function can take a Python number as a traced value.

One that needs a constant usually says so with an exception. But it may also test the number's
type, or put it in a string, or turn a loop of fixed length into one that has no gradient. So the
two traces must have the same operations and results, and read the same scalars.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from pallas_conv._src.accelerate.scalars import Number, Scalar, Scalars, agrees
from pallas_conv._src.util import jaxprs
from pallas_conv._src.util.pytrees import Split
from pallas_conv._src.util.snapshots import snapshot

# JAX moves elements in other ways for a traced index, and converts and spreads a traced number.
_NOT_ARITHMETIC = {"slice", "dynamic_slice", "gather", "dynamic_update_slice", "scatter", "squeeze"}
_NOT_ARITHMETIC |= {"reshape", "concatenate", "broadcast_in_dim", "convert_element_type", "jit"}
_TOLERANCE = 1e-3  # a literal may have been rounded to float32 before Python's arithmetic used it


def is_number(leaf: Any) -> bool:
    """A bool has only two values, so it stays a constant."""
    return type(leaf) in (int, float, complex)


@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    arithmetic: tuple[str, ...]  # the operations on floating arrays, and the loops, sorted
    results: tuple[Any, ...]  # their tree, then each one's shape and dtype, or its snapshot
    returned: tuple[Number, ...]  # the Python numbers among them
    scalars: Scalars

    @classmethod
    def of(cls, jaxpr: Any, results: Split, numbers: Mapping[int, Any]) -> Self:
        names = (jaxprs.name(eqn) for eqn in jaxprs.equations(jaxpr) if _counts(eqn))
        arithmetic = tuple(sorted(name.removeprefix("integer_") for name in names))
        arrays, others = iter(results.arrays), results.rest.others
        leaves = (
            _describe_constant(others[i]) if i in others else _describe_array(next(arrays))
            for i in range(results.rest.tree.num_leaves)
        )
        returned = tuple(filter(is_number, others.values()))
        return cls(arithmetic, (results.rest.tree, *leaves), returned, Scalars(jaxpr, numbers))

    def stands_for(self, constant: "Outline", numbers: Mapping[int, Number]) -> bool:
        """Whether, given these numbers, this does as the trace that had them as constants."""
        if (self.arithmetic, self.results) != (constant.arithmetic, constant.results):
            return False
        literals = (scalar.value for scalar in self.scalars.literals)
        found = collections.Counter([*literals, *self.scalars.derived(numbers), *self.returned])
        returned = (Scalar(number, np.dtype(type(number))) for number in constant.returned)
        missing = []
        for scalar in (*constant.scalars.literals, *returned):
            if found[scalar.value]:
                found[scalar.value] -= 1
            else:
                missing.append(scalar)
        return all(
            any(agrees(scalar, value, _TOLERANCE) for value in +found)
            for scalar in missing
            if scalar.value == scalar.value  # a NaN equals nothing
        )


def _counts(eqn: Any) -> bool:
    if eqn.primitive.name in ("scan", "while"):
        return True
    avals = [var.aval for var in eqn.outvars if getattr(var.aval, "shape", ())]
    is_floating = any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals)
    return is_floating and eqn.primitive.name not in _NOT_ARITHMETIC


def _describe_constant(leaf: Any) -> Any:
    return "scalar" if is_number(leaf) or isinstance(leaf, bool) else snapshot(leaf)


def _describe_array(array: Any) -> Any:
    return (array.shape, array.dtype) if array.shape else "scalar"
