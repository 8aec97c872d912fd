"""Accounts for the copies by which a kernel makes its rows a multiple of 16 bytes."""

import math

import numpy as np

from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.problem import Problem, channel_multiple
from pallas_conv._src.util.integers import round_up

_NO_EPILOGUE = Elementwise()


def note_alignment(problem: Problem, groups: int, epilogue: Elementwise = _NO_EPILOGUE) -> Rewrite:
    """Changes nothing, but tells of the copies that a kernel makes to align `groups` groups."""
    copies, sizes = [], [math.prod(problem.w_shape)]

    def pad(shape: tuple[int, ...], dtype: np.dtype, bytes_beside: list[int]) -> None:
        size, count = math.prod(shape), shape[-1] // groups
        padded = round_up(count, channel_multiple(dtype))
        sizes.append(size // count * padded)
        if padded > count:
            noun, verb = ("channel", "is") if count == 1 else ("channels", "are")
            note = f"{count} {noun}{' a group' if groups > 1 else ''} {verb} padded to {padded}"
            for moved in (size * dtype.itemsize, *bytes_beside):
                copies.append(Copy(note, moved * (1 + padded / count)))

    if not problem.pixel_pitch:
        pad(problem.x_shape, problem.dtype, [])
    if problem.computes == "dw":
        pad(problem.y_shape, problem.dtype, [])
    else:  # all that has the output's features is padded with it
        weights = math.prod(problem.w_shape) * problem.dtype.itemsize
        pad(problem.y_shape, problem.out_dtype, [weights, *(o.bytes for o in epilogue.operands)])
    return Rewrite(problem, copies=tuple(copies), largest=max(sizes))
