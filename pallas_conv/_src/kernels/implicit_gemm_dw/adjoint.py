"""The same kernel with `x` and `dy` exchanged, for a layer that has few features.

Features fill wgmma's 64 rows, and channels its columns, which may be as few as 16.
"""

import dataclasses
import math
from collections.abc import Iterator

from pallas_conv._src.blocks.shared import round_up
from pallas_conv._src.blocks.sm90 import wgmma
from pallas_conv._src.kernels import implicit_gemm_dw as usual
from pallas_conv._src.kernels import rewrite
from pallas_conv._src.kernels.implicit_gemm_dw import LONE_AXIS, cycles, run
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

__all__ = ["LONE_AXIS", "Config", "configs", "cycles", "prepare", "run", "why_not"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(usual.Config):
    adjoint: bool  # which tells it from the usual one in a tuning file


def why_not(problem: Problem) -> str | None:
    if problem.computes != "dw" or any(a.stride * a.lhs_dilation > 1 for a in problem.axes):
        return "it is for weight gradients with no stride or lhs_dilation"
    if _waste(problem.group_features) < 1.25 * _waste(problem.group_channels):
        return "the features fill an instruction as well as the channels would"
    return rewrite.why_too_large(problem, LONE_AXIS, prepare)


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    exchanged = rewrite.exchange_operands(problem)
    moved = 2 * math.prod(problem.w_shape) * problem.out_dtype.itemsize
    copy = rewrite.Copy("x and dy change places", moved)
    return dataclasses.replace(exchanged, copies=(copy,)).then(usual.prepare, epilogue)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    return (Config(**vars(each), adjoint=True) for each in usual.configs(problem, epilogue, cores))


def _waste(rows: int) -> float:
    return round_up(rows, wgmma.ROWS) / rows
