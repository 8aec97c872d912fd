"""A pooling kernel's work tile, and the boxes of each array that it needs."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from pallas_conv._src.blocks.registers import spread_layout
from pallas_conv._src.blocks.shared import Box, Layout
from pallas_conv._src.spec.pooling import ARGMAX_DTYPE, Pooling
from pallas_conv._src.spec.problem import Axis, channel_multiple, span
from pallas_conv._src.util.integers import cdiv, round_up

LANES = 512  # four neighbouring channels for each thread
ROW_AXIS = 2  # of (image, plane, row, column, channel)
_LINE_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Config:
    """A work tile of outputs. In a gradient each stands for one stride of `dx` along every axis."""

    images: int  # images × columns × channels is LANES
    rows: int
    columns: int
    channels: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, self.channels)

    @property
    def layout(self) -> Layout:
        return spread_layout((self.images, 1, 1, self.columns, self.channels))


class Tiling(NamedTuple):
    """Work tile `i` needs `block` elements of an array, from `i * pitch - low` on."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pitch: tuple[int, ...]
    block: tuple[int, ...]
    low: tuple[int, ...] = (0,) * 5

    @property
    def joined(self) -> int:
        """How many pixels TMA moves as one. It takes as long for a short row as for a full line."""
        *_, columns, channels = self.shape
        if self.block[-1] != channels:
            return 1
        return math.gcd(
            columns, self.pitch[-2], max(1, _LINE_BYTES // (channels * self.dtype.itemsize))
        )

    @property
    def skipped(self) -> int:
        """The columns in front of the block that come with it."""
        return -self.low[-2] % self.joined

    @property
    def box(self) -> Box:
        *outer, columns, channels = self.block
        block = (*outer, cdiv(self.skipped + columns, self.joined), self.joined * channels)
        return Box(block, tuple(range(len(block))), self.dtype, None)

    @property
    def aligned_shape(self) -> tuple[int, ...]:
        """The array's shape, with as many channels as TMA needs."""
        return (*self.shape[:-1], round_up(self.shape[-1], channel_multiple(self.dtype)))


def extents(pooling: Pooling) -> tuple[int, ...]:
    """Returns the shape that the work tiles cover."""
    if pooling.computes == "dx":
        return tuple(map(cdiv, pooling.x_shape, strides(pooling)))
    return pooling.y_shape


def grid(pooling: Pooling, config: Config) -> tuple[int, ...]:
    return tuple(map(cdiv, extents(pooling), config.shape))


def strides(pooling: Pooling) -> tuple[int, ...]:
    return (1, *(axis.stride for axis in pooling.axes), 1)


def reach(axis: Axis) -> tuple[int, int]:
    """Counts the outputs before and after output `o` that read one of the inputs of stride `o`."""
    return (axis.taps - 1 - axis.low) // axis.stride, cdiv(axis.low, axis.stride)


def tilings(pooling: Pooling, config: Config) -> tuple[list[Tiling], list[Tiling]]:
    """Returns the tilings of the kernel's inputs, and of its outputs."""
    pitch = tuple(
        size * stride for size, stride in zip(config.shape, strides(pooling), strict=True)
    )
    x = Tiling(pooling.x_shape, pooling.dtype, pitch, pitch)
    y = Tiling(pooling.y_shape, pooling.dtype, config.shape, config.shape)
    axes = list(zip(pooling.axes, config.shape[1:-1], strict=True))
    if pooling.computes == "dx":
        y = _with_halo(y, [n + sum(reach(a)) for a, n in axes], [reach(a)[0] for a, _ in axes])
    else:
        x = _with_halo(
            x, [span(n, a.stride) + a.taps - 1 for a, n in axes], [a.low for a, _ in axes]
        )
    pooled = [y, y._replace(dtype=ARGMAX_DTYPE)] if pooling.has_argmax else [y]
    return (pooled, [x]) if pooling.computes == "dx" else ([x], pooled)


def _with_halo(tiling: Tiling, sizes: list[int], lows: list[int]) -> Tiling:
    images, *_, channels = tiling.block
    return tiling._replace(block=(images, *sizes, channels), low=(0, *lows, 0))
