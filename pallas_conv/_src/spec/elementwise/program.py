"""Holds an elementwise program as plain data, so that equal programs share one compiled kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_conv._src.spec.dtypes import FLOAT32, FLOATS, INT32
from pallas_conv._src.spec.elementwise import moments
from pallas_conv._src.spec.elementwise.moments import Moments
from pallas_conv._src.spec.joined import Parts, Source, whole

NUMBERS = FLOATS | {INT32}
BITS = frozenset({np.dtype(np.bool_), INT32})
DTYPES = NUMBERS | BITS

# Every operation that a program may hold, by the name of its lax primitive, with the dtypes that
# it may read. `blocks.pointwise` can run each of them.
OPERATIONS: dict[str, frozenset[np.dtype]] = {
    **dict.fromkeys(("convert_element_type", "select_n"), DTYPES),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), DTYPES),
    **dict.fromkeys(("and", "or", "xor", "not"), BITS),
    **dict.fromkeys(("add", "sub", "mul", "neg", "square", "integer_pow", "pow"), NUMBERS),
    **dict.fromkeys(("abs", "sign", "max", "min", "clamp"), NUMBERS),
    **dict.fromkeys(("div", "sqrt", "rsqrt", "round", "floor", "ceil", "is_finite"), FLOATS),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "tanh"), FLOATS),
    **dict.fromkeys(("one_minus_square", "polynomial"), FLOATS),  # in derivatives, like the next
    "bitcast_convert_type": frozenset({FLOAT32, INT32}),
    **dict.fromkeys(("erf", "erfc", "sin", "cos", "tan", "atan", "atan2"), FLOATS),
}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A program reads this array. It has the output's rank, and each axis is 1 or full-size."""

    shape: tuple[int, ...]
    dtype: np.dtype
    parts: Parts = ()  # if it is joined from ranges of other arrays' channels

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def varies_by_pixel(self) -> bool:
        return math.prod(self.shape[1:-1]) not in (0, 1)  # a symbolic size has no order

    @property
    def is_per_pixel(self) -> bool:
        """It has one value for each pixel, as a layer norm's mean does."""
        return self.varies_by_pixel and self.shape[-1] == 1

    def is_vector(self, images: int) -> bool:
        """Says whether it has one value for each channel, on a tile of so many images."""
        return not self.varies_by_pixel and 1 in (images, self.shape[0])


@dataclasses.dataclass(frozen=True)
class Step:
    """Defines one value from earlier ones. Value 0 is the accumulator; step `i` makes `i + 1`."""

    operation: str  # "operand", "constant", or a key of OPERATIONS
    inputs: tuple[int, ...]
    dtype: np.dtype
    # An operand's index, a power's exponent, a rounding method, or a constant. That last is text
    # because floats compare badly: NaN differs from itself, and -0.0 equals 0.0.
    detail: int | str = 0

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        """Computes this step in plain JAX."""
        match self.operation:
            case "constant":
                return jnp.asarray(np.array(float(self.detail)).astype(self.dtype))
            case "convert_element_type":
                return lax.convert_element_type(inputs[0], self.dtype)
            case "bitcast_convert_type":
                return lax.bitcast_convert_type(inputs[0], self.dtype)
            case "one_minus_square":
                return (1 + inputs[0]) * (1 - inputs[0])
            case "polynomial":  # by Horner's rule. The constant term comes first
                x, *coefficients = inputs
                return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))
            case "select_n":  # lax's select and clamp do not broadcast
                return jnp.where(inputs[0], inputs[2], inputs[1])
            case "clamp":
                return lax.min(lax.max(inputs[1], inputs[0]), inputs[2])
            case "integer_pow":
                return lax.integer_pow(inputs[0], int(self.detail))
            case "round":
                return lax.round(inputs[0], lax.RoundingMethod(int(self.detail)))
            case "and" | "or" | "xor" | "not":
                return getattr(lax, f"bitwise_{self.operation}")(*inputs)
            case name:
                return getattr(lax, name)(*inputs)


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """This is a function of the accumulator and some operands, whose result is its last value.

    It says what to compute, not how to differentiate: `jax.nn.relu` and `jnp.maximum(y, 0)` are
    the same program. A derivative is another program, traced from the caller's function.
    """

    operands: tuple[Operand, ...] = ()
    steps: tuple[Step, ...] = ()
    saved: tuple[int, ...] = ()  # values that a kernel stores beside the result, for a gradient
    # A second program, on the stored result and the same operands. Each value that it gives is
    # summed over all axes but the last, or if `stats_per_image` but the first and the last.
    stats: "Elementwise | None" = None
    stats_per_image: bool = False
    ends_in_moments: bool = False  # its last value gives `Moments`, in place of one sum

    @property
    def has_image_vectors(self) -> bool:
        return any(not each.varies_by_pixel and each.shape[0] > 1 for each in self.operands)

    @property
    def sum_count(self) -> int:
        """Returns the number of plain sums among the stats."""
        return 1 + len(self.stats.saved) - self.ends_in_moments if self.stats else 0

    @property
    def stat_count(self) -> int:
        return self.sum_count + (moments.ROWS if self.ends_in_moments else 0)

    def stats_shape(self, result_shape: Sequence[int]) -> tuple[int, ...]:
        images = result_shape[:1] if self.stats_per_image else ()
        return (self.stat_count, *images, result_shape[-1])

    def without_stats(self) -> "Elementwise":
        """Drops the stats, and the operands that only they read, which come last."""
        read = [int(step.detail) for step in self.steps if step.operation == "operand"]
        return Elementwise(self.operands[: max(read, default=-1) + 1], self.steps, self.saved)

    def terms(
        self, compute: Callable[..., jax.Array], result: jax.Array, operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """Returns what the stats sum, as in `evaluate`."""
        wide = result.astype(jnp.float32)
        return self.stats.evaluate(compute, wide, operands) if self.stats else []

    def with_separate_stats(
        self, run: Callable[..., Sequence[jax.Array]], operands: Sequence[Source]
    ) -> list[jax.Array]:
        """Returns the results of `run(epilogue, *operands)`, and then the stats in plain JAX."""
        rest = self.without_stats()
        result, *saved = run(rest, *operands[: len(rest.operands)])
        pixels = tuple(range(1 if self.stats_per_image else 0, result.ndim - 1))
        terms = self.terms(Step.__call__, result, list(map(whole, operands)))
        rows = [term.sum(pixels) for term in terms[: self.sum_count]]
        if self.ends_in_moments:
            rows += Moments.of(jnp.broadcast_to(terms[-1], result.shape), pixels)
        return [result, *saved, jnp.stack(rows)]

    def add_up(self, partials: jax.Array, axis: int) -> jax.Array:
        """Returns the stats of the whole, from those of parts that lie along an axis."""
        if not self.ends_in_moments:
            return partials.sum(axis)
        merged = Moments(*partials[self.sum_count :]).merged_along(axis % partials.ndim - 1)
        return jnp.concatenate([partials[: self.sum_count].sum(axis), jnp.stack(merged)])

    @property
    def saved_dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(self.steps[i - 1].dtype if i else FLOAT32 for i in self.saved)

    def evaluate(
        self,
        compute: Callable[..., jax.Array],
        accumulator: jax.Array,
        operands: Sequence[jax.Array],
    ) -> list[jax.Array]:
        """Returns the result, then the saved values. `compute(step, *inputs)` runs each step."""
        values = [accumulator]
        for step in self.steps:
            if step.operation == "operand":
                values.append(operands[int(step.detail)])
            else:
                values.append(compute(step, *(values[i] for i in step.inputs)))
        return [values[i] for i in (-1, *self.saved)]
