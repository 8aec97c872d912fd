"""One pooling or its gradient, in the single layout that its kernels take."""

import dataclasses
import math
from typing import Literal

import numpy as np

from pallas_conv._src.spec.problem import Axis

WINNER_DTYPE = np.dtype(np.uint8)
MAX_TAPS = 256  # so that a winner fits

type Operation = Literal["max", "sum"]


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The maximum or the sum of each window of `x`, which is `(batch, *sizes, channels)`.

    An output's winner is the tap that its gradient goes to, counted in row-major order. A maximum's
    `dx` is computed from `dy` and the winners, and a sum's from `dy` alone.
    """

    operation: Operation
    computes: Literal["y", "y_and_winners", "dx"]
    batch: int
    axes: tuple[Axis, ...]  # planes, rows and columns
    channels: int
    dtype: np.dtype
    divisor: float = 1.0  # of the result, which makes a sum an average

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def has_winners(self) -> bool:
        return self.operation == "max" and self.computes != "y"

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *(axis.size for axis in self.axes), self.channels)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.batch, *(axis.outputs for axis in self.axes), self.channels)

    @property
    def bytes(self) -> int:
        """Of all that is read and written."""
        inputs, outputs = math.prod(self.x_shape), math.prod(self.y_shape)
        winners = outputs * WINNER_DTYPE.itemsize if self.has_winners else 0
        return (inputs + outputs) * self.dtype.itemsize + winners
