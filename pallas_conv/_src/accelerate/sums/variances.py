"""Makes a two-pass variance from sums of `x` and `x²`, which need not wait for the mean.

With a mean of r standard deviations, their difference in float32 is off by about 2⁻²⁴ r². Rounding
`x` to bfloat16 has already cost 2⁻⁹ r, which is more until `x` has no signal left. In float16 or
float32 that does not hold, so those keep their two passes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.accelerate.program import Formula, Read
from pallas_conv._src.accelerate.sums.pixels import PixelSum, PixelSums, Small, total


def edits(sums: PixelSums) -> dict[Any, Formula]:
    return sums.formulas(_formula)


def _formula(sums: PixelSums, squares: PixelSum) -> Formula | None:
    difference = sums.flat.producer(sums.squared(squares.term), "sub")
    if difference is None or squares.term.aval.dtype != jnp.float32:
        return None
    x, mean = difference.invars[0], sums.small(difference.invars[1])
    cast = sums.flat.producer(x, "convert_element_type")
    if not cast or cast.invars[0].aval.dtype != jnp.bfloat16:
        return None
    if x.aval.shape != squares.term.aval.shape or not mean or not sums.is_late(mean, x):
        return None
    return Formula([x, mean.source], functools.partial(_from_moments, squares, x, mean))


def _from_moments(squares: PixelSum, x: Any, mean: Small, read: Read) -> jax.Array:
    """The squares about each channel's own mean, and what moving to the group's mean adds."""
    per_image = squares.per_image or mean.images > 1
    count = squares.pixels * (1 if per_image else x.aval.shape[0])
    first, second = total(read(x), per_image), total(jnp.square(read(x)), per_image)
    own_mean = first / count
    own_squares = second - first * own_mean
    shortfall = jnp.maximum(count * _least_variance(own_mean) - own_squares, 0)
    own_squares += lax.stop_gradient(shortfall)
    return squares.finish(own_squares + count * jnp.square(own_mean - mean.rows(read)))


def _least_variance(mean: jax.Array) -> jax.Array:
    """Of bfloat16 values with this mean. They cannot lie in the gap that it is in.

    Once rounding has left only two values, an error could else take the variance to zero, and the
    norm would blow their difference up.
    """
    to_nearest = abs(mean - lax.reduce_precision(mean, exponent_bits=8, mantissa_bits=7))
    return to_nearest * jnp.maximum(abs(mean) / 256 - to_nearest, to_nearest)
