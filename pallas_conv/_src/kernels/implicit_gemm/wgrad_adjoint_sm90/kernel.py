"""Runs the weight gradient with `x` and `dy` exchanged, for a layer that has few features.

Features are wgmma's M, which is at least 64, and channels its N, which may be as small as 16.
"""

import dataclasses
import math

from pallas_conv._src.blocks.sm90 import wgmma
from pallas_conv._src.kernels.implicit_gemm import rewrites
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90 import kernel as wgrad_sm90
from pallas_conv._src.kernels.rewrites import padding
from pallas_conv._src.kernels.rewrites.adjoint import exchange_operands
from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import round_up


def why_not(spec: Spec) -> str | None:
    problem = spec.problem
    if any(axis.stride * axis.lhs_dilation > 1 for axis in problem.axes):
        return "it takes no stride or lhs_dilation"
    if _waste(problem.group_features) < 1.25 * _waste(problem.group_channels):
        return "the features fill an instruction as well as the channels would"
    return wgrad_sm90.why_not(spec)


def rewrite(spec: Spec) -> Rewrite:
    moved = 2 * math.prod(spec.problem.w_shape) * spec.problem.out_dtype.itemsize
    copies = (Copy("x and dy change places", moved),)
    exchanged = dataclasses.replace(exchange_operands(spec.problem), copies=copies)
    return exchanged.then(rewrites.for_wgrad)


def takes_padding_mode(problem: Problem) -> bool:
    """Takes only circular padding, which moves from `x` to `dy` as they change places."""
    exchanged = exchange_operands(problem).problem
    return padding.is_cyclic(problem) and rewrites.keep_padding_mode(exchanged)


def _waste(rows: int) -> float:
    return round_up(rows, wgmma.M) / rows


KERNEL = dataclasses.replace(
    wgrad_sm90.KERNEL,
    name="implicit_gemm.wgrad_adjoint.sm90",
    why_not=why_not,
    rewrite=rewrite,
    takes_padding_mode=takes_padding_mode,
)
