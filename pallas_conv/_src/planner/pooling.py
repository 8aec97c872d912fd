"""Chooses what runs a pooling: the kernel and its tile, or XLA and the reason."""

import dataclasses
import functools
import math
from typing import Any

import jax

from pallas_conv._src.kernels import cost, registry
from pallas_conv._src.spec.coefficients import CostCoefficients
from pallas_conv._src.spec.device import Device, why_auto_is_off
from pallas_conv._src.spec.pooling import Pooling
from pallas_conv._src.spec.problem import MAX_ELEMENTS
from pallas_conv._src.util.integers import round_up

_MIN_SPEED_UP = 1.1  # and one more start, since each kernel takes time to compile
_XLA_MAX_TAPS = 16  # a larger window takes it about as long as one axis after another would


@dataclasses.dataclass(frozen=True)
class PoolPlan:
    reason: str
    config: Any = None  # the kernel's. Without one XLA runs

    def run(self, pooling: Pooling, *arrays: jax.Array, interpret: bool) -> list[jax.Array]:
        from pallas_conv._src.kernels.pooling import sm90  # which needs the kernels to be on

        return sm90.run(pooling, self.config, *arrays, interpret=interpret)


def plan(pooling: Pooling, device: Device, unfused: tuple[int, ...], may_yield: bool) -> PoolPlan:
    """`unfused` has the bytes of each array that only a kernel makes XLA store."""
    if reason := registry.why_off or why_auto_is_off():
        return PoolPlan(reason)
    if not device.hopper:
        return PoolPlan(f"the pooling kernel needs a Hopper GPU, and the target is {device.name}")
    shapes = pooling.x_shape, pooling.y_shape
    if (
        max(math.prod(pixels) * round_up(channels, 16) for *pixels, channels in shapes)
        > MAX_ELEMENTS
    ):
        return PoolPlan("an array has 2³¹ elements or more")
    if may_yield and all(axis.outputs == 1 for axis in pooling.axes if axis.taps > 1):
        return PoolPlan("it has one window, which is a plain reduction")
    if not all(ranked(each, device) for each in _together(pooling)):
        return PoolPlan("its window is too large for a tile")
    if may_yield and xla_is_as_fast(pooling, device, unfused):
        return PoolPlan("it is expected to be as fast as the kernel here")
    return PoolPlan("it runs on a sliding window in registers", next(iter(ranked(pooling, device))))


@functools.lru_cache(maxsize=1024)
def ranked(pooling: Pooling, device: Device) -> dict[Any, float]:
    """The cycles of each configuration that fits, the fastest first."""
    from pallas_conv._src.kernels.pooling import tiles

    times = {
        config: tiles.cycles(pooling, config, device.coefficients, device)
        for config in tiles.candidates(pooling, device)
    }
    return dict(sorted(times.items(), key=lambda item: item[1]))


def xla_is_as_fast(pooling: Pooling, device: Device, unfused: tuple[int, ...]) -> bool:
    from pallas_conv._src.kernels.pooling import tiles

    coefficients, passes = device.coefficients, _together(pooling)
    ours = sum(min(ranked(each, device).values()) for each in passes)
    ours += sum(tiles.copy_cycles(coefficients, 2 * size) for size in unfused)
    theirs = sum(xla_cycles(each, coefficients, device) for each in passes)
    return theirs < _MIN_SPEED_UP * ours + coefficients[tiles.Pool].start


def xla_cycles(pooling: Pooling, coefficients: CostCoefficients, device: Device) -> float:
    """XLA reads each output's taps one by one. A maximum's gradient searches, and scatters."""
    from pallas_conv._src.kernels.pooling import tiles

    rate, outputs = coefficients[tiles.Pool], math.prod(pooling.y_shape)
    traffic = (math.prod(pooling.x_shape) + outputs) * pooling.dtype.itemsize
    memory = rate.xla_traffic * traffic / coefficients.physical.memory_bytes
    taps = pooling.taps
    if taps > _XLA_MAX_TAPS and all(axis.stride == 1 for axis in pooling.axes):
        taps = sum(axis.taps for axis in pooling.axes)
    if pooling.computes != "dx":
        work = rate.xla_tap * outputs * taps
    elif pooling.operation == "sum":
        work = rate.xla_tap * math.prod(pooling.x_shape) * taps
    else:
        work = outputs * (rate.xla_search_tap * pooling.taps + rate.xla_scatter)
        return 3 * rate.xla_start + 2 * memory + work / device.sms
    return rate.xla_start + cost.smooth_max(memory, work / device.sms)


def _together(pooling: Pooling) -> list[Pooling]:
    """The pass that stores the winners and the one that reads them gain only as a pair."""
    if not pooling.has_winners:
        return [pooling]
    forward = dataclasses.replace(pooling, computes="y_and_winners")
    return [forward, dataclasses.replace(pooling, computes="dx")]
