"""Makes long sums on the tensor cores, for inputs that need more care than `gemm` alone gives.

Tensor cores truncate float32 inputs to TF32, truncate every addition, and keep only about 14 bits
when they add float8 products.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_conv._src.blocks.instructions import instruction
from pallas_conv._src.blocks.matrix import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Layout
from pallas_conv._src.blocks.sm90 import gemm
from pallas_conv._src.blocks.sm90.gemm import finished, gemm_of_parts, gemm_result

_NEARLY_INFINITE = 3.4e38


def tf32_parts(x: jax.Array, count: int, layout: Layout = None) -> list[jax.Array]:
    """Returns the nearest TF32 number and, if `count` is 2, the rest.

    `x` is an array, or a register tile with its `layout`.
    """
    if count == 2:
        below_overflow = lax.select(abs(x) < _NEARLY_INFINITE, x, x * (1 - 2**-10))
        (nearest,) = tf32_parts(below_overflow, 1, layout)
        return [nearest, x - nearest]  # rounded up, the rest could make the sum overflow
    rounded = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    return [rounded(x) if layout is None else instruction("cvt.rn.tf32.f32", rounded, layout, x)]


class Accumulator:
    """This leaves a sum of products to the tensor cores. Its state is carried through loops."""

    parts = 1  # of each operand
    tiles = 1  # of registers
    pauses = False  # whether `pause` stalls the tensor cores, so that loops are better unrolled

    def __init__(self, rows: int, columns: int, dtype: np.dtype) -> None:
        self.shape, self.dtype = (rows, columns), dtype

    def start(self) -> Any:
        return gemm.accumulator(*self.shape, self.dtype)

    def add(self, state: Any, a: Sequence[Matrix], b: Sequence[Matrix]) -> Any:
        """Starts a product, and returns when the one before has read its operands."""
        return gemm.gemm(state, a[0], b[0])

    def pause(self, state: Any) -> Any:
        """Makes a state that a loop can carry."""
        return state

    def result(self, state: Any) -> jax.Array:
        return gemm_result(state)


class HalvedAccumulator(Accumulator):
    """This adds one half of the columns to a true float32 total as the other is multiplied."""

    tiles = 2
    pauses = True  # the compiler gives up on overlap if a loop carries a half that is to be read

    def start(self) -> Any:
        half = zeros((self.shape[0], self.shape[1] // 2), MATRIX_LAYOUT)
        return half, half, None

    def add(self, state: Any, a: Sequence[Matrix], b: Sequence[Matrix]) -> Any:
        (left_total, right_total, right), halves = state, b[0].halves()
        left = gemm.gemm(None, a[0], halves[0])
        right_total = right_total if right is None else _add_now(right_total, right)
        right = gemm.gemm(None, a[0], halves[1])
        return _add_now(left_total, left), right_total, right

    def pause(self, state: Any) -> Any:
        left_total, right_total, right = state
        return left_total, right_total + gemm_result(right), None

    def result(self, state: Any) -> jax.Array:
        return lax.concatenate(state[:2], 1)


class SplitAccumulator(Accumulator):
    """This gets float32's accuracy from three products of `tf32_parts`.

    The large product joins a true float32 total, while the tensor cores work on the two small ones.
    """

    parts = 2
    tiles = 3

    def start(self) -> Any:
        return super().start(), zeros(self.shape, MATRIX_LAYOUT)

    def add(self, state: Any, a: Sequence[Matrix], b: Sequence[Matrix]) -> Any:
        small, total = state
        large = gemm_of_parts(None, a[0], b[0])
        small = gemm_of_parts(small, a[0], b[1])
        total = _add_now(total, large)
        return gemm_of_parts(small, a[1], b[0]), total

    def result(self, state: Any) -> jax.Array:
        small, total = state
        # An infinite input makes the small products NaN, but the large one is then the answer.
        return lax.select(abs(total) < np.inf, total + gemm_result(small), total)


def _add_now(total: jax.Array, product: jax.Array) -> jax.Array:
    """Adds at once. The compiler would put off the addition, and keep every product until then."""
    return finished(gemm.as_accumulator(total + finished(product)))
