"""Estimates of a pool's time, on the kernel and on XLA."""

import itertools
import math

from pallas_conv._src.kernels.cost import smooth_max
from pallas_conv._src.kernels.kernel import Allocation
from pallas_conv._src.kernels.pooling import geometry, tiles
from pallas_conv._src.kernels.pooling.geometry import Config
from pallas_conv._src.spec.coefficients import Section
from pallas_conv._src.spec.pooling import PoolSpec
from pallas_conv._src.util.integers import cdiv

_XLA_MAX_TAPS = 16  # a larger window takes it about as long as one axis after another would


class Pool(Section, key="pool"):
    """The kernel's coefficients, and XLA's. `python -m benchmarks.pooling --fit` fits them."""

    start: float
    traffic: float  # its time over that of a copy
    issue: float  # for each instruction
    row: float  # for each row that TMA copies
    row_byte: float  # and for each of its bytes
    xla_start: float
    xla_traffic: float
    xla_tap: float  # for each tap of each output, on one SM
    xla_search_tap: float  # for each tap that a gradient searches for the argmax
    xla_scatter: float  # for each value that it then scatters


def cycles(spec: PoolSpec, config: Config, allocation: Allocation) -> float:
    pooling, device = spec.pooling, spec.device
    rate, boxes = device.coefficients[Pool], tiles.boxes(pooling, config)
    issue = rate.issue * tiles.instructions(pooling, config)
    copy = sum(b.rows * (rate.row + rate.row_byte * b.block[-1] * b.dtype.itemsize) for b in boxes)
    rounds = cdiv(allocation.ctas, device.sms)
    waiting = cdiv(rounds, tiles.resident_ctas(boxes, device)) * (copy + issue)
    memory = rate.traffic * pooling.bytes / device.coefficients.physical.memory_bytes
    total = rate.start + smooth_max(memory, rounds * issue, rounds * copy, waiting)
    return total + _alignment_cycles(spec, config)


def _alignment_cycles(spec: PoolSpec, config: Config) -> float:
    """Counts the passes in which XLA pads or crops each array whose channels TMA cannot address."""
    total = 0.0
    for each in itertools.chain(*geometry.tilings(spec.pooling, config)):
        if each.aligned_shape != each.shape:
            size, aligned = math.prod(each.shape), math.prod(each.aligned_shape)
            total += copy_cycles(spec, (size + aligned) * each.dtype.itemsize)
    return total


def copy_cycles(spec: PoolSpec, traffic: float) -> float:
    """Returns the time of a kernel of XLA's that only moves bytes."""
    return spec.device.coefficients[Pool].xla_start + _xla_memory_cycles(spec, traffic)


def _xla_memory_cycles(spec: PoolSpec, traffic: float) -> float:
    coefficients = spec.device.coefficients
    return coefficients[Pool].xla_traffic * traffic / coefficients.physical.memory_bytes


def xla_cycles(spec: PoolSpec) -> float:
    """Estimates XLA's time. It reads taps one by one, and a maximum's gradient also scatters."""
    pooling, rate = spec.pooling, spec.device.coefficients[Pool]
    inputs, outputs = math.prod(pooling.x_shape), math.prod(pooling.y_shape)
    memory = _xla_memory_cycles(spec, (inputs + outputs) * pooling.dtype.itemsize)
    if pooling.computes == "dx" and pooling.operation == "max":
        work = outputs * (rate.xla_search_tap * pooling.taps + rate.xla_scatter)
        return 3 * rate.xla_start + 2 * memory + work / spec.device.sms
    taps = pooling.taps
    if taps > _XLA_MAX_TAPS and all(axis.stride == 1 for axis in pooling.axes):
        taps = sum(axis.taps for axis in pooling.axes)
    work = rate.xla_tap * (inputs if pooling.computes == "dx" else outputs) * taps
    return rate.xla_start + smooth_max(memory, work / spec.device.sms)
