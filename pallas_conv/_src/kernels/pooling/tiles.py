"""The pooling kernel's tiles: which fit, and how long each would take."""

import itertools
import math
from collections.abc import Iterator

from pallas_conv._src.blocks.shared import Box, buffer_room
from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.kernels import cost, tiling
from pallas_conv._src.kernels.pooling import geometry
from pallas_conv._src.kernels.pooling.geometry import LANES, ROW_AXIS, Config
from pallas_conv._src.spec.coefficients import CostCoefficients, Section
from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.pooling import WINNER_DTYPE, Pooling
from pallas_conv._src.spec.problem import channel_multiple
from pallas_conv._src.util.integers import cdiv

_MAX_ROWS = (1, 2, 4, 8)  # each takes registers
_MAX_INSTRUCTIONS = 4000  # all are unrolled, and take time to compile
_MAX_RESIDENT_CTAS = 4  # for which there are registers
_CTA_INSTRUCTIONS = 150


class Pool(Section, key="pool"):
    """The pooling kernel's, and XLA's. `python -m benchmarks.pooling --fit` fits these."""

    start: float
    traffic: float  # its time over that of a copy
    issue: float  # for each instruction
    row: float  # of TMA, like the next
    row_byte: float
    xla_start: float
    xla_traffic: float
    xla_tap: float  # for each tap of each output, on one multiprocessor, like the next two
    xla_search_tap: float  # for a winner
    xla_scatter: float  # for each winner


def candidates(pooling: Pooling, device: Device) -> Iterator[Config]:
    """Those that fit."""
    narrowest = channel_multiple(WINNER_DTYPE if pooling.has_winners else pooling.dtype)
    widest = max(narrowest, 2 * pooling.channels - 1)
    all_rows = tiling.even_sizes(geometry.extents(pooling)[ROW_AXIS], _MAX_ROWS)
    sizes = tiling.powers_of_two(tma.MAX_EXTENT)
    for channels, columns, rows in itertools.product(reversed(sizes), reversed(sizes), all_rows):
        if not narrowest <= channels <= widest or channels * columns > LANES:
            continue
        config = Config(LANES // (channels * columns), rows, columns, channels)
        boxes = _boxes(pooling, config)
        if (
            max(size for box in boxes for size in box.block) <= tma.MAX_EXTENT
            and _resident_ctas(boxes, device) > 0
            and _instructions(pooling, config) <= _MAX_INSTRUCTIONS
        ):
            yield config


def cycles(
    pooling: Pooling, config: Config, coefficients: CostCoefficients, device: Device
) -> float:
    rate, boxes = coefficients[Pool], _boxes(pooling, config)
    issue = rate.issue * _instructions(pooling, config)
    copy = sum(b.rows * (rate.row + rate.row_byte * b.block[-1] * b.dtype.itemsize) for b in boxes)
    rounds = cdiv(math.prod(geometry.grid(pooling, config)), device.sms)
    waiting = cdiv(rounds, _resident_ctas(boxes, device)) * (copy + issue)
    memory = rate.traffic * pooling.bytes / coefficients.physical.memory_bytes
    total = rate.start + cost.smooth_max(memory, rounds * issue, rounds * copy, waiting)
    return total + _alignment_cycles(pooling, config, coefficients)


def copy_cycles(coefficients: CostCoefficients, traffic: float) -> float:
    """The time of a kernel of XLA's that only moves bytes."""
    return (
        coefficients[Pool].xla_start
        + coefficients[Pool].xla_traffic * traffic / coefficients.physical.memory_bytes
    )


def _alignment_cycles(pooling: Pooling, config: Config, coefficients: CostCoefficients) -> float:
    """XLA pads each input whose channels TMA cannot address, and crops each such output."""
    total = 0.0
    for each in itertools.chain(*geometry.tilings(pooling, config)):
        if each.aligned_shape != each.shape:
            size, aligned = math.prod(each.shape), math.prod(each.aligned_shape)
            total += copy_cycles(coefficients, (size + aligned) * each.dtype.itemsize)
    return total


def _boxes(pooling: Pooling, config: Config) -> list[Box]:
    return [each.box for each in itertools.chain(*geometry.tilings(pooling, config))]


def _resident_ctas(boxes: list[Box], device: Device) -> int:
    """How many fit on a multiprocessor at one time."""
    assert device.architecture
    size = sum(box.buffer_bytes(1) for box in boxes)
    return min(_MAX_RESIDENT_CTAS, buffer_room(device.architecture) // size)


def _instructions(pooling: Pooling, config: Config) -> float:
    """Roughly, for one thread and one work tile."""
    planes, rows, columns = pooling.axes
    registers = pooling.dtype.itemsize  # that a thread's four channels take
    if pooling.computes == "dx":
        stores = config.rows * math.prod(geometry.strides(pooling))
        term = 8 + 2 * registers if pooling.has_winners else 4
        return _CTA_INSTRUCTIONS + 3 * stores + term * config.rows * pooling.taps
    input_rows = min(config.rows * rows.taps, (config.rows - 1) * rows.stride + rows.taps)
    reads = planes.taps * input_rows * columns.taps
    joins = reads - planes.taps * input_rows + config.rows * (planes.taps * rows.taps - 1)
    join = 8 if pooling.operation == "sum" else registers * (5 if pooling.has_winners else 1)
    return _CTA_INSTRUCTIONS + 2 * reads + join * joins
