"""Runs an elementwise program on a tile in registers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import packed
from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.spec.epilogue import Epilogue, NotFusableError, Step, trace

# On 16-bit pairs these take half the instructions. A product would fuse, and lose its rounding.
_EXACT_IN_PAIRS = ("add", "sub", "select_n")


def pointwise(op: Callable[..., jax.Array], *tiles: jax.Array, layout: Any) -> jax.Array:
    """`op(*tiles)` on register tiles of one shape and layout, for an elementwise JAX function.

    Much of `jax.nn` and `jax.numpy` does not lower in a kernel if it is called directly.
    """
    first, *rest = tiles
    try:
        program, operands = trace(lambda tile: op(tile, *rest), first.shape, first.dtype)
    except NotFusableError as error:
        raise ValueError(f"op must be an elementwise function, but {error}") from None
    if any(operand.shape != first.shape for operand in operands):
        raise ValueError(f"op may read only numbers, and tiles of shape {first.shape}")
    return apply(program, layout, first, *operands)[0]


def apply(
    epilogue: Epilogue, layout: Any, tile: jax.Array, *operand_tiles: jax.Array
) -> list[jax.Array]:
    """The epilogue's result and saved values, inside a kernel, on tiles of one shape and layout."""
    return epilogue.evaluate(_TileMath(tile.shape, layout).compute, tile, operand_tiles)


def terms(
    epilogue: Epilogue, layout: Any, result: jax.Array, *operand_tiles: jax.Array
) -> list[jax.Array]:
    """Like `apply`, for what the epilogue's stats sum."""
    wide = packed.widened(result, layout)
    return epilogue.terms(_TileMath(result.shape, layout).compute, wide, operand_tiles)


def instruction(
    ptx: str, stand_in: Callable[..., jax.Array], layout: Any, *tiles: jax.Array
) -> jax.Array:
    """One float32 instruction on each element. The interpreter runs `stand_in` instead."""
    return _TileMath(tiles[0].shape, layout).native(_ptx(ptx), stand_in, *tiles)


class _TileMath:
    """The operations that Mosaic GPU lacks, gets wrong or does slowly, for one kind of tile.

    A method named after a lax primitive replaces it. IEEE division and square root are avoided:
    they call a subroutine for rare inputs, and the branch stops neighbouring elements overlapping.
    """

    def __init__(self, shape: tuple[int, ...], layout: Any) -> None:
        self._shape = shape
        self._layout = layout

    def compute(self, step: Step, *inputs: jax.Array) -> jax.Array:
        if step.operation == "constant":
            return self._full(float(step.detail), step.dtype)
        if step.operation == "convert_element_type":
            return self._convert(inputs[0], step.dtype)
        if step.operation in _EXACT_IN_PAIRS:
            return step(*inputs)
        # As in XLA, a 16-bit operation is the float32 one, rounded.
        wide = [
            packed.widened(x, self._layout) if jnp.issubdtype(x.dtype, jnp.floating) else x
            for x in inputs
        ]
        if step.operation == "integer_pow":
            return self.integer_pow(wide[0], int(step.detail)).astype(step.dtype)
        return getattr(self, step.operation, step)(*wide).astype(step.dtype)

    def div(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self.native(_ptx("div.full.f32"), lax.div, x, y)

    def sqrt(self, x: jax.Array) -> jax.Array:
        return self.native(_ptx("sqrt.approx.f32"), lax.sqrt, x)

    def pow(self, x: jax.Array, y: jax.Array) -> jax.Array:
        # Mosaic has CUDA's powf, although Pallas has no rule that reaches it.
        return self.native(operator.pow, lax.pow, x, y.astype(x.dtype))

    def integer_pow(self, x: jax.Array, exponent: int) -> jax.Array:
        if exponent < 0:
            return self.div(self._full(1, x.dtype), self.integer_pow(x, -exponent))
        if exponent < 2:
            return x if exponent else self._full(1, x.dtype)
        return lax.integer_pow(x, exponent)

    def logistic(self, x: jax.Array) -> jax.Array:
        decay = self.native(_ptx("ex2.approx.ftz.f32"), lax.exp2, x * -math.log2(math.e))
        return self._reciprocal(1 + decay)

    def expm1(self, x: jax.Array) -> jax.Array:
        series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
        return lax.select(abs(x) < 0.5, series, lax.exp(x) - 1)

    def log1p(self, x: jax.Array) -> jax.Array:
        # log(1 + x) = 2 atanh(s) for s = x / (2 + x), whose series converges fast.
        twice_s = x * self._reciprocal(1 + 0.5 * x)
        series = twice_s * _polynomial(twice_s * twice_s, [4**-n / (2 * n + 1) for n in range(8)])
        return lax.select(abs(x) < 0.5, series, lax.log(1 + x))

    def erfc(self, x: jax.Array) -> jax.Array:
        # 1 - erf(x) would cancel to nothing in the tail, which is GELU's whole negative side.
        t = self._reciprocal(1 + 0.5 * abs(x))
        tail = t * _polynomial(t - 0.5, _erfc_coefficients()) * lax.exp(-x * x)
        return lax.select(x < 0, 2 - tail, tail)

    def tan(self, x: jax.Array) -> jax.Array:
        return self.div(lax.sin(x), lax.cos(x))

    def atan(self, x: jax.Array) -> jax.Array:
        return lax.atan2(x, self._full(1, x.dtype))

    def floor(self, x: jax.Array) -> jax.Array:
        nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
        return lax.select(nearest > x, nearest - 1, nearest)

    def ceil(self, x: jax.Array) -> jax.Array:
        return -self.floor(-x)

    def sign(self, x: jax.Array) -> jax.Array:
        # Mosaic's own turns NaN into 1.
        one, minus_one = self._full(1, x.dtype), self._full(-1, x.dtype)
        return lax.select(x > 0, one, lax.select(x < 0, minus_one, x))

    def is_finite(self, x: jax.Array) -> jax.Array:
        return abs(x) < math.inf

    def _convert(self, x: jax.Array, dtype: np.dtype) -> jax.Array:
        if dtype == jnp.bool_:  # Mosaic would keep the lowest bit
            return x != 0
        return packed.widened(x, self._layout) if dtype == jnp.float32 else x.astype(dtype)

    def _reciprocal(self, x: jax.Array) -> jax.Array:
        """1 / x to one unit in the last place, but subnormal numbers become zero."""
        return self.native(_ptx("rcp.approx.ftz.f32"), lax.reciprocal, x)

    def _full(self, value: float, dtype: np.dtype) -> jax.Array:
        if dtype == jnp.bool_:  # Mosaic has no boolean constants
            return self._full(value, np.dtype(np.int32)) != 0
        return plgpu.layout_cast(jnp.full(self._shape, np.array(value).astype(dtype)), self._layout)

    def native(
        self, on_gpu: Callable[..., Any], interpreted: Callable[..., jax.Array], *tiles: jax.Array
    ) -> jax.Array:
        """Calls `on_gpu` on float32 Mosaic arrays. The interpreter cannot, and has a stand-in."""
        if interpreting():
            return interpreted(*tiles)
        result = plgpu.ShapeDtypeStruct(self._shape, np.dtype(np.float32), self._layout)
        inline = plgpu.inline_mgpu(arg_types=(self._layout,) * len(tiles), return_type=result)
        return inline(lambda _, *arrays: on_gpu(*arrays))(*tiles)


def _ptx(instruction: str) -> Callable[..., Any]:
    """Applies one float32 instruction to each element of some Mosaic arrays."""
    return lambda first, *rest: first._pointwise(first._lift_fast_instr(instruction), *rest)


def _polynomial(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """Horner's rule, with the constant term first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Fits erfc(x) exp(x²) / t, which is nearly flat, in powers of t - ½, for t = 1 / (1 + x/2)."""
    lowest = 1 / 6.25  # x = 10.5, past which erfc is zero in float32
    t = lowest + (1 - lowest) * (np.polynomial.chebyshev.chebpts1(64) + 1) / 2
    scaled = np.array([math.erfc(x) * math.exp(x * x) for x in 2 / t - 2])
    return np.polynomial.polynomial.polyfit(t - 0.5, scaled / t, deg=10).tolist()
