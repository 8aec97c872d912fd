"""The pooling kernel's tiles, and which of them fit."""

import itertools
import math
from collections.abc import Iterator

from pallas_conv._src.blocks.shared import Box, buffer_room
from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.kernels import tiling
from pallas_conv._src.kernels.kernel import Allocation
from pallas_conv._src.kernels.pooling import geometry
from pallas_conv._src.kernels.pooling.geometry import LANES, ROW_AXIS, Config
from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.pooling import ARGMAX_DTYPE, Pooling, PoolSpec
from pallas_conv._src.spec.problem import channel_multiple

_MAX_ROWS = (1, 2, 4, 8)  # each takes registers
_MAX_INSTRUCTIONS = 4000  # all are unrolled, and take time to compile
_MAX_RESIDENT_CTAS = 4  # for which there are registers
_CTA_INSTRUCTIONS = 150


def why_not(spec: PoolSpec) -> str | None:
    """Refuses a pass whose partner has no tile, since only XLA would then use the argmax."""
    if all(any(allocate(each, config) for config in candidates(each)) for each in spec.together):
        return None
    return "its window is too large for a tile"


def candidates(spec: PoolSpec) -> Iterator[Config]:
    pooling = spec.pooling
    narrowest = channel_multiple(ARGMAX_DTYPE if pooling.has_argmax else pooling.dtype)
    widest = max(narrowest, 2 * pooling.channels - 1)
    all_rows = tiling.even_sizes(geometry.extents(pooling)[ROW_AXIS], _MAX_ROWS)
    sizes = tiling.powers_of_two(tma.MAX_EXTENT)
    for channels, columns, rows in itertools.product(reversed(sizes), reversed(sizes), all_rows):
        if narrowest <= channels <= widest and channels * columns <= LANES:
            yield Config(LANES // (channels * columns), rows, columns, channels)


def allocate(spec: PoolSpec, config: Config) -> Allocation | None:
    needed = boxes(spec.pooling, config)
    if (
        max(size for box in needed for size in box.block) > tma.MAX_EXTENT
        or resident_ctas(needed, spec.device) == 0
        or instructions(spec.pooling, config) > _MAX_INSTRUCTIONS
    ):
        return None
    return Allocation(ctas=math.prod(geometry.grid(spec.pooling, config)), warpgroups=1)


def boxes(pooling: Pooling, config: Config) -> list[Box]:
    return [each.box for each in itertools.chain(*geometry.tilings(pooling, config))]


def resident_ctas(boxes: list[Box], device: Device) -> int:
    """Counts the CTAs that fit on an SM at one time."""
    assert device.architecture
    size = sum(box.buffer_bytes(1) for box in boxes)
    return min(_MAX_RESIDENT_CTAS, buffer_room(device.architecture) // size)


def instructions(pooling: Pooling, config: Config) -> float:
    """Estimates the instructions of one thread for one work tile."""
    planes, rows, columns = pooling.axes
    registers = pooling.dtype.itemsize  # that a thread's four channels take
    if pooling.computes == "dx":
        stores = config.rows * math.prod(geometry.strides(pooling))
        term = 8 + 2 * registers if pooling.has_argmax else 4
        return _CTA_INSTRUCTIONS + 3 * stores + term * config.rows * pooling.taps
    input_rows = min(config.rows * rows.taps, (config.rows - 1) * rows.stride + rows.taps)
    reads = planes.taps * input_rows * columns.taps
    joins = reads - planes.taps * input_rows + config.rows * (planes.taps * rows.taps - 1)
    join = 8 if pooling.operation == "sum" else registers * (5 if pooling.has_argmax else 1)
    return _CTA_INSTRUCTIONS + 2 * reads + join * joins
