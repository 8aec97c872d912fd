"""Describes a call in a few words: its shapes, its options and its fused work."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.elementwise.summary import summary
from pallas_conv._src.spec.problem import PaddingMode, Problem
from pallas_conv._src.spec.prologue import NO_PROLOGUES


def cells(problem: Problem, rounded_to: np.dtype | None = None) -> tuple[str, ...]:
    """Returns the pass, then its forward convolution's input, weights and unusual options."""
    options = [
        f"{name} {by(values)}"
        for name in ("upsampling", "stride", "dilation", "lhs_dilation")
        if set(values := [getattr(axis, name) for axis in problem.axes]) - {1}
    ]
    if problem.groups != 1:
        options.append(f"groups {problem.groups}")
    if problem.padding_mode != PaddingMode.ZEROS:
        options.append(f"{problem.padding_mode} padding")
    if rounded_to is not None:
        options.append("rounded from float32")
    name = "forward" if problem.computes == "y" else problem.computes
    x = f"{problem.dtype if rounded_to is None else rounded_to} {by(problem.x_shape)}"
    return name, x, by(problem.w_shape), ", ".join(options)


def prologues(call: Call) -> str:
    """Describes the prologues, as in "2 joined, shift, silu". For `dw` it names the input."""
    texts = []
    for name, prologue in zip(("x", "dy"), call.prologues, strict=True):
        words = [summary(prologue.program)]
        if count := len(prologue.parts):
            words.insert(0, f"{count} joined" if count > 1 else "slice")
        if prologue.is_stored:
            words.append("stored")
        if text := ", ".join(filter(None, words)):
            texts.append(f"{name}: {text}" if call.problem.computes == "dw" else text)
    return "; ".join(texts)


def epilogue(call: Call) -> str:
    """Describes the epilogue, then its sums, then the number of results if there are several."""
    text = summary(call.epilogue)
    if call.excess_precision and call.epilogue.saved:
        text += f", {len(call.result_dtypes)} results"
    return text


def in_kernel(call: Call, plan: Plan) -> Call:
    """Returns the call without the work that its plan leaves to XLA."""
    if not plan.kernel:
        return dataclasses.replace(call, epilogue=Elementwise(), prologues=NO_PROLOGUES)
    rest = plan.setup.rest
    program = Elementwise() if plan.setup.separate_epilogue else rest.epilogue
    return dataclasses.replace(call, epilogue=program, prologues=rest.prologues)


def by(sizes: Iterable[object]) -> str:
    return "×".join(map(str, sizes))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
