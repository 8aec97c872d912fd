"""Long sums on the tensor cores, for inputs that need more care than `gemm` alone gives.

Tensor cores truncate float32 inputs to TF32, truncate every addition, and keep only about 14 bits
when they add float8 products.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_conv._src.blocks.gemm import (
    MATRIX_LAYOUT,
    Matrix,
    accumulator,
    finished,
    gemm,
    gemm_result,
)
from pallas_conv._src.blocks.pointwise import instruction
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Layout

_NEARLY_INFINITE = 3.4e38


def tf32_parts(x: jax.Array, count: int, layout: Layout = None) -> list[jax.Array]:
    """The nearest TF32 number and, if `count` is 2, the nearest to the rest.

    `x` is an array, or a register tile with its `layout`.
    """
    if count == 2:
        below_overflow = lax.select(abs(x) < _NEARLY_INFINITE, x, x * (1 - 2**-10))
        (nearest,) = tf32_parts(below_overflow, 1, layout)
        return [nearest, *tf32_parts(x - nearest, 1, layout)]
    rounded = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    return [rounded(x) if layout is None else instruction("cvt.rn.tf32.f32", rounded, layout, x)]


class Sum:
    """A sum of matrix products, kept by the tensor cores. Its state is carried through loops."""

    parts = 1  # of each operand
    tiles = 1  # of registers

    def __init__(self, rows: int, columns: int, dtype: np.dtype) -> None:
        self.shape, self.dtype = (rows, columns), dtype

    def start(self) -> Any:
        return accumulator(*self.shape, self.dtype)

    def add(self, state: Any, a: Sequence[Matrix], b: Sequence[Matrix]) -> Any:
        """Starts a product, and returns when the one before has read its operands."""
        return gemm(state, a[0], b[0])

    def pause(self, state: Any) -> Any:
        """Called after every few products."""
        return state

    def result(self, state: Any) -> jax.Array:
        return gemm_result(state)


class PromotedSum(Sum):
    """Moves the tensor cores' sums into a true float32 total at each pause."""

    tiles = 2

    def start(self) -> Any:
        return super().start(), zeros(self.shape, MATRIX_LAYOUT)

    def add(self, state: Any, a: Sequence[Matrix], b: Sequence[Matrix]) -> Any:
        return gemm(state[0], a[0], b[0]), state[1]

    def pause(self, state: Any) -> Any:
        total = state[1] + gemm_result(state[0])
        return super().start(), total

    def result(self, state: Any) -> jax.Array:
        return state[1]


class SplitSum(PromotedSum):
    """Float32 accuracy from three products of `tf32_parts`.

    The large product joins the total at once, while the tensor cores work on the two small ones.
    """

    parts = 2
    tiles = 3

    def add(self, state: Any, a: Sequence[Matrix], b: Sequence[Matrix]) -> Any:
        small, total = state
        large = gemm(None, a[0], b[0])
        small = gemm(small, a[0], b[1])
        total += finished(large)
        return gemm(small, a[1], b[0]), total

    def pause(self, state: Any) -> Any:
        return state

    def result(self, state: Any) -> jax.Array:
        small, total = state
        # An infinite input makes the small products NaN, but the large one is then the answer.
        return lax.select(abs(total) < np.inf, total + gemm_result(small), total)
