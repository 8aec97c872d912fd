"""Defines a rewrite, and those that every kernel begins with."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import lax

from pallas_conv._src.spec import joined
from pallas_conv._src.spec.elementwise import Elementwise, Operand, Pool
from pallas_conv._src.spec.problem import Axis, Problem
from pallas_conv._src.spec.prologue import Prologue
from pallas_conv._src.spec.spec import Spec

type Shape = tuple[int, ...]
type Pair = tuple[jax.Array, jax.Array]
type Map = Callable[[jax.Array], jax.Array]


class Copy(NamedTuple):
    """This is a pass over memory that a rewrite costs."""

    note: str  # for `explain`
    traffic: float  # in bytes. A reshape has none, and is here only for its note


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """A rewrite gives another problem, its inputs, and the caller's result from its own."""

    problem: Problem
    inputs: Callable[[jax.Array, jax.Array], Pair] = lambda a, b: (a, b)
    result: Map = lambda result: result
    copies: tuple[Copy, ...] = ()
    largest: int = 0  # the elements of the largest array that it makes
    # Which of the caller's inputs each of its own is, if it is only that reshaped.
    sources: tuple[int | None, ...] = (0, 1)
    # What it makes of the shape of a prologue's or an epilogue's operand.
    operand_shape: Callable[[Shape], Shape] = lambda shape: shape
    moves_result: bool = False  # so that no reshape fits an epilogue's operands to the new result
    # What it adds to the caller's result, from the caller's inputs. Only the first rewrite may.
    amend: Callable[[Any, Any, jax.Array], jax.Array] = lambda a, b, result: result

    def then(self, step: Callable[..., "Rewrite"], *args: Any) -> "Rewrite":
        after = step(self.problem, *args)
        return Rewrite(
            after.problem,
            lambda a, b: after.inputs(*self.inputs(a, b)),
            lambda result: self.result(after.result(result)),
            self.copies + after.copies,
            max(self.largest, after.largest),
            tuple(None if i is None else self.sources[i] for i in after.sources),
            lambda shape: after.operand_shape(self.operand_shape(shape)),
            self.moves_result or after.moves_result,
            self.amend,
        )

    def applied_to(self, spec: Spec) -> Spec:
        """Returns the new problem, with the prologues and the epilogue that can follow it."""

        def reshaped(program: Elementwise) -> Elementwise:
            operands = tuple(map(reshaped_operand, program.operands))
            stats = (pooled(each) if isinstance(each, Pool) else each for each in program.stats)
            return replace(program, operands=operands, stats=tuple(stats))

        def reshaped_operand(old: Operand) -> Operand:
            shape = self.operand_shape(old.shape)
            return replace(old, shape=shape, parts=joined.reshaped(old.parts, old.shape, shape))

        def pooled(pool: Pool) -> Pool:
            return replace(pool, window=self.operand_shape((1, *pool.window, 1))[1:-1])

        def kept(source: int | None, shape: Shape) -> Prologue:
            if source is None or not (old := spec.prologues[source]):
                return Prologue()
            parts = joined.reshaped(old.parts, spec.problem.input_shapes[source], shape)
            return replace(old, program=reshaped(old.program), parts=parts)

        new = spec.replace(
            problem=self.problem,
            epilogue=Elementwise() if self.moves_result else reshaped(spec.epilogue),
            prologues=tuple(map(kept, self.sources, self.problem.input_shapes)),
        )
        # Where it cuts a joined axis, none of the input work follows it.
        return new if _joins(new) >= _joins(spec) else new.without(new.input_work)


def _joins(spec: Spec) -> int:
    """Counts the arrays that are joined along the pixels."""
    programs = spec.epilogue, *(prologue.program for prologue in spec.prologues)
    operands = (operand.parts for program in programs for operand in program.operands)
    return sum(map(joined.along_pixels, (*operands, *(each.parts for each in spec.prologues))))


def three_axes(problem: Problem, signal_axis: int) -> Rewrite:
    """Adds spatial axes of size one. A 1-D problem's own axis becomes `signal_axis`."""
    return _with_axes(problem, lambda values, filler: _lift(values, filler, signal_axis))


def unit_axes_first(problem: Problem) -> Rewrite:
    """Moves the axes of size one to the front, so that the last axis is a real one."""
    order = sorted(range(len(problem.axes)), key=lambda i: problem.axes[i] != Axis())
    return _with_axes(problem, lambda values, _: [values[i] for i in order])


def _with_axes(problem: Problem, arrange: Callable[[list[Any], Any], list[Any]]) -> Rewrite:
    """Reshapes the arrays. `arrange(values, filler)` takes a list with a value for each axis."""
    new = replace(problem, axes=tuple(arrange(list(problem.axes), Axis())))
    first, second = new.input_shapes
    return Rewrite(
        new,
        lambda a, b: (a.reshape(first), b.reshape(second)),
        lambda result: result.reshape(problem.result_shape),
        operand_shape=lambda shape: (shape[0], *arrange(list(shape[1:-1]), 1), shape[-1]),
    )


def _lift[T](values: list[T], filler: T, signal_axis: int) -> list[T]:
    before = signal_axis if len(values) == 1 else 3 - len(values)
    return [filler] * before + values + [filler] * (3 - len(values) - before)


def linear(problem: Problem, new: Problem, x_map: Map | None, w_map: Map) -> Rewrite:
    """Rewrites a convolution that equals `new` on linear maps of its inputs, or its gradients."""
    x_source = None if x_map else 0
    x_map = x_map or (lambda x: x)

    def transposed(linear_map: Map) -> Map:
        def result(gradient: jax.Array) -> jax.Array:
            like = jax.ShapeDtypeStruct(problem.result_shape, gradient.dtype)
            [gradient] = jax.linear_transpose(linear_map, like)(gradient)
            if new.out_dtype == problem.out_dtype:  # a saved value comes here too, in its own dtype
                return gradient
            return gradient.astype(problem.out_dtype)

        return result

    if problem.computes == "dx":
        return Rewrite(new, lambda dy, w: (dy, w_map(w)), transposed(x_map), sources=(0, None))
    if problem.computes == "dw":
        return Rewrite(new, lambda x, dy: (x_map(x), dy), transposed(w_map), sources=(x_source, 1))
    return Rewrite(new, lambda x, w: (x_map(x), w_map(w)), sources=(x_source, None))


def not_kept(rewrite: Rewrite) -> Rewrite:
    """Makes a weight gradient copy `x` again, or XLA would keep the forward pass's copy for it."""
    if rewrite.problem.computes != "dw":
        return rewrite
    return replace(rewrite, inputs=lambda *pair: rewrite.inputs(*lax.optimization_barrier(pair)))
