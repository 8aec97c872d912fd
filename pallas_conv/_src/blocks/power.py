"""Computes `x ** y` on a register tile as accurately as CUDA, with selects for its branches.

It is `exp2(y × log2 x)`. An error in that exponent is magnified by its size, so the logarithm and
the product are each kept in two parts. The high parts have 12 bits, and so multiply exactly.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.blocks.instructions import bits, instruction
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Layout

_MANTISSA_BITS = 23
_SQRT_HALF_BITS = 0x3F3504F3
_OUT_OF_RANGE = 160  # an exponent beyond it gives zero or infinity


def power(x: jax.Array, y: jax.Array, layout: Layout) -> jax.Array:
    zero = zeros(x.shape, layout)
    magnitude = _of_magnitude(abs(x), y, layout)
    magnitude = lax.select((y == 0) | (abs(x) == 1), zero + 1, magnitude)

    is_whole = _rounded(y) == y
    is_odd = is_whole & (2 * _rounded(y * 0.5) != y)
    signed = lax.select(is_odd & (bits(x) < 0), -magnitude, magnitude)
    is_complex = ~is_whole & (x < 0) & (x > -math.inf)
    return lax.select(is_complex, zero + math.nan, signed)


def _of_magnitude(x: jax.Array, y: jax.Array, layout: Layout) -> jax.Array:
    log_high, log_low = _log2(x, layout)
    y_high = _high_part(y)
    high, low = y_high * log_high, (y - y_high) * log_high + y * log_low
    exponent = high + low
    lost = low - (exponent - high)

    # Where the parts would be ∞ - ∞, the result is 0, ∞ or NaN, which a rough exponent tells.
    is_usual = (x > 0) & (x < math.inf)
    special = instruction("lg2.approx.ftz.f32", jnp.log2, layout, x)
    rough = y * lax.select(is_usual, log_high, special)
    in_range = abs(rough) < _OUT_OF_RANGE
    result = instruction("ex2.approx.f32", _exp2, layout, lax.select(in_range, exponent, rough))
    return lax.select(in_range, result * (1 + lost * math.log(2)), result)


def _log2(x: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """Returns its high and low parts. For a mantissa of 1 + f it is 2 atanh(f / (2 + f)) / ln 2."""
    is_subnormal = x < 2.0**-126
    word = bits(lax.select(is_subnormal, x * 2.0**24, x))
    binades = (word - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    f = lax.bitcast_convert_type(word - (binades << _MANTISSA_BITS), jnp.float32) - 1
    whole = lax.select(is_subnormal, binades - 24, binades).astype(jnp.float32)

    inverse = instruction("rcp.approx.ftz.f32", lax.reciprocal, layout, 2 + f)
    s_high = _high_part(f * inverse)
    s_low = (f - 2 * s_high - s_high * f) * inverse
    s = s_high + s_low
    square = s * s
    series = 1 / 7 + square * (1 / 9 + square * (1 / 11))
    series = s * square * (1 / 3 + square * (1 / 5 + square * series))

    scale = 2 / math.log(2)
    scale_high = round(scale * 2**10) / 2**10
    exact, rest = s_high * scale_high, s_high * (scale - scale_high) + (s_low + series) * scale
    high = _high_part(whole + exact + rest)
    return high, whole - high + exact + rest


def _exp2(x: jax.Array) -> jax.Array:
    """Stands in for the instruction. XLA's own rounds `x × ln 2` first."""
    whole = jnp.nan_to_num(_rounded(x)).clip(-_OUT_OF_RANGE, _OUT_OF_RANGE)
    return jnp.ldexp(lax.exp2(x - whole), whole.astype(jnp.int32))


def _high_part(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits(x) & -(2**12), jnp.float32)


def _rounded(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
