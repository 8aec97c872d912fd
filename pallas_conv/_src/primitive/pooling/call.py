"""One pooling of a program, in the program's own shapes: the one parameter of the primitive."""

import dataclasses
import math
from typing import ClassVar, Literal

import numpy as np

from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.pooling import Operation, Pooling, PoolSpec
from pallas_conv._src.spec.problem import Axis


@dataclasses.dataclass(frozen=True)
class PoolCall:
    """A call of the pooling primitive, which takes and gives these arrays:

        computes        max                      sum
        y               x → y                    x → y
        y_and_argmax    x → y, argmax
        dx              dy, x, argmax → dx       dy → dx
        dy              dx, x, argmax → dy

    A kernel reads `argmax` and XLA reads `x`, so each call is right whatever ran the others.
    """

    operation: Operation
    computes: Literal["y", "y_and_argmax", "dx", "dy"]
    axes: tuple[Axis, ...]  # one for each dimension of `x`
    dtype: np.dtype
    interpret: bool
    divisor: float = 1.0  # of `y`
    x_is_fused: bool = False  # XLA would not store `x` or `dx`, if it ran the pool itself
    y_is_fused: bool = False  # the same holds for `y` or `dy`
    algorithm: ClassVar[str] = "auto"

    @property
    def x_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.x_shape if self.computes == "dx" else self.y_shape

    @property
    def pooled(self) -> range:
        """The dimensions from the first that has a window to the last."""
        windowed = [i for i, axis in enumerate(self.axes) if axis != Axis(axis.size)]
        return range(windowed[0], windowed[-1] + 1) if windowed else range(0)

    @property
    def pooling(self) -> Pooling:
        """The dimensions in front of the pooled ones are the batch, those behind the channels."""
        first, last = self.pooled.start, self.pooled.stop
        batch, channels = math.prod(self.x_shape[:first]), math.prod(self.x_shape[last:])
        axes = self.axes[first:last]
        if len(axes) == 1:  # a thread holds several rows, so signals stand in for them
            batch, axes = 1, (Axis(batch), *axes)
        axes = (Axis(),) * (3 - len(axes)) + axes
        return Pooling(
            self.operation, self.computes, batch, axes, channels, self.dtype, self.divisor
        )

    def spec(self, target: Device) -> PoolSpec:
        return PoolSpec(self.pooling, target, self.x_is_fused, self.y_is_fused)
