"""Which of a program's large values will be in memory, and which XLA computes as it reads them."""

import dataclasses
import functools
from typing import Any

from pallas_conv._src.accelerate import movable, operands
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.primitive import primitive
from pallas_conv._src.spec import joined

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# What these read and write is stored. Each of our own primitives is named so.
_KERNELS = ("pallas_", "dot_general", "conv_general_dilated", "scan", "while", "cond")
_MAX_NESTED_JOINS = 12  # that a kernel reads through
_WINDOWS = ("reduce_window", "select_and_scatter")  # only what they write is


@dataclasses.dataclass(frozen=True)
class Storage:
    flat: Program
    taken: set[int] = dataclasses.field(default_factory=set)  # equations that run in epilogues
    deferred: set[Any] = dataclasses.field(default_factory=set)  # values that prologues compute

    @functools.cached_property
    def _stored_joins(self) -> set[Any]:
        return stored_joins(self.flat)

    def is_free(self, eqn: Any) -> bool:
        return eqn is not None and id(eqn) not in self.taken

    def is_stored(self, var: Any) -> bool:
        """Whether it is an argument or a result, or a kernel writes it or reads it."""
        while True:
            eqn, readers = self.flat.producer(var), self.flat.readers[var]
            if not self.is_free(eqn) or eqn.primitive.name.startswith(_KERNELS + _WINDOWS):
                return True
            if var in self._stored_joins:
                return True
            if var not in self.deferred and any(not e or _is_kernel(e) for e in readers):
                return True
            if not _moves_nothing(eqn):
                return False
            var = eqn.invars[0]

    def could_be_deferred(self, var: Any) -> bool:
        """Whether only layers need it. A mask of it is computed again, in their gradients."""
        return all(
            eqn is not None and (var in images_of(eqn) or eqn.primitive.name in COMPARISONS)
            for eqn in self.flat.readers[var]
        )

    def join(self, var: Any) -> Any:
        """The equation of a value, if it only joins or cuts the channels of others."""
        eqn = self.flat.producer(var)
        return eqn if eqn and joined.ranges(eqn, eqn.outvars.index(var)) else None

    def joins(self, var: Any) -> list[Any]:
        """The equations by which a kernel reads a value from its parts, unless it is stored."""
        if not (eqn := self.join(var)) or self.is_stored(var):
            return []
        return [*(each for part in eqn.invars for each in self.joins(part)), eqn]

    def is_step(self, eqn: Any) -> bool:
        """Whether a kernel's program can hold this equation."""
        if operands.view(self.flat, eqn.outvars[0]):
            return True
        return movable.is_step(eqn)


def stored_joins(flat: Program) -> set[Any]:
    """Returns the joins that XLA is to store, so that no kernel reads through too many.

    In a DenseNet each joins the one before it, and a kernel has code for every part.
    """
    nested: dict[Any, int] = {}
    stored = set()
    for eqn in flat.eqns:
        for i, var in enumerate(eqn.outvars):
            if joined.ranges(eqn, i):
                count = 1 + sum(nested.get(part, 0) for part in variables(eqn.invars))
                if count > _MAX_NESTED_JOINS:
                    stored.add(var)
                else:
                    nested[var] = count
    return stored


def images_of(eqn: Any) -> list[Any]:
    """The inputs of a bare, channels-last convolution that can have a prologue."""
    if eqn.primitive is not primitive.conv_p or not (call := eqn.params["call"]).is_bilinear:
        return []
    if any(list(order := call.order(role)) != sorted(order) for role in call.roles):
        return []
    return [atom for atom, role in zip(eqn.invars, call.roles, strict=False) if role != "w"]


def _moves_nothing(eqn: Any) -> bool:
    is_reshape = eqn.primitive.name == "reshape" and not eqn.params["dimensions"]
    return is_reshape and bool(variables(eqn.invars[:1]))


def _is_kernel(eqn: Any) -> bool:
    return eqn.primitive.name.startswith(_KERNELS)
