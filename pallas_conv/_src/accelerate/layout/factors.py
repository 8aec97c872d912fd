"""Says how an array holds a value: each of its axes runs along some factors of the value's axes.

A group norm sees the channels as two axes, so the array's last axis has two factors. After 2×
upsampling a spatial axis has one factor, of stride 2, and nothing holds the factor of stride 1.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from pallas_conv._src.util.shapes import long_axes


class Factor(NamedTuple):
    """`size` places along one of the value's axes, `stride` apart."""

    axis: int
    stride: int
    size: int

    @property
    def end(self) -> int:
        """The stride of the next slower factor."""
        return self.stride * self.size

    def contains(self, other: "Factor") -> bool:
        if self.axis != other.axis or other.stride % self.stride:
            return False
        return self.end == other.end or self.end % other.end == 0


# The factors of one of the array's axes, slowest first. An axis of size 1 has none.
type Factors = tuple[Factor, ...]
type Axes = tuple[Factors, ...]
type Cuts = dict[int, list[int]]  # for each of the value's axes, the strides inside it, ascending


def of_axis(axis: int, shape: Sequence[int]) -> Factors:
    return () if shape[axis] == 1 else (Factor(int(axis), 1, shape[axis]),)


def plain(shape: Sequence[int]) -> Axes:
    """Returns the axes of the array that is the value itself."""
    return tuple(of_axis(axis, shape) for axis in range(len(shape)))


def moved(axes: Axes, places: Mapping[int, int]) -> Axes:
    """Returns the array's axes once each long axis of its value has gone to another place."""
    return tuple(tuple(f._replace(axis=places[f.axis]) for f in each) for each in axes)


def flat(axes: Iterable[Factors]) -> list[Factor]:
    return [factor for factors in axes for factor in factors]


def apart(axes: Iterable[Factors]) -> list[Factors]:
    """Returns an axis for each factor. Axes of length 1 stay."""
    return [factors[i : i + 1] for factors in axes for i in range(len(factors) or 1)]


def sizes(factors: Iterable[Factor]) -> list[int]:
    return [factor.size for factor in factors]


def shape_of(axes: Iterable[Factors]) -> list[int]:
    return [math.prod(sizes(factors)) for factors in axes]


def joined(factors: Iterable[Factor]) -> Factors:
    """Merges neighbours that continue each other, so that equal layouts compare equal."""
    result: list[Factor] = []
    for factor in factors:
        if result and (result[-1].axis, result[-1].stride) == (factor.axis, factor.end):
            result[-1] = factor._replace(size=result[-1].size * factor.size)
        else:
            result.append(factor)
    return tuple(result)


def common_cuts(factors: Iterable[Factor], shape: Sequence[int]) -> Cuts | None:
    """Returns where these factors begin and end, unless they cross as 2 × 3 and 3 × 2 do."""
    found: dict[int, set[int]] = {}
    for factor in factors:
        inner = {factor.stride, factor.end} - {1, shape[factor.axis]}
        found.setdefault(factor.axis, set()).update(inner)
    cuts = {axis: sorted(strides) for axis, strides in found.items()}
    pairs = (pair for strides in cuts.values() for pair in itertools.pairwise(strides))
    return None if any(slower % faster for faster, slower in pairs) else cuts


def cut(factors: Factors, cuts: Cuts) -> Factors:
    result = []
    for axis, stride, size in factors:
        for at in reversed(cuts[axis]):
            if stride < at < stride * size:
                result.append(Factor(axis, at, stride * size // at))
                size = at // stride
        result.append(Factor(axis, stride, size))
    return tuple(result)


def reshaped(axes: Axes, before: Sequence[int], after: Sequence[int]) -> Axes | None:
    """Returns the array's axes once its value has another shape, if factors can still tell them."""
    old, new = _strides(before), _strides(after)
    in_a_row = [joined(Factor(0, old[f.axis] * f.stride, f.size) for f in each) for each in axes]
    long = long_axes(after)
    wanted = [Factor(0, new[axis], after[axis]) for axis in long]
    if (cuts := common_cuts([*flat(in_a_row), *wanted], [math.prod(after)])) is None:
        return None

    def placed(factor: Factor) -> Factor:
        axis = next(axis for axis in long if new[axis] <= factor.stride)
        return Factor(axis, factor.stride // new[axis], factor.size)

    return tuple(joined(map(placed, cut(factors, cuts))) for factors in in_a_row)


def without(axes: Axes, gone: Collection[int]) -> Axes:
    """Leaves out the factors of these axes of the value."""
    return tuple(joined(f for f in factors if f.axis not in gone) for factors in axes)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
