"""Recognises upsampling by a whole factor in a matrix product, as `jax.image.resize` has it.

The matrix has one filter in every row, each time `factor` columns further on. Near its ends the
filter reaches past the image, and those columns are scaled so that they still add up to one.
"""

from typing import NamedTuple

import numpy as np

from pallas_conv._src.accelerate.graph import Node
from pallas_conv._src.accelerate.patterns import constants, dense
from pallas_conv._src.accelerate.patterns.dense import Side
from pallas_conv._src.spec.problem import Axis

_MAX_REACH = 4  # pixels that an output reads along an axis, as a cubic filter does
# JAX computes each sample's position in float32. Unless the factor is a power of two, the error of
# its weights grows by up to this much with each pixel along the axis.
_ROUNDING = 2.0**-22


class Filter(NamedTuple):
    """This upsamples one axis: it is a transposed convolution, and then a scale for each output."""

    axis: Axis
    taps: np.ndarray
    scales: np.ndarray


class Interpolation(NamedTuple):
    image: Side
    filter: Filter
    is_gradient: bool  # it goes from the larger image back to the smaller
    is_swapped: bool  # the `dot_general` has the matrix first


def find(product: Node) -> Interpolation | None:
    """Returns the upsampling, or the gradient of one, that a node is, if it is either."""
    if not dense.is_plain_product(product) or product.output.dtype != product.inputs[0].dtype:
        return None
    sides = dense.sides(product)
    image, weights = sorted(sides, key=lambda side: -side.value.ndim)
    if weights.value.ndim != 2 or len(weights.summed) != 1 or image.value.ndim < 3:
        return None
    small, large = sorted(weights.value.shape)
    if small < 2 or large == small or large % small:
        return None
    if (matrix := constants.evaluate(weights.value)) is None:
        return None
    found = _as_filter(matrix if len(matrix) == small else matrix.T, weights.value.dtype)
    is_gradient = weights.kept_size == small
    return found and Interpolation(image, found, is_gradient, is_swapped=image is sides[1])


def _as_filter(matrix: np.ndarray, dtype: np.dtype) -> Filter | None:
    """Returns the filter, rounded to `dtype`, of a matrix that has a row for each input pixel."""
    inputs, outputs = matrix.shape
    factor = outputs // inputs
    drift = np.arange(inputs)[:, None] if factor.bit_count() > 1 else 0
    tolerance = _ROUNDING * (8 + drift) * abs(matrix).max()
    rows, columns = np.nonzero(abs(matrix) > tolerance)
    if not np.isfinite(matrix).all() or not rows.size:
        return None
    offsets = columns - factor * rows
    first, count = int(offsets.min()), int(np.ptp(offsets)) + 1
    if first > 0 or not factor <= count + first or count > _MAX_REACH * factor:
        return None

    # The taps are read from an early row, where JAX's error is small, but past the scaled edge.
    row = (count - 1) // factor * 2
    if row >= inputs or factor * row + first + count > outputs:
        return None
    taps = matrix[row, factor * row + first :][:count]
    rounded_taps, rounded = (each.astype(dtype).astype(np.float32) for each in (taps, matrix))
    inside, unscaled = (_banded(each, first, matrix.shape) for each in (np.ones(count), taps))
    lacks_taps = inside.sum(0) < np.bincount(np.arange(count) % factor)[_phases(matrix, first)]

    def scales(wanted: np.ndarray, unscaled: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(lacks_taps, wanted.sum(0) / unscaled.sum(0), 1).astype(np.float32)

    if not np.all(abs(unscaled * scales(matrix, unscaled) - matrix) <= tolerance):
        return None
    axis = Axis(inputs, count, low=first + count - 1, high=factor - 1 - first, lhs_dilation=factor)
    return Filter(
        axis, rounded_taps[::-1], scales(rounded, _banded(rounded_taps, first, matrix.shape))
    )


def _phases(matrix: np.ndarray, first: int) -> np.ndarray:
    """Returns, for each output pixel, the index of the first tap that falls on an input."""
    inputs, outputs = matrix.shape
    return (np.arange(outputs) - first) % (outputs // inputs)


def _banded(taps: np.ndarray, first: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a filter's matrix, in whose first row the taps begin at the column `first`."""
    inputs, outputs = shape
    tap = np.arange(outputs) - first - outputs // inputs * np.arange(inputs)[:, None]
    return np.where((tap >= 0) & (tap < len(taps)), taps.take(tap, mode="clip"), 0)
