"""Winograd F(2,3) along one axis: an implicit GEMM with two thirds of the products.

The input transform, the four GEMMs and the output transform are one kernel, so transformed
activations never leave the multiprocessor. The weights are transformed by a small kernel before it.
"""

from pallas_conv._src.kernels import rewrite
from pallas_conv._src.kernels.winograd.kernel import run
from pallas_conv._src.kernels.winograd.tiles import Config, configs, cycles, roles
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

__all__ = ["LONE_AXIS", "Config", "configs", "cycles", "prepare", "run", "why_not"]

LONE_AXIS = 1


def why_not(problem: Problem) -> str | None:
    if problem.computes == "dw":
        return "it has no weight gradient"
    if problem.dtype.itemsize == 1:
        return f"its transforms do not fit in {problem.dtype}"
    if problem.exact_float32:
        return "it multiplies float32 as TF32, which this precision rules out"
    forward = rewrite.as_forward(problem).problem
    if any(axis.lhs_dilation > 1 for axis in forward.axes):
        return "it takes no lhs_dilation"
    if not any(roles(forward)):
        return "it needs an axis with three taps, a stride of 1 and no dilation"
    return rewrite.why_too_large(problem, LONE_AXIS, prepare)


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    return rewrite.as_forward(problem).then(rewrite.note_alignment, problem.groups, epilogue)
