"""Runs a pooling on its kernel, in the interpreter or in a module of its own."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import jax

from pallas_conv._src.planner.pooling import PoolPlan
from pallas_conv._src.primitive.building.modules import Function, Request
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.spec.device import Device


@dataclasses.dataclass(frozen=True)
class PoolRequest(Request):
    call: PoolCall

    @classmethod
    def of(cls, call: PoolCall, device: Device, avals: Iterable[Any], parameters: Any) -> Self:
        return cls._of(device, avals, parameters, call=call)

    def function(self) -> Function | None:
        plan = self.call.plan(self.device)
        return functools.partial(run, plan, self.call) if plan.config else None


def run(plan: PoolPlan, call: PoolCall, first: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    pooling, winners = call.pooling, rest[1:]
    shape = pooling.y_shape if call.computes == "dx" else pooling.x_shape
    arrays = [array.reshape(shape) for array in (first, *winners)]
    results = plan.run(pooling, *arrays, interpret=call.interpret)
    return [result.reshape(call.result_shape) for result in results]
