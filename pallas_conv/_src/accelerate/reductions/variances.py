"""Makes the second pass of a variance from moments, which need not wait for the mean.

    sum((x - mean)²)  →  moments(x).about(mean).squares
    sum(x - mean)     →  moments(x).about(mean).deviations      (in its gradient)

The layer that makes `x` can then give both. A centre that is only near the mean costs a float32's
last bit or two, so values keep their two passes unless they have 16 bits or come from TF32.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.accelerate.graph import Graph, Read, Value, replace
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.patterns import joins
from pallas_conv._src.accelerate.reductions import moments
from pallas_conv._src.accelerate.reductions.pixels import (
    LastLayers,
    PixelSum,
    Vector,
    pixel_sums,
    squared,
    total,
)
from pallas_conv._src.spec.elementwise.moments import Moments
from pallas_conv._src.spec.problem import FEW_CHANNELS


class Deviation(NamedTuple):
    """This is `x - mean`, for an `x` with fewer good bits than float32 has."""

    x: Value  # before any widening
    mean: Vector
    per_image: bool


def use_moments(graph: Graph, options: Options) -> Graph:
    sums = pixel_sums(graph)
    found, too_deep = deviations(sums, LastLayers(graph)), joins.too_deep(graph)
    replacements = []
    for each in sums:
        if deviation := found.get(squared(each.term) or each.term):
            parts = joins.parts_of(deviation.x, too_deep)
            totals = functools.partial(_second_pass, each, deviation, parts, options)
            replacements.append(each.replaced([*parts, deviation.mean.source], totals))
    return replace(graph, replacements)


def deviations(sums: Sequence[PixelSum], layers: LastLayers) -> dict[Value, Deviation]:
    """Finds the differences whose squares the program sums in a second pass."""
    found = {}
    for each in sums:
        difference = squared(each.term)
        subtraction = difference.made_by("sub") if difference else None
        if subtraction is None or each.term.dtype != jnp.float32:
            continue
        wide, mean = subtraction.inputs[0], Vector.of(subtraction.inputs[1])
        cast = wide.made_by("convert_element_type")
        x = cast.inputs[0] if cast else wide
        if x.dtype not in (jnp.bfloat16, jnp.float16) and not _comes_from_tf32(x, layers):
            continue
        if wide.shape == each.term.shape and mean and layers.is_late(mean, wide):
            per_image = each.per_image or mean.images > 1
            found[subtraction.output] = Deviation(x, mean, per_image)
    return found


def _comes_from_tf32(x: Value, layers: LastLayers) -> bool:
    if x.dtype != jnp.float32 or (layer := layers.node_of(x)) is None:
        return False
    problem = layer.call.problem
    return not problem.exact_float32 and problem.group_channels > FEW_CHANNELS


def _second_pass(
    pixel_sum: PixelSum, deviation: Deviation, parts: Sequence[Value], options: Options, read: Read
) -> jax.Array:
    may_cancel = options.fast_math and deviation.x.dtype == jnp.bfloat16
    of_pixels = _in_one_pass if may_cancel else moments.of_pixels
    per_image = deviation.per_image or pixel_sum.per_image
    of_parts = [of_pixels(read(part).astype(jnp.float32), per_image) for part in parts]
    whole = Moments(*(jnp.concatenate(rows, -1) for rows in zip(*of_parts, strict=True)))
    about_mean = whole.about(deviation.mean.rows(read))
    return about_mean.squares if squared(pixel_sum.term) else about_mean.deviations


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
    """Returns the least variance of bfloat16 values, none of which lies nearer to the mean.

    Once rounding has left only two values, an error could else take the variance to zero, and the
    norm would blow their difference up.
    """
    to_nearest = abs(mean - lax.reduce_precision(mean, exponent_bits=8, mantissa_bits=7))
    return to_nearest * jnp.maximum(abs(mean) / 256 - to_nearest, to_nearest)
