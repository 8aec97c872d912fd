"""What a traced program computes from its Python numbers alone, replayed in Python.

Python's `n * 4096` cannot overflow, and its `1 - beta` has 64 bits. Once the number is traced, both
run in 32 bits. A replay of each kind takes microseconds, and shows whether that would matter.
"""

import cmath
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_conv._src.util import jaxprs

type Number = int | float | complex

_TOLERANCE = 0.01  # 0.99999 ** step drifts this far in float32 only after 700,000 steps

# Python's operators, by the primitive or the jitted function that JAX makes of each.
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "divmod": divmod,
    "integer_pow": operator.pow,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": operator.rshift,
    "convert_element_type": operator.pos,
}
# JAX spells out an int to the power of a traced int with this, and gets 2 ** -1 wrong.
_INTEGER_POWER = "shift_right_logical"


class Scalar(NamedTuple):
    value: Any
    dtype: np.dtype


@dataclasses.dataclass(eq=False)
class _Node:
    """A number, or an operation on earlier nodes and on constants."""

    places: frozenset[int]  # of the numbers that it depends on
    dtype: np.dtype
    is_python: bool  # weakly typed. Any other value has JAX's arithmetic in both programs
    operation: Callable[..., Any] | None = None
    operands: tuple[Any, ...] = ()


class Scalars:
    """The scalars that a jaxpr's operations read: its literals, and what follows from its numbers.

    `numbers` are the jaxpr's variables that may stand for Python numbers, by their places.
    """

    def __init__(self, jaxpr: Any, numbers: Mapping[int, Any]) -> None:
        self.literals: list[Scalar] = []
        self._numbers = {
            i: _Node(frozenset([i]), var.aval.dtype, True) for i, var in numbers.items()
        }
        self._steps: list[_Node] = []
        self._reads: list[_Node] = []  # once for each time that one is read
        self._handed_over: set[_Node] = set()  # from Python's arithmetic to JAX's
        self._exponents: set[int] = set()
        self._follow(jaxpr, {var: self._numbers[i] for i, var in numbers.items()})

    def is_read(self, place: int) -> bool:
        return any(place in node.places for node in self._reads)

    def derived(self, numbers: Mapping[int, Number]) -> Iterator[Any]:
        """The values that are read, and are no literals."""
        values = self._replay(numbers, as_python=True)
        return (values[node] for node in self._reads if node in values)

    def inexact(self, numbers: Mapping[int, Number]) -> set[int]:
        """The places of the numbers with which the traced program would not do as Python does."""
        exact, traced = self._replay(numbers, True), self._replay(numbers, False)
        inputs = [self._numbers[i] for i in numbers if i in self._numbers]
        with_arrays = (step for step in self._steps if step not in exact)  # weakly typed ones
        operands = [x for step in with_arrays for x in step.operands if isinstance(x, _Node)]
        wrong = set(self._exponents)
        for node in (*inputs, *operands, *self._handed_over):
            if node in exact:
                wanted = Scalar(_cast(exact[node], node.dtype), node.dtype)
                if not agrees(wanted, traced[node], _TOLERANCE):
                    wrong |= node.places
        return wrong & numbers.keys()

    def _replay(self, numbers: Mapping[int, Number], as_python: bool) -> dict[_Node, Any]:
        def stored(node: _Node, value: Any) -> Any:
            return value if as_python and node.is_python else _cast(value, node.dtype)

        values = {
            node: stored(node, numbers[i]) for i, node in self._numbers.items() if i in numbers
        }
        for node in self._steps:
            if node.operation and node.places <= numbers.keys():
                operands = [values[x] if isinstance(x, _Node) else x for x in node.operands]
                try:
                    values[node] = stored(node, node.operation(*operands))
                except (ArithmeticError, TypeError, ValueError):
                    values[node] = math.nan
        return values

    def _follow(self, jaxpr: Any, nodes: dict[Any, _Node]) -> None:
        def node_of(atom: Any) -> _Node | None:
            return None if isinstance(atom, core.Literal) else nodes.get(atom)

        for eqn in jaxpr.eqns:
            operands = [node_of(atom) or _literal(atom) for atom in eqn.invars]
            read = self._read(eqn.invars, operands)
            if eqn.primitive.name == "slice":  # what a constant index becomes
                starts = filter(None, eqn.params["start_indices"])
                self.literals += [Scalar(i, np.dtype(int)) for i in starts if type(i) is int]
            if eqn.primitive.name == _INTEGER_POWER:
                self._exponents.update(*(node.places for node in read))

            steps = _steps(eqn, operands) if read and None not in operands else []
            self._steps += steps
            nodes.update(zip(eqn.outvars, steps, strict=False))
            if not steps or not steps[0].is_python:
                self._handed_over.update(node for node in read if node.is_python)
            for callee in [] if steps else jaxprs.callees(eqn):
                # A callee takes the last operands, whether it is a jit, a loop's body or a branch.
                pairs = zip(reversed(callee.invars), reversed(operands), strict=False)
                self._follow(callee, {var: x for var, x in pairs if _stands_for(x, var)})

        results = [node_of(atom) or _literal(atom) for atom in jaxpr.outvars]
        self._handed_over.update(x for x in self._read(jaxpr.outvars, results) if x.is_python)

    def _read(self, atoms: list[Any], operands: list[Any]) -> list[_Node]:
        """Notes these operands, and gives those that follow from numbers."""
        for atom, operand in zip(atoms, operands, strict=True):
            if operand is not None and not isinstance(operand, _Node | bool):
                self.literals.append(Scalar(operand, atom.aval.dtype))
        read = [operand for operand in operands if isinstance(operand, _Node)]
        self._reads += read
        return read


def _steps(eqn: Any, operands: list[Any]) -> list[_Node]:
    """A node for each of the equation's results, if it is one of Python's operators."""
    name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
    operation, avals = _OPERATORS.get(name), [var.aval for var in eqn.outvars]
    if operation is None or not avals or not all(map(_is_scalar, avals)):
        return []
    if name == "integer_pow":
        operands = [*operands, eqn.params["y"]]
    operations = [operator.floordiv, operator.mod] if name == "divmod" else [operation]
    places = frozenset().union(*(x.places for x in operands if isinstance(x, _Node)))
    return [
        _Node(places, aval.dtype, aval.weak_type, each, tuple(operands))
        for aval, each in zip(avals, operations, strict=False)
    ]


def _is_scalar(aval: Any) -> bool:
    return getattr(aval, "shape", None) == () and isinstance(aval.dtype, np.dtype)


def _literal(atom: Any) -> Any:
    if not isinstance(atom, core.Literal) or not _is_scalar(atom.aval):
        return None
    return np.asarray(atom.val).item()


def _stands_for(operand: Any, var: Any) -> bool:
    return isinstance(operand, _Node) and _is_scalar(var.aval) and var.aval.dtype == operand.dtype


def _cast(value: Any, dtype: np.dtype) -> Any:
    """NaN for a value that the dtype cannot hold."""
    try:
        with np.errstate(over="ignore"):
            return dtype.type(value).item()
    except (OverflowError, TypeError, ValueError):
        return math.nan


def agrees(scalar: Scalar, value: Any, tolerance: float) -> bool:
    if not jnp.issubdtype(scalar.dtype, jnp.inexact):
        return bool(scalar.value == value)
    limits = jnp.finfo(scalar.dtype)
    tolerance = max(tolerance, float(limits.eps))
    rounded = _cast(value, scalar.dtype)
    return cmath.isclose(scalar.value, rounded, rel_tol=tolerance, abs_tol=float(limits.tiny))
