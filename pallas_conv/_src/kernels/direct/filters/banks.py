"""Lays a box out in shared memory, so that a warp's threads read different banks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_conv._src.blocks.registers import THREADS, WARP
from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sm80 import views
from pallas_conv._src.blocks.sm80.views import Shape, View
from pallas_conv._src.util.integers import cdiv


class Planar(NamedTuple):
    """This is a box in float32, with a plane for each channel."""

    shape: Shape
    strides: Shape
    conflicts: float = 1  # its time to read over the least

    @property
    def size(self) -> int:
        return views.offset([n - 1 for n in self.shape], self.strides) + 1

    def view(self, ref: Any) -> View:
        return View(ref, self.shape, self.strides)


def storage(*boxes: Planar) -> Box:
    """Returns shared memory that holds any one of these."""
    return Box((max(box.size for box in boxes),), (0,), np.dtype(np.float32), None)


def every_thread(counts: Shape) -> tuple[np.ndarray, ...]:
    """Returns `thread_position` of all the threads, for the planner."""
    return np.unravel_index(np.minimum(np.arange(THREADS), math.prod(counts) - 1), counts)


def planar(box: Shape, readers: Sequence[Any]) -> Planar:
    """Pads the rows and the channels, so that the threads' positions fall in different banks."""
    images, planes, rows, columns, channels = box
    pads, copiers = np.arange(WARP)[:, None], every_thread(views.strips(box)[0].block)

    def strides(row_pad: Any, channel_pad: Any) -> tuple[Any, ...]:
        row = columns + row_pad
        return planes * rows * row, rows * row, row, 1, images * planes * rows * row + channel_pad

    def best(choices: tuple[Any, ...]) -> int:
        reading, copying = (_conflicts(views.offset(each, choices)) for each in (readers, copiers))
        return int(np.argmin(4 * reading + copying + pads[:, 0] / columns))

    # Until the channels have their own padding, it is what suits the copy.
    row_pad = best(strides(pads, (cdiv(WARP, channels) - strides(pads, 0)[-1]) % WARP))
    chosen = strides(row_pad, best(strides(row_pad, pads)) if channels > 1 else 0)
    return Planar(box, chosen, float(_conflicts(views.offset(readers, chosen))[0]))


def _conflicts(addresses: np.ndarray) -> np.ndarray:
    """Finds the most addresses in one bank, as a mean over the warps, for each row of threads."""
    warps = np.sort(addresses.reshape(-1, WARP))
    is_new = np.diff(warps, prepend=-1) != 0  # threads with one address share a read
    banks = warps % WARP + WARP * np.arange(len(warps))[:, None]
    counts = np.bincount(banks[is_new], minlength=warps.size)
    return counts.reshape(-1, THREADS // WARP, WARP).max(-1).mean(-1)
