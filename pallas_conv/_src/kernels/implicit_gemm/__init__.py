"""Implicit GEMM: a convolution as a sum of 1×1 convolutions over shifted windows, on tensor cores.

A tile is `features × pixels`: the weights are wgmma's left operand, whose height comes in steps of
64, and the pixels its right, whose width comes in steps of 8 and so fits any image. The pixels are
a box of the unpadded input. With a halo, one box serves several taps, each at its own offset.
"""

from pallas_conv._src.kernels import fold, rewrite
from pallas_conv._src.kernels.implicit_gemm.kernel import run
from pallas_conv._src.kernels.implicit_gemm.tiles import Config, configs, cycles
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

__all__ = ["LONE_AXIS", "Config", "configs", "cycles", "prepare", "run", "why_not"]

LONE_AXIS = 1  # a signal runs down the rows, where a halo is free


def why_not(problem: Problem) -> str | None:
    return rewrite.why_too_large(problem, LONE_AXIS, prepare)


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    prepared = rewrite.merge_groups(problem)
    if problem.computes == "y" or epilogue == Epilogue():  # or it would come before the unfolding
        prepared = prepared.then(fold.fold_thin_input)
    prepared = prepared.then(rewrite.as_forward).then(fold.fold_thin_input)
    return prepared.then(rewrite.note_alignment, prepared.problem.groups, epilogue)
