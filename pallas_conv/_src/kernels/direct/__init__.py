"""Direct convolution: a tile of outputs in registers, and a window that slides along its rows.

Threads are spread over rows, images and output channels, and each holds a run of columns. In a
depthwise layer an output channel reads the input channel beside it. Any other group size works
too, more slowly: each thread then gathers the channels of its own group, one after another.
"""

from pallas_conv._src.kernels import rewrite
from pallas_conv._src.kernels.direct.kernel import run
from pallas_conv._src.kernels.direct.tiles import Config, configs, cycles
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

__all__ = ["LONE_AXIS", "Config", "configs", "cycles", "prepare", "run", "why_not"]

LONE_AXIS = 2  # the window slides along a signal


def why_not(problem: Problem) -> str | None:
    return rewrite.why_too_large(problem, LONE_AXIS, prepare)


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    forward = rewrite.as_forward(problem)
    if not problem.is_depthwise:  # whose mirrored weights are only reversed, and read as they lie
        forward = forward.then(rewrite.unmirror)
    return forward.then(rewrite.note_alignment, 1, epilogue)
