"""Finds which taps of one axis meet real inputs, so that no inserted zero is ever multiplied.

With `lhs_dilation`, the outputs fall into phases. Each phase is an ordinary convolution of the
undilated input, with some of the taps. Without it there is one phase, which has them all.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_conv._src.blocks.loops import Index, ceil_divide, divide, minimum, where
from pallas_conv._src.spec.problem import MAX_ELEMENTS, Axis, Problem, span
from pallas_conv._src.util.integers import cdiv


class Phase(NamedTuple):
    first: Index  # tap of the filter
    taps: Index  # how many there are, perhaps none
    origin: Index  # the padded input that the first tap of the first output reads


class Taps:
    """Output `i` of a phase reads `origin + i * stride + j * dilation` with its `j`th tap."""

    def __init__(self, axis: Axis) -> None:
        self._axis, gap = axis, axis.lhs_dilation
        self.phases = min(gap // math.gcd(gap, axis.stride), max(axis.outputs, 1))
        self.stride = axis.stride // math.gcd(gap, axis.stride)
        self.spacing = gap // math.gcd(gap, axis.dilation)  # of a phase's taps, in the filter
        self.dilation = axis.dilation // math.gcd(gap, axis.dilation)
        self.low = cdiv(axis.low, gap)  # zeros in front of the undilated input
        self.most = cdiv(axis.taps, self.spacing)  # taps in a phase
        self.outputs = cdiv(axis.outputs, self.phases)  # in the longest phase

    def phase(self, output: Index) -> Phase:
        """Returns the phase that begins at this output, which is below `phases`."""
        axis, gap = self._axis, self._axis.lhs_dilation
        if gap == 1:
            return Phase(0, axis.taps, 0)
        # A tap meets a real input where `position + tap * dilation` is a multiple of the gap.
        position = output * axis.stride + (self.low * gap - axis.low)
        steps, missed = divide(position, gap // self.spacing)
        if (self.phases * axis.stride + gap) * self.spacing > MAX_ELEMENTS:
            _, steps = divide(steps, self.spacing)  # or the product would overflow
        _, first = divide(steps * pow(-self.dilation, -1, self.spacing), self.spacing)
        taps = where(missed == 0, ceil_divide(axis.taps - first, self.spacing), 0)
        return Phase(first, taps, divide(position + first * axis.dilation, gap)[0])

    @functools.cached_property
    def counts(self) -> list[int]:
        """Returns the number of taps in each phase."""
        return [int(self.phase(output).taps) for output in range(self.phases)]


@functools.lru_cache(maxsize=256)
def taps_of(problem: Problem) -> tuple[Taps, ...]:
    """Returns the taps of the planes, the rows and the columns."""
    return tuple(map(Taps, problem.axes))


def phase_count(problem: Problem) -> int:
    planes, rows, columns = taps_of(problem)
    return planes.phases * rows.phases * columns.phases


class WeightBlocks(NamedTuple):
    """These blocks have `counts` taps along each axis, which lie `spacings` apart in the filter.

    In mirrored weights a block ends at its first tap, and may begin in front of the array.
    """

    problem: Problem
    counts: Sequence[int]
    spacings: Sequence[int]

    @property
    def elements(self) -> list[pl.Element]:
        mirrored, axes = self.problem.mirrored, zip(self.counts, self.spacings, strict=True)
        return [pl.Element(n, (span(n, by) - 1 if mirrored else 0, 0)) for n, by in axes]

    def starts(self, first_taps: Iterable[Index]) -> list[Index]:
        if not self.problem.mirrored:
            return list(first_taps)
        axes = zip(self.problem.axes, first_taps, strict=True)
        return [axis.taps - minimum(1 + first, axis.taps) for axis, first in axes]

    def position(self, tap: Sequence[Index]) -> list[Index]:
        """Returns where a block's tap lies in it."""
        if not self.problem.mirrored:
            return list(tap)
        return [count - 1 - i for count, i in zip(self.counts, tap, strict=True)]
