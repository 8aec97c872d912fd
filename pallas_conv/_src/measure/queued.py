"""Times short launches by the GPU's own clock, without a profiler and without the host's time.

A launch can take the host longer to start than a small layer takes the GPU to run. So the GPU
pauses while a burst of launches queues up. A late host or another process can only lengthen a
burst, so the shortest of a few is taken.
"""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_conv._src.measure.timing import Launch

RESOLUTION_MICROSECONDS = 2  # two launches whose times are nearer than this may be ranked wrongly

_BURST_MICROSECONDS, _MAX_CALLS = 1000, 8
_ROUNDS = 3
_HOST_SLACK = 2  # a pause outlasts the host's expected time by this factor


class _Burst(NamedTuple):
    """These are the microseconds of each call in a burst."""

    gpu: float
    host: float  # to queue it


def microseconds(launches: Sequence[Launch], gpu: Any) -> list[float]:
    """Returns each launch's time. Each must have run before, and they take turns."""
    bursts = [[_burst(launch, gpu, calls=1, pause=0)] for launch in launches]
    shortest = min(first.gpu for [first] in bursts)
    calls = min(_MAX_CALLS, math.ceil(_BURST_MICROSECONDS / shortest))

    turns = list(zip(launches, bursts, strict=True))
    for _ in range(_ROUNDS):
        for launch, own in turns:
            own.append(_burst(launch, gpu, calls, pause=_HOST_SLACK * calls * own[-1].host))
        turns.reverse()  # whoever goes second finds a warmer chip
    return [min(burst.gpu for burst in own) for own in bursts]


def _burst(launch: Launch, gpu: Any, calls: int, pause: float) -> _Burst:
    from pallas_conv._src.measure import clock  # a kernel, which a new JAX may fail to import

    lengths = jax.device_put([np.int32([pause]), np.int32([0])], gpu)
    before = clock.pause(lengths[0])
    began = perf_counter()
    for _ in range(calls):
        launch.start()
    after = clock.pause(lengths[1])
    host = 1e6 * (perf_counter() - began)
    first, last = jax.device_get([before, after])
    [elapsed] = last[:1] - first[1:]  # from the end of one pause to the beginning of the other
    return _Burst(int(elapsed) / calls, host / calls)
