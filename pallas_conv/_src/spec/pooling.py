"""One pooling or its gradient, in the single layout that its kernels take."""

import dataclasses
import math
from typing import Literal

import jax
import numpy as np

from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.problem import Axis

ARGMAX_DTYPE = np.dtype(np.uint8)
MAX_TAPS = 256  # so that an argmax fits

type Operation = Literal["max", "sum"]


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The maximum or the sum of each window of `x`, which is `(batch, *sizes, channels)`.

    An output's argmax is the tap that its gradient goes to, counted in row-major order. A maximum's
    `dx` is computed from `dy` and the argmax, and a sum's from `dy` alone.
    """

    operation: Operation
    computes: Literal["y", "y_and_argmax", "dx", "dy"]  # "dy" is a maximum's tangent
    batch: int
    axes: tuple[Axis, ...]  # planes, rows and columns
    channels: int
    dtype: np.dtype
    divisor: float = 1.0  # of the result, which makes a sum an average

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def has_argmax(self) -> bool:
        return self.operation == "max" and self.computes != "y"

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *(axis.size for axis in self.axes), self.channels)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.batch, *(axis.outputs for axis in self.axes), self.channels)

    @property
    def bytes(self) -> int:
        """The size of all that is read and written."""
        inputs, outputs = math.prod(self.x_shape), math.prod(self.y_shape)
        argmax = outputs * ARGMAX_DTYPE.itemsize if self.has_argmax else 0
        return (inputs + outputs) * self.dtype.itemsize + argmax


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """All that a pool's plan depends on."""

    pooling: Pooling
    device: Device
    x_is_fused: bool = False  # XLA would not store `x` or `dx`, if it ran the pool itself
    y_is_fused: bool = False  # the same holds for `y` or `dy`

    @property
    def together(self) -> list["PoolSpec"]:
        """The passes that gain only together: one stores the argmax, and the other reads it."""
        if not self.pooling.has_argmax:
            return [self]
        forward = dataclasses.replace(self.pooling, computes="y_and_argmax")
        backward = dataclasses.replace(self.pooling, computes="dx")
        return [dataclasses.replace(self, pooling=each) for each in (forward, backward)]

    @property
    def input_types(self) -> list[jax.ShapeDtypeStruct]:
        """The types of a kernel's inputs: `x`, or `dy` and any argmax."""
        pooling = self.pooling
        if pooling.computes != "dx":
            return [jax.ShapeDtypeStruct(pooling.x_shape, pooling.dtype)]
        dtypes = [pooling.dtype, ARGMAX_DTYPE] if pooling.has_argmax else [pooling.dtype]
        return [jax.ShapeDtypeStruct(pooling.y_shape, dtype) for dtype in dtypes]
