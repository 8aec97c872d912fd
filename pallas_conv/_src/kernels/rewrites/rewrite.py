"""What a rewrite is, and the one that every kernel begins with."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Axis, Problem

type Pair = tuple[jax.Array, jax.Array]
type Map = Callable[[jax.Array], jax.Array]


class Copy(NamedTuple):
    """A pass over memory that a rewrite costs."""

    note: str  # for `explain`
    traffic: float  # in bytes


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Another problem, how to get its inputs, and how to get the caller's result from its own."""

    problem: Problem
    inputs: Callable[[jax.Array, jax.Array], Pair] = lambda a, b: (a, b)
    result: Map = lambda result: result
    copies: tuple[Copy, ...] = ()
    largest: int = 0  # the elements of the largest array that it makes
    # Which of the caller's inputs each of its own is, if it is only that reshaped.
    sources: tuple[int | None, ...] = (0, 1)

    def then(self, step: Callable[..., "Rewrite"], *args: Any) -> "Rewrite":
        after = step(self.problem, *args)
        return Rewrite(
            after.problem,
            lambda a, b: after.inputs(*self.inputs(a, b)),
            lambda result: self.result(after.result(result)),
            self.copies + after.copies,
            max(self.largest, after.largest),
            tuple(None if i is None else self.sources[i] for i in after.sources),
        )


def three_axes(problem: Problem, signal_axis: int) -> Rewrite:
    """Adds spatial axes of size one. A 1-D problem's own axis becomes `signal_axis`."""
    lifted = replace(problem, axes=tuple(_lift(list(problem.axes), Axis(), signal_axis)))
    first, second = lifted.input_shapes
    return Rewrite(
        lifted,
        lambda a, b: (a.reshape(first), b.reshape(second)),
        lambda result: result.reshape(problem.result_shape),
    )


def with_three_axes(epilogue: Epilogue, signal_axis: int) -> Epilogue:
    """The epilogue, or the prologue's program, that goes with `three_axes`."""
    operands = []
    for operand in epilogue.operands:
        batch, *spatial, features = operand.shape
        operands.append(replace(operand, shape=(batch, *_lift(spatial, 1, signal_axis), features)))
    return replace(epilogue, operands=tuple(operands))


def _lift[T](values: list[T], filler: T, signal_axis: int) -> list[T]:
    before = signal_axis if len(values) == 1 else 3 - len(values)
    return [filler] * before + values + [filler] * (3 - len(values) - before)


def linear(problem: Problem, new: Problem, x_map: Map | None, w_map: Map) -> Rewrite:
    """For a convolution that equals `new` on linear maps of its inputs. Its gradients follow."""
    x_source = None if x_map else 0
    x_map = x_map or (lambda x: x)

    def transposed(linear_map: Map) -> Map:
        def result(gradient: jax.Array) -> jax.Array:
            like = jax.ShapeDtypeStruct(problem.result_shape, gradient.dtype)
            return jax.linear_transpose(linear_map, like)(gradient)[0].astype(problem.out_dtype)

        return result

    if problem.computes == "dx":
        return Rewrite(new, lambda dy, w: (dy, w_map(w)), transposed(x_map), sources=(0, None))
    if problem.computes == "dw":
        return Rewrite(new, lambda x, dy: (x_map(x), dy), transposed(w_map), sources=(x_source, 1))
    return Rewrite(new, lambda x, w: (x_map(x), w_map(w)), sources=(x_source, None))
