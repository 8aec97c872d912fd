"""Describes what a kernel does to an input before it multiplies, so that it is never stored."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from pallas_conv._src.spec.elementwise import Elementwise, Step
from pallas_conv._src.spec.joined import Parts, Source, whole


@dataclasses.dataclass(frozen=True)
class Prologue:
    """A prologue's result is rounded to the input's dtype, and padded afterwards."""

    program: Elementwise = dataclasses.field(default_factory=Elementwise)  # of a float32 input
    parts: Parts = ()  # if the input is joined
    users: int = 1  # the layers that would share the result, were it stored
    max_is_relu: bool = False  # whose slope at zero is not that of `max`
    is_stored: bool = False  # its result is an output too. Only a layer's first input has this

    def __bool__(self) -> bool:
        return bool(self.program.steps or self.parts)

    def apply(self, source: Source, operands: Sequence[Source]) -> jax.Array:
        """Runs it in plain JAX."""
        array, arrays = whole(source), list(map(whole, operands))
        if not self.program.steps:
            return array
        [result] = self.program.evaluate(self._compute, array.astype(jnp.float32), arrays)
        return result.astype(array.dtype)

    def _compute(self, step: Step, *inputs: jax.Array) -> jax.Array:
        if self.max_is_relu and step.operation == "max":
            return jax.nn.relu(inputs[0])
        return step(*inputs)


type Prologues = tuple[Prologue, Prologue]  # of the two inputs

# The work on a call's arrays that can be left to XLA: either prologue, or the joining of operands.
type InputWork = frozenset[Literal["lhs", "rhs", "operands"]]

NO_PROLOGUES: Prologues = (Prologue(), Prologue())
NO_WORK: InputWork = frozenset()


def input_work(prologues: Prologues, epilogue: Elementwise) -> InputWork:
    has = (*prologues, any(operand.parts for operand in epilogue.operands))
    return frozenset(itertools.compress(("lhs", "rhs", "operands"), has))


def without(
    work: InputWork, prologues: Prologues, epilogue: Elementwise
) -> tuple[Prologues, Elementwise]:
    lhs, rhs = prologues
    if "operands" in work:
        operands = tuple(dataclasses.replace(each, parts=()) for each in epilogue.operands)
        epilogue = dataclasses.replace(epilogue, operands=operands)
    return (Prologue() if "lhs" in work else lhs, Prologue() if "rhs" in work else rhs), epilogue
