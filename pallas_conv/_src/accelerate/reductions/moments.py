"""The moments of an array's pixels as one node, which a layer's kernel can take over."""

import functools

import jax
import jax.numpy as jnp

from pallas_conv._src.spec.elementwise.moments import Moments


def of_pixels(array: jax.Array, per_image: bool) -> Moments:
    """Returns each channel's moments, with a row for each image or one for all."""
    return Moments(*pallas_conv_moments(array, per_image))


@functools.partial(jax.jit, static_argnums=1)
def pallas_conv_moments(array: jax.Array, per_image: bool) -> jax.Array:
    """Stacks the moments. Its name is `graph.MOMENTS`, which keeps it from being inlined."""
    axes = tuple(range(1 if per_image else 0, array.ndim - 1))
    rows = jnp.stack(Moments.of(array, axes))
    return rows.reshape(len(rows), -1, array.shape[-1])
