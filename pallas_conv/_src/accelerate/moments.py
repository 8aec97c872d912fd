"""The moments of an array's pixels as one equation, which a layer's kernel can take over."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_conv._src.spec.elementwise.moments import Moments


def of_pixels(array: jax.Array, per_image: bool) -> Moments:
    """Returns each channel's moments, with a row for each image or one for all."""
    return Moments(*pallas_conv_moments(array, per_image))


@functools.partial(jax.jit, static_argnums=1)
def pallas_conv_moments(array: jax.Array, per_image: bool) -> jax.Array:
    axes = tuple(range(1 if per_image else 0, array.ndim - 1))
    rows = jnp.stack(Moments.of(array, axes))
    return rows.reshape(len(rows), -1, array.shape[-1])


def is_moments(eqn: Any) -> bool:
    is_call = eqn.primitive is core.primitives.jit_p
    return is_call and eqn.params["name"] == "pallas_conv_moments"
