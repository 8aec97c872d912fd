"""The sliding register window: one row of taps over one tile, on the CUDA cores."""

from collections.abc import Callable, Sequence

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
    for phase in sorted({tap * dilation % stride for tap in range(len(weights))}):
        taps = [tap for tap in range(len(weights)) if tap * dilation % stride == phase]
        row = read(phase, outputs + taps[-1] * dilation // stride, stride).astype(acc.dtype)
        for tap in taps:
            shift = tap * dilation // stride
            window = row[(slice(None),) * axis + (slice(shift, shift + outputs),)]
            # Mosaic broadcasts only along new axes. This too just names the same registers again.
            weight = lax.concatenate([weights[tap].astype(acc.dtype)] * outputs, axis)
            acc += weight * window
    return acc
