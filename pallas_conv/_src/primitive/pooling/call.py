"""One pooling of a program, in the program's own shapes: the one parameter of the primitive."""

import dataclasses
import math
from typing import Literal

import numpy as np

from pallas_conv._src.planner import pooling as planner
from pallas_conv._src.planner.pooling import PoolPlan
from pallas_conv._src.spec import device
from pallas_conv._src.spec.pooling import Operation, Pooling
from pallas_conv._src.spec.problem import Axis


@dataclasses.dataclass(frozen=True)
class PoolCall:
    """What the primitive takes and gives:

        computes        max                      sum
        y               x → y                    x → y
        y_and_winners   x → y, winners
        dx              dy, x, winners → dx      dy → dx
        dy              dx, x, winners → dy

    A kernel reads `winners` and XLA reads `x`, so each call is right whatever ran the others.
    """

    operation: Operation
    computes: Literal["y", "y_and_winners", "dx", "dy"]
    axes: tuple[Axis, ...]  # one for each dimension of `x`
    dtype: np.dtype
    interpret: bool
    divisor: float = 1.0  # of `y`
    x_is_fused: bool = False  # XLA would not store `x` or `dx`, like the next
    y_is_fused: bool = False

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
        places = [i for i, axis in enumerate(self.axes) if axis != Axis(axis.size)]
        return range(places[0], places[-1] + 1) if places else range(0)

    @property
    def pooling(self) -> Pooling:
        """The dimensions in front of the pooled ones are the batch, those behind the channels."""
        assert self.computes != "dy"
        first, last = self.pooled.start, self.pooled.stop
        batch, channels = math.prod(self.x_shape[:first]), math.prod(self.x_shape[last:])
        axes = self.axes[first:last]
        if len(axes) == 1:  # a thread holds several rows, so signals stand in for them
            batch, axes = 1, (Axis(batch), *axes)
        axes = (Axis(),) * (3 - len(axes)) + axes
        return Pooling(
            self.operation, self.computes, batch, axes, channels, self.dtype, self.divisor
        )

    def plan(self, target: device.Device) -> PoolPlan:
        if self.computes == "dy":
            return PoolPlan("no kernel computes a maximum's tangent")
        shapes = (self.x_shape, self.x_is_fused), (self.y_shape, self.y_is_fused)
        unfused = tuple(math.prod(shape) * self.dtype.itemsize for shape, fused in shapes if fused)
        target = device.interpreted() if self.interpret else target
        return planner.plan(self.pooling, target, unfused, may_yield=not self.interpret)
