"""Runs single PTX instructions on a float32 tile in registers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import interpreting


def bits(tile: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(tile, np.int32)


def instruction(
    ptx: str, stand_in: Callable[..., jax.Array], layout: Any, *tiles: jax.Array
) -> jax.Array:
    """Runs one instruction on each element. The interpreter cannot, and runs `stand_in`."""
    if interpreting():
        return stand_in(*tiles)
    result = plgpu.ShapeDtypeStruct(tiles[0].shape, np.dtype(np.float32), layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(tiles), return_type=result)
    def on_gpu(_: Any, first: Any, *rest: Any) -> Any:
        return first._pointwise(first._lift_fast_instr(ptx), *rest)

    return on_gpu(*tiles)
