"""Fills a whole array with zeros."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.matrix import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import Buffer
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window
from pallas_conv._src.spec import device
from pallas_conv._src.standalone.reorder import check_dtype

_SIDE = 64  # of a square tile


def fill_zero(shape: Sequence[int], dtype: DTypeLike, *, interpret: bool = False) -> jax.Array:
    """Returns an array of zeros, stored tile by tile from shared memory."""
    check_dtype("dtype", np.dtype(dtype))
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers; got {shape!r}") from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape must not be negative; got {shape}")
    if 0 in sizes:
        return jnp.zeros(sizes, dtype)
    return _fill_zero(sizes, np.dtype(dtype), interpret)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _fill_zero(shape: tuple[int, ...], dtype: np.dtype, interpret: bool) -> jax.Array:
    size = math.prod(shape)
    rows, tiles = pl.cdiv(size, _SIDE), pl.cdiv(size, _SIDE * _SIDE)
    spec = pl.BlockSpec((_SIDE, _SIDE), lambda i: (i, 0))
    window = Window(TMA, jax.ShapeDtypeStruct((rows, _SIDE), dtype), spec, swizzle=128)

    def kernel(window: Window, buffer: Buffer) -> None:
        schedule = Schedule((tiles,))
        Matrix.of(buffer[0]).write(zeros((_SIDE, _SIDE), MATRIX_LAYOUT, dtype))
        pl.loop(0, schedule.count)(lambda number: window.store(schedule[number], buffer[0]))
        plgpu.wait_smem_to_gmem(0)

    ctas = min(tiles, device.kernel_sms(interpret))
    request = Launch((window, Buffer(window.box)), ctas, warpgroups=1)
    (result,) = launch_with(kernel, request, "fill_zero", interpret)
    return result.ravel()[:size].reshape(shape)
