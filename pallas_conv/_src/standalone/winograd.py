"""Runs the four stages of Winograd's F(2,3), each as a kernel of its own on whole arrays.

`axis` is the spatial axis that is transformed, counted from zero. The convolution kernel runs the
last three stages as one, so that their arrays never reach global memory.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_conv._src.blocks import winograd
from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, unravel
from pallas_conv._src.blocks.matrix import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sm90.accumulators import Accumulator, tf32_parts
from pallas_conv._src.blocks.sm90.pipeline import cooperative_pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.tilewise import SIDE, map_tiles
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.spec import device
from pallas_conv._src.spec.dtypes import FLOAT32, FLOATS, TRAITS, traits

_HALVES = [dtype.name for dtype, row in TRAITS.items() if row.is_paired]
_FLOATS = [dtype.name for dtype in TRAITS if dtype in FLOATS]
_CONSUMERS, _FEATURES, _SLOTS = 2, 128, 4  # of the GEMMs, whose consumers share the weights


def winograd_weights(w: jax.Array, *, axis: int = 0, interpret: bool = False) -> jax.Array:
    """Puts the four products' weights in place of the three taps of `axis`, in `(*taps, C, K)`."""
    _check("w", w, "(*taps, C, K)", 2, axis, _HALVES)
    if w.shape[axis] != 3:
        raise ValueError(f"w must have three taps along axis {axis}; got shape {w.shape}")
    return _weights(w, axis, interpret)


def winograd_input(
    x: jax.Array, *, axis: int = 0, padding: Sequence[int] = (0, 0), interpret: bool = False
) -> jax.Array:
    """Makes the four products' inputs, `(4, N, *spatial, C)`, from `x` of `(N, *spatial, C)`.

    Along `axis`, which gets `padding = (low, high)` zeros, there is one for each pair of outputs.
    """
    _check("x", x, "(N, *spatial, C)", 2, axis, _HALVES)
    ((low, high),) = _pairs([padding], 1, "a (low, high) pair", padding)
    if (outputs := low + x.shape[1 + axis] + high - 2) < 1:
        raise ValueError(f"x must be at least 3 long on axis {axis}, padded; got {outputs + 2}")
    return _input(x, 1 + axis, low, pl.cdiv(outputs, 2), interpret)


def winograd_matmul(
    inputs: jax.Array,
    weights: jax.Array,
    *,
    axis: int = 0,
    padding: Sequence[Sequence[int]] | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Multiplies the two transforms' results into four products: `(4, N, *spatial, K)`, float32.

    Each sums over the channels and over the other axes' taps. `padding` holds a `(low, high)` pair
    for each of those other axes.
    """
    _check("inputs", inputs, "(4, N, *spatial, C)", 3, axis, _HALVES)
    _check("weights", weights, "(*taps, C, K)", 2, axis, (inputs.dtype.name,))
    found = (len(inputs), weights.shape[axis], weights.ndim + 1, weights.shape[-2])
    if found != (4, 4, inputs.ndim, inputs.shape[-1]):
        raise ValueError(
            f"inputs must be (4, N, *spatial, C), and weights (*taps, C, K) with 4 along axis "
            f"{axis}; got shapes {inputs.shape} and {weights.shape}"
        )
    others = weights.ndim - 3
    wanted = f"a (low, high) pair for each of the {others} other axes"
    pairs = _pairs([(0, 0)] * others if padding is None else padding, others, wanted, padding)
    pairs.insert(axis, (0, 0))
    taps = _with(weights.shape[:-2], axis, 1)
    axes = zip(inputs.shape[2:-1], taps, pairs, strict=True)
    outputs = tuple(size + sum(pair) - count + 1 for size, count, pair in axes)
    if min(outputs) < 1:
        raise ValueError(f"taps {taps} do not fit in inputs of shape {inputs.shape} and {padding=}")
    return _matmul(inputs, weights, axis, tuple(low for low, _ in pairs), outputs, interpret)


def winograd_output(
    products: jax.Array,
    *,
    axis: int = 0,
    size: int | None = None,
    out_dtype: DTypeLike | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Makes two outputs along `axis` from each four `products`, of `(4, N, *spatial, K)`.

    An odd `size` along that axis leaves out the last.
    """
    _check("products", products, "(4, N, *spatial, K)", 3, axis, _FLOATS)
    if len(products) != 4:
        raise ValueError(f"products must be (4, N, *spatial, K); got shape {products.shape}")
    even = 2 * products.shape[2 + axis]
    if size not in (None, even - 1, even):
        raise ValueError(f"size must be {even - 1} or {even} for these products; got {size}")
    if (dtype := jnp.dtype(out_dtype or products.dtype)).name not in _FLOATS:
        raise TypeError(f"out_dtype must be {' or '.join(_FLOATS)}; got {dtype}")
    return _output(products, 1 + axis, int(size or even), dtype, interpret)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _weights(w: jax.Array, axis: int, interpret: bool) -> jax.Array:
    lifted = w.reshape(math.prod(w.shape[:axis]), 3, -1, w.shape[-2], 1, w.shape[-1])
    sms = device.kernel_sms(interpret)
    result = transform_weights(lifted, transpose=False, reverse=False, sms=sms, interpret=interpret)
    return result[..., : w.shape[-1]].reshape(_with(w.shape, axis, 4))


def transform_weights(
    w: jax.Array, *, transpose: bool, reverse: bool, sms: int, interpret: bool
) -> jax.Array:
    """Puts the four products in place of the taps, in (before, 3, after, row, group, column).

    `transpose` swaps rows and columns, and `reverse` the order of the three taps. The last axis of
    the result is aligned for TMA.
    """
    before, _, after, rows, groups, columns = w.shape
    order = slice(None, None, -1 if transpose else 1)
    grid = (before, after, pl.cdiv(rows, SIDE), groups, pl.cdiv(columns, SIDE))
    block, padded = (None, None, None, SIDE, None, SIDE), align_channels(w)

    def tap_window(tap: int) -> Window:
        spec = pl.BlockSpec(block, lambda first, *rest: (first, tap, *rest))
        return Window(TMA, padded, spec, swizzle=128)

    def transform(taps: list[jax.Array]) -> list[jax.Array]:
        tiles = winograd.winograd_weight_tiles(taps)
        if not traits(w.dtype).is_tf32:
            return tiles
        return [tf32_parts(tile, 1, MATRIX_LAYOUT)[0] for tile in tiles]

    return map_tiles(
        transform,
        [tap_window(tap) for tap in range(3)][:: -1 if reverse else 1],
        jax.ShapeDtypeStruct((before, 4, after, *w.shape[3:][order]), w.dtype),
        pl.BlockSpec(block, lambda product, i, j, *rest: (i, product, j, *rest[order])),
        grid=grid,
        transpose=transpose,
        sms=sms,
        name="winograd_weights",
        interpret=interpret,
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _input(x: jax.Array, axis: int, low: int, pairs: int, interpret: bool) -> jax.Array:
    before, size, after = _around(x.shape, axis)
    lines = align_channels(x.reshape(before, size, after))

    def window(offset: int) -> Window:
        block = (None, pl.Element(SIDE, (low, 0)), SIDE)
        spec = pl.BlockSpec(block, lambda i, j, k: (i, 2 * SIDE * j + offset, k))
        return Window(TMA, lines, spec, step=(1, 2, 1), swizzle=128)

    result = map_tiles(
        winograd.winograd_input_tiles,
        [window(offset) for offset in range(4)],
        jax.ShapeDtypeStruct((4, before, pairs, after), x.dtype),
        pl.BlockSpec((None, None, SIDE, SIDE), lambda *index: index),
        grid=(before, pl.cdiv(pairs, SIDE), pl.cdiv(after, SIDE)),
        sms=device.kernel_sms(interpret),
        name="winograd_input",
        interpret=interpret,
    )
    return result[..., :after].reshape(4, *_with(x.shape, axis, pairs))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _output(products: jax.Array, axis: int, size: int, dtype: Any, interpret: bool) -> jax.Array:
    before, pairs, after = _around(products.shape[1:], axis)
    lines = align_channels(products.reshape(4, before, pairs, after))

    def window(product: int) -> Window:
        spec = pl.BlockSpec((None, None, SIDE, SIDE), lambda *index: (product, *index))
        return Window(TMA, lines, spec, swizzle=128)

    block = (None, pl.Element(SIDE), SIDE)
    result = map_tiles(
        winograd.winograd_output_tiles,
        [window(product) for product in range(4)],
        jax.ShapeDtypeStruct((before, size, after), dtype),
        pl.BlockSpec(block, lambda parity, i, j, k: (i, 2 * SIDE * j + parity, k)),
        step=(1, 2, 1),
        grid=(before, pl.cdiv(pairs, SIDE), pl.cdiv(after, SIDE)),
        sms=device.kernel_sms(interpret),
        name="winograd_output",
        interpret=interpret,
    )
    return result[..., :after].reshape(_with(products.shape[1:], axis, size))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _matmul(
    inputs: jax.Array,
    weights: jax.Array,
    axis: int,
    lows: tuple[int, ...],
    outputs: tuple[int, ...],
    interpret: bool,
) -> jax.Array:
    """A tile is (product, image, *spatial, feature). Its pixels lie in rows and columns."""
    *taps, channels, features = _with(weights.shape, axis, 1)
    shape, rank = (*inputs.shape[:2], *outputs, features), len(outputs)
    columns = min(SIDE, pl.next_power_of_2(outputs[-1]))
    share = (*[1] * rank, SIDE // columns, columns, _FEATURES)  # of one consumer
    block = _with(share, rank, _CONSUMERS * share[rank])
    loop = (*taps, pl.cdiv(channels, SIDE))

    def pixel_index(product: Index, image: Index, *rest: Index) -> tuple[Index, ...]:
        *tap, channel = unravel(rest[-1], loop)
        starts = (rest[i] * block[2 + i] + tap[i] for i in range(rank))
        return (product, image, *starts, channel)

    def weight_index(product: Index, *rest: Index) -> tuple[Index, ...]:
        return (*_with(unravel(rest[-1], loop), axis, product), rest[-2])

    spatial = (pl.Element(size, (low, 0)) for size, low in zip(block[2:-1], lows, strict=True))
    pixel_spec = pl.BlockSpec((*block[:2], *spatial, SIDE), pixel_index)
    weight_spec = pl.BlockSpec((*[None] * rank, SIDE, _FEATURES), weight_index)
    windows = [
        Window(TMA, align_channels(inputs), pixel_spec, swizzle=128),
        Window(TMA, align_channels(weights), weight_spec, swizzle=128),
    ]
    grid, spec = tuple(map(pl.cdiv, shape, block)), pl.BlockSpec(share, lambda *index: index)
    output = Output(TMA, jax.ShapeDtypeStruct(shape, FLOAT32), spec, consumers=_CONSUMERS)

    def operands(tiles: list[Tile], consumer: Index) -> tuple[list[Matrix], list[Matrix]]:
        return [Matrix.of(tiles[0]).rows(consumer * SIDE, SIDE)], [Matrix.of(tiles[1])]

    def kernel(windows: Sequence[Window], ring: Ring, output: Output) -> None:
        def finish(tile: tuple[Index, ...], consumer: Index, result: jax.Array) -> None:
            index = _with(tile, rank, tile[rank] * _CONSUMERS + consumer)
            output.store(index, consumer, result)

        cooperative_pipeline(
            ring,
            windows,
            grid=grid,
            steps=math.prod(loop),
            accumulator=Accumulator(SIDE, _FEATURES, FLOAT32),
            operands=operands,
            finish=finish,
        )

    ring = Ring(*(each.box for each in windows), slots=_SLOTS, readers=_CONSUMERS, together=True)
    ctas = min(device.kernel_sms(interpret), math.prod(grid))
    request = Launch((windows, ring, output), ctas, warpgroups=_CONSUMERS + 1)
    return output.results(launch_with(kernel, request, "winograd_matmul", interpret))[0]


def _with(values: Sequence[Any], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _check(
    name: str, array: jax.Array, form: str, other_axes: int, axis: int, dtypes: Sequence[str]
) -> None:
    if not 1 <= (rank := array.ndim - other_axes) <= 3 or 0 in array.shape:
        raise ValueError(
            f"{name} must be {form}, with one to three spatial axes and none empty; "
            f"got shape {array.shape}"
        )
    if axis not in range(rank):
        raise ValueError(f"axis must be a spatial axis of {name}, 0 to {rank - 1}; got {axis}")
    if array.dtype.name not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}; got {array.dtype}")


def _pairs(pairs: Any, count: int, wanted: str, given: Any) -> list[tuple[int, int]]:
    problem = f"padding must be {wanted}, and not negative; got {given!r}"
    try:
        found = [(operator.index(low), operator.index(high)) for low, high in pairs]
    except (TypeError, ValueError):
        raise TypeError(problem) from None
    if len(found) != count or any(min(pair) < 0 for pair in found):
        raise ValueError(problem)
    return found
