"""Slides a window of registers over a tile, for one row of taps, on the CUDA cores."""

import operator
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import lax


def slide(
    acc: jax.Array,
    read: Callable[[int, int, int], jax.Array],
    weights: Sequence[jax.Array],
    *,
    axis: int,
    stride: int = 1,
    dilation: int = 1,
) -> jax.Array:
    """Adds `weights[tap] * row[i * stride + tap * dilation]` to `acc[i]` along `axis`.

    `read(first, count, step)` brings `count` positions of the row into registers. Each is read
    once and serves every tap that meets it, which is free when `axis` stays within a thread
    (see `lane_layout`). A weight has the shape of `acc`, but length 1 along `axis`.
    """
    outputs = acc.shape[axis]

    def read_wide(first: int, count: int, step: int) -> jax.Array:
        return read(first, count, step).astype(acc.dtype)

    for tap, window in tap_windows(read_wide, outputs, len(weights), axis, stride, dilation):
        # Mosaic broadcasts only along new axes. This too just names the same registers again.
        weight = lax.concatenate([weights[tap].astype(acc.dtype)] * outputs, axis)
        acc += weight * window
    return acc


def tap_windows[T](
    read: Callable[[int, int, int], T],
    outputs: int,
    taps: int,
    axis: int,
    stride: int = 1,
    dilation: int = 1,
) -> Iterator[tuple[int, T]]:
    """Yields each tap with the positions of the row that it meets. `read` may give a pytree.

    The taps that share a read come together, so with a stride they are not in order.
    """
    for phase in sorted({tap * dilation % stride for tap in range(taps)}):
        sharing = [tap for tap in range(taps) if tap * dilation % stride == phase]
        row = read(phase, outputs + sharing[-1] * dilation // stride, stride)
        for tap in sharing:
            shift = tap * dilation // stride
            index = (slice(None),) * axis + (slice(shift, shift + outputs),)
            yield tap, jax.tree.map(operator.itemgetter(index), row)
