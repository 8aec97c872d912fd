"""Compares shapes without their axes of length 1."""

from collections.abc import Sequence


def long_axes(shape: Sequence[int]) -> list[int]:
    """Returns the axes whose length is not 1."""
    return [axis for axis, size in enumerate(shape) if size != 1]


def differ_by_unit_axes(a: Sequence[int], b: Sequence[int]) -> bool:
    """Returns whether two shapes are equal but for axes of length 1."""
    return [size for size in a if size != 1] == [size for size in b if size != 1]
