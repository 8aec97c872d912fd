"""The convolution that results are checked against: plain NumPy, in float64.

It shares no code with the kernels or with XLA, so it cannot share their mistakes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray


def conv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Sequence[int] | None = None,
    padding: Sequence[Sequence[int]] | None = None,
    dilation: Sequence[int] | None = None,
    lhs_dilation: Sequence[int] | None = None,
    groups: int = 1,
) -> NDArray[np.float64]:
    """Correlates `x` of `(N, *spatial, C)` with `w` of `(*taps, C // groups, K)`.

    Each option has one entry for each spatial axis. `padding` holds `(low, high)` pairs, which may
    be negative. The defaults are no padding, and one for the rest.
    """
    inputs = np.asarray(x).astype(np.float64)
    weights = np.asarray(w).astype(np.float64)
    *taps, group_channels, features = weights.shape
    ones = (1,) * len(taps)
    stride, dilation = stride or ones, dilation or ones

    inputs = _spread(inputs, lhs_dilation or ones, padding or [(0, 0)] * len(taps))
    batch, *sizes, _ = inputs.shape
    outputs = [
        max(0, (size - _span(count, spacing)) // step + 1) if size else 0
        for size, count, spacing, step in zip(sizes, taps, dilation, stride, strict=True)
    ]
    pixels = batch * int(np.prod(outputs))

    # Groups lead, so that each tap is one batched matrix product.
    weights = weights.reshape(*taps, group_channels, groups, features // groups).swapaxes(-3, -2)
    total = np.zeros((groups, pixels, features // groups))
    for tap in np.ndindex(*taps):
        window = _window(tap, dilation, outputs, stride)
        rows = inputs[window].reshape(pixels, groups, group_channels)
        total += rows.swapaxes(0, 1) @ weights[tap]
    return total.swapaxes(0, 1).reshape(batch, *outputs, features)


def gradients(
    x: ArrayLike,
    w: ArrayLike,
    dy: ArrayLike,
    *,
    stride: Sequence[int] | None = None,
    padding: Sequence[Sequence[int]] | None = None,
    dilation: Sequence[int] | None = None,
    lhs_dilation: Sequence[int] | None = None,
    groups: int = 1,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns the gradients in `x` and `w` of `sum(conv(x, w) * dy)`, with `conv`'s options."""
    inputs, weights, upstream = (np.asarray(array).astype(np.float64) for array in (x, w, dy))
    *taps, group_channels, features = weights.shape
    ones = (1,) * len(taps)
    stride, dilation = stride or ones, dilation or ones
    layout = lhs_dilation or ones, padding or [(0, 0)] * len(taps)

    spread = _spread(inputs, *layout)
    pixels = int(np.prod(upstream.shape[:-1]))
    sums = upstream.reshape(pixels, groups, features // groups).swapaxes(0, 1)
    d_spread, dw = np.zeros_like(spread), np.zeros_like(weights)
    for tap in np.ndindex(*taps):
        window = _window(tap, dilation, upstream.shape[1:-1], stride)
        rows = spread[window].reshape(pixels, groups, group_channels).transpose(1, 2, 0)
        dw[tap] = (rows @ sums).swapaxes(0, 1).reshape(group_channels, features)
        matrices = weights[tap].reshape(group_channels, groups, features // groups)
        d_rows = (sums @ matrices.transpose(1, 2, 0)).swapaxes(0, 1)
        d_spread[window] += d_rows.reshape(spread[window].shape)

    # Spreading the points' numbers, from 1, tells where each has gone.
    numbers = _spread(np.arange(1.0, inputs.size + 1).reshape(inputs.shape), *layout).astype(int)
    dx = np.zeros(inputs.size + 1)
    dx[numbers] = d_spread
    return dx[1:].reshape(inputs.shape), dw


def _window(
    tap: Sequence[int], dilation: Sequence[int], outputs: Sequence[int], stride: Sequence[int]
) -> tuple[slice, ...]:
    """Returns the points of the padded input that one tap reads."""
    return slice(None), *(
        slice(index * spacing, index * spacing + _span(count, step), step)
        for index, spacing, count, step in zip(tap, dilation, outputs, stride, strict=True)
    )


def _spread(
    x: NDArray[np.float64], spacings: Sequence[int], padding: Sequence[Sequence[int]]
) -> NDArray[np.float64]:
    """Puts zeros between and around the points of `x`; negative padding cuts points off."""
    for axis, (spacing, (low, high)) in enumerate(zip(spacings, padding, strict=True), start=1):
        size = max(0, low + _span(x.shape[axis], spacing) + high)
        places = low + spacing * np.arange(x.shape[axis])
        kept = (places >= 0) & (places < size)
        spread = np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]))
        spread.swapaxes(0, axis)[places[kept]] = x.swapaxes(0, axis)[kept]
        x = spread
    return x


def _span(count: int, spacing: int) -> int:
    return (count - 1) * spacing + 1 if count else 0
