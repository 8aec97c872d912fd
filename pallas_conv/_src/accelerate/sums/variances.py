"""Makes the second pass of a variance from moments, which need not wait for the mean.

    sum((x - mean)²)  →  moments(x).about(mean).squares
    sum(x - mean)     →  moments(x).about(mean).deviations      (in its gradient)

The layer that makes `x` can then give both. Float32 values keep their two passes, since a centre
that is only near the mean costs their last bit or two.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.accelerate import moments
from pallas_conv._src.accelerate.program import Formula, Read
from pallas_conv._src.accelerate.sums import joins
from pallas_conv._src.accelerate.sums.pixels import PixelSum, PixelSums, Small, total
from pallas_conv._src.spec.elementwise.moments import Moments


class Deviation(NamedTuple):
    """`x - mean`, where `x` is widened from 16 bits."""

    parts: list[Any]  # the 16-bit arrays that `x` is joined from along its channels
    mean: Small
    per_image: bool
    is_bfloat16: bool


def edits(sums: PixelSums, fast_math: bool) -> dict[Any, Formula]:
    found, formulas = deviations(sums), {}
    for each in sums.found:
        squared = sums.squared(each.term)
        if deviation := found.get(squared or each.term):
            compute = functools.partial(_second_pass, each, deviation, bool(squared), fast_math)
            formulas[each.result] = Formula([*deviation.parts, deviation.mean.source], compute)
    return formulas


def deviations(sums: PixelSums) -> dict[Any, Deviation]:
    """Finds the differences whose squares the program sums in a second pass."""
    found = {}
    for each in sums.found:
        difference = sums.flat.producer(sums.squared(each.term), "sub")
        if difference is None or each.term.aval.dtype != jnp.float32:
            continue
        x, mean = difference.invars[0], sums.small(difference.invars[1])
        cast = sums.flat.producer(x, "convert_element_type")
        if not cast or cast.invars[0].aval.dtype not in (jnp.bfloat16, jnp.float16):
            continue
        if x.aval.shape != each.term.aval.shape or not mean or not sums.is_late(mean, x):
            continue
        [narrow] = cast.invars
        parts = joins.parts_of(sums, narrow)
        per_image = each.per_image or mean.images > 1
        is_bfloat16 = narrow.aval.dtype == jnp.bfloat16
        found[difference.outvars[0]] = Deviation(parts, mean, per_image, is_bfloat16)
    return found


def _second_pass(
    pixel_sum: PixelSum, deviation: Deviation, is_squared: bool, fast_math: bool, read: Read
) -> jax.Array:
    of_pixels = _in_one_pass if fast_math and deviation.is_bfloat16 else moments.of_pixels
    per_image = deviation.per_image or pixel_sum.per_image
    parts = [of_pixels(read(part).astype(jnp.float32), per_image) for part in deviation.parts]
    whole = Moments(*(jnp.concatenate(rows, -1) for rows in zip(*parts, strict=True)))
    about_mean = whole.about(deviation.mean.rows(read))
    return pixel_sum.finish(about_mean.squares if is_squared else about_mean.deviations)


def _in_one_pass(x: jax.Array, per_image: bool) -> Moments:
    """Returns the moments from sums of `x` and `x²`, which cost a kernel less.

    With a mean of r standard deviations, their difference in float32 is off by about 2⁻²⁴ r².
    """
    first, second = total(x, per_image), total(jnp.square(x), per_image)
    count = jnp.full_like(first, x.size // first.size)
    mean = first / count
    squares = second - first * mean
    shortfall = jnp.maximum(count * _least_variance(mean) - squares, 0)
    return Moments(count, mean, jnp.zeros_like(mean), squares + lax.stop_gradient(shortfall))


def _least_variance(mean: jax.Array) -> jax.Array:
    """Returns the least that bfloat16 values with this mean can have: none lies in its gap.

    Once rounding has left only two values, an error could else take the variance to zero, and the
    norm would blow their difference up.
    """
    to_nearest = abs(mean - lax.reduce_precision(mean, exponent_bits=8, mantissa_bits=7))
    return to_nearest * jnp.maximum(abs(mean) / 256 - to_nearest, to_nearest)
