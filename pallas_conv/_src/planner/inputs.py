"""A call's arrays: as the flat list that a primitive takes, and by name."""

from collections.abc import Sequence
from typing import Any

import jax

from pallas_conv._src.kernels.kernel import Inputs
from pallas_conv._src.spec import joined
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.prologue import InputWork, Prologues
from pallas_conv._src.spec.spec import Spec


def flat(inputs: Inputs) -> list[Any]:
    """Returns the primitive's arguments. A plain call's are the two inputs, then the operands."""
    return jax.tree.leaves(inputs)


def named(prologues: Prologues, epilogue: Elementwise, arrays: Sequence[Any]) -> Inputs:
    """Returns the primitive's arguments by name, and so undoes `flat`."""
    rest = iter(arrays)

    def operands(program: Elementwise) -> list[Any]:
        return [joined.take(rest, operand.parts) for operand in program.operands]

    lhs, rhs = [joined.take(rest, prologue.parts) for prologue in prologues]
    return Inputs(lhs, rhs, operands(epilogue), [operands(each.program) for each in prologues])


def types(spec: Spec) -> Inputs:
    def operands(program: Elementwise) -> list[Any]:
        return [joined.stand_in(each.shape, each.dtype, each.parts) for each in program.operands]

    pairs = zip(spec.problem.input_shapes, spec.prologues, strict=True)
    lhs, rhs = (joined.stand_in(shape, spec.problem.dtype, each.parts) for shape, each in pairs)
    prologue_operands = [operands(each.program) for each in spec.prologues]
    return Inputs(lhs, rhs, operands(spec.epilogue), prologue_operands)


def after(work: InputWork, prologues: Prologues, inputs: Inputs) -> Inputs:
    """Does that work in plain JAX, and gives the inputs of the call without it."""
    sides, operands = [inputs.lhs, inputs.rhs], list(inputs.prologue_operands)
    for i, name in enumerate(("lhs", "rhs")):
        if name in work:
            sides[i], operands[i] = prologues[i].apply(sides[i], operands[i]), ()
    if "operands" in work:
        inputs = inputs._replace(operands=list(map(joined.whole, inputs.operands)))
    return inputs._replace(lhs=sides[0], rhs=sides[1], prologue_operands=operands)
