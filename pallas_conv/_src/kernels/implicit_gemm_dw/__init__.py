"""The weight gradient on tensor cores: `dy.T @ x` for each tap, summed over pixels.

One box of `x`, with a halo, serves several taps: each consumer takes its own row of them, and the
taps of a row, or else of a column, lie side by side in one instruction. The pixels are split over
the GPU. Every split writes float32 partial sums, which are added afterwards in a fixed order.

wgmma sums only 16-bit operands across rows, so float32 is split into bfloat16 parts on its way
through shared memory. Three products of those keep more bits than TF32, and six all of float32's.
"""

from pallas_conv._src.kernels import fold, rewrite
from pallas_conv._src.kernels.implicit_gemm_dw.kernel import run
from pallas_conv._src.kernels.implicit_gemm_dw.tiles import Config, configs, cycles
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

__all__ = ["LONE_AXIS", "Config", "configs", "cycles", "prepare", "run", "why_not"]

LONE_AXIS = 2  # a signal's taps go side by side


def why_not(problem: Problem) -> str | None:
    if problem.dtype.itemsize == 1:
        return f"tensor cores cannot sum {problem.dtype} across rows, as a weight gradient needs"
    return rewrite.why_too_large(problem, LONE_AXIS, prepare)


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    plain = rewrite.without_lhs_dilation(problem).then(rewrite.merge_groups)
    plain = plain.then(fold.fold_thin_input)
    return plain.then(rewrite.note_alignment, plain.problem.groups)
