"""Exact rewrites of a problem into one that a kernel takes."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.blocks.shared import round_up
from pallas_conv._src.blocks.sm90.window import channel_multiple
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import MAX_ELEMENTS, Axis, Problem, span

type Pair = tuple[jax.Array, jax.Array]
type Map = Callable[[jax.Array], jax.Array]

_NONE = Epilogue()
_TILE = 64  # channels
_WORTH_MERGING = 2_000_000  # outputs × taps × groups. Fewer take less time than the extra launches.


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

    def then(self, step: Callable[..., "Rewrite"], *args: Any) -> "Rewrite":
        after = step(self.problem, *args)
        return Rewrite(
            after.problem,
            lambda a, b: after.inputs(*self.inputs(a, b)),
            lambda result: self.result(after.result(result)),
            self.copies + after.copies,
            max(self.largest, after.largest),
        )


def why_too_large(
    problem: Problem, lone_axis: int, prepare: Callable[[Problem, Epilogue], Rewrite]
) -> str | None:
    """The caller's arrays are within the limit, but a kernel's copies of them may not be."""
    prepared = three_axes(problem, lone_axis).then(prepare, Epilogue())
    if prepared.largest <= MAX_ELEMENTS:
        return None
    notes = " and ".join(dict.fromkeys(copy.note for copy in prepared.copies))
    return f"an array has 2³¹ elements or more once {notes}"


def three_axes(problem: Problem, lone_axis: int) -> Rewrite:
    """Adds spatial axes of size one. A 1-D problem's own axis becomes `lone_axis`."""
    lifted = replace(problem, axes=tuple(lift(list(problem.axes), Axis(), lone_axis)))
    first, second = lifted.input_shapes
    return Rewrite(
        lifted,
        lambda a, b: (a.reshape(first), b.reshape(second)),
        lambda result: result.reshape(problem.result_shape),
    )


def lift[T](values: list[T], filler: T, lone_axis: int) -> list[T]:
    before = lone_axis if len(values) == 1 else 3 - len(values)
    return [filler] * before + values + [filler] * (3 - len(values) - before)


def as_forward(problem: Problem) -> Rewrite:
    """An input gradient is the adjoint convolution of `dy`, with the weights as they lie."""
    if problem.computes != "dx":
        return Rewrite(problem)
    return Rewrite(replace(_adjoint(problem), computes="y", mirrored=True))


def unmirror(problem: Problem) -> Rewrite:
    if not problem.mirrored:
        return Rewrite(problem)
    return Rewrite(replace(problem, mirrored=False), lambda x, w: (x, _mirror(w, problem.groups)))


def exchange_operands(problem: Problem) -> Rewrite:
    """A weight gradient is that of the adjoint convolution, mirrored."""
    return Rewrite(_adjoint(problem), lambda x, dy: (dy, x), lambda dw: _mirror(dw, problem.groups))


def without_lhs_dilation(problem: Problem) -> Rewrite:
    """For a weight gradient. The adjoint convolution has this dilation as its stride."""
    if all(axis.lhs_dilation == 1 for axis in problem.axes):
        return Rewrite(problem)
    if all(axis.stride == 1 for axis in problem.axes):
        return exchange_operands(problem)
    gaps = [(0, 0, 0), *((0, 0, axis.lhs_dilation - 1) for axis in problem.axes), (0, 0, 0)]
    axes = [replace(a, size=span(a.size, a.lhs_dilation), lhs_dilation=1) for a in problem.axes]
    dilated = replace(problem, axes=tuple(axes))
    moved = math.prod(dilated.x_shape) * problem.dtype.itemsize
    return Rewrite(
        dilated,
        lambda x, dy: (lax.pad(x, jnp.zeros((), x.dtype), gaps), dy),
        copies=(Copy("zeros are inserted into x", moved),),
        largest=math.prod(dilated.x_shape),
    )


def merge_groups(problem: Problem) -> Rewrite:
    """Joins small groups into ones that fill a tile, with zeros in the weights between them."""
    largest = max(problem.group_channels, problem.group_features)
    merged = max(n for n in range(1, max(1, _TILE // largest) + 1) if problem.groups % n == 0)
    products = problem.multiply_adds // (problem.group_channels * problem.group_features)
    if merged == 1 or products < _WORTH_MERGING:
        return Rewrite(problem)
    spreads_nan = problem.computes != "dw" and problem.acc_dtype == jnp.float32
    joined = replace(problem, groups=problem.groups // merged, spreads_nan=spreads_nan)

    def block_diagonal(w: jax.Array) -> jax.Array:
        # As a constant, the mask would make the program as large as the weights.
        group = jnp.arange(problem.features, dtype=jnp.uint32) // problem.group_features
        own = group % merged == jnp.arange(merged, dtype=jnp.uint32)[:, None, None]
        return jnp.where(own, w[..., None, :, :], 0).reshape(joined.w_shape)

    rewrite = linear(problem, joined, lambda x: x, block_diagonal)
    moved = math.prod(joined.w_shape) * problem.dtype.itemsize
    copy = Copy(f"groups are merged, {merged} into one", moved)
    redone = note_alignment(problem, 1).largest  # by the direct kernel, after a NaN
    return replace(rewrite, copies=(copy,), largest=redone * spreads_nan)


def note_alignment(problem: Problem, groups: int, epilogue: Epilogue = _NONE) -> Rewrite:
    """Changes nothing, but tells of the copies that a kernel makes to align `groups` groups."""
    x_size, y_size = math.prod(problem.x_shape), math.prod(problem.y_shape)
    if problem.computes == "dw":
        y_dtype, beside_y = problem.dtype, []
    else:  # all that has the output's features is padded with it
        y_dtype, beside_y = problem.out_dtype, [math.prod(problem.w_shape) * problem.dtype.itemsize]
        beside_y += [math.prod(each.shape) * each.dtype.itemsize for each in epilogue.operands]
    arrays = [(x_size, problem.channels, problem.dtype, list[int]())] * (not problem.pixel_pitch)
    arrays += [(y_size, problem.features, y_dtype, beside_y)]

    copies, largest = [], math.prod(problem.w_shape)
    for size, channels, dtype, beside in arrays:
        count = channels // groups
        if (padded := round_up(count, channel_multiple(dtype))) > count:
            note = f"{count} channels{' a group' * (groups > 1)} are padded to {padded}"
            copies += [
                Copy(note, n * (1 + padded / count)) for n in (size * dtype.itemsize, *beside)
            ]
        largest = max(largest, size // count * padded)
    return Rewrite(problem, copies=tuple(copies), largest=largest)


def by_group(array: jax.Array, groups: int) -> jax.Array:
    """Splits the channels into groups, unless they are one that is broadcast."""
    return array.reshape(*array.shape[:-1], min(groups, array.shape[-1]), -1)


def linear(problem: Problem, new: Problem, x_map: Map, w_map: Map) -> Rewrite:
    """For a convolution that equals `new` on linear maps of its inputs. Its gradients follow."""

    def transposed(linear_map: Map) -> Map:
        def result(gradient: jax.Array) -> jax.Array:
            like = jax.ShapeDtypeStruct(problem.result_shape, gradient.dtype)
            return jax.linear_transpose(linear_map, like)(gradient)[0].astype(problem.out_dtype)

        return result

    if problem.computes == "dx":
        return Rewrite(new, lambda dy, w: (dy, w_map(w)), transposed(x_map))
    if problem.computes == "dw":
        return Rewrite(new, lambda x, dy: (x_map(x), dy), transposed(w_map))
    return Rewrite(new, lambda x, w: (x_map(x), w_map(w)))


def _adjoint(problem: Problem) -> Problem:
    """The convolution from the outputs back to the inputs."""
    axes = []
    for axis in problem.axes:
        reach = span(axis.taps, axis.dilation) - 1
        low = reach - axis.low
        high = span(axis.size, axis.lhs_dilation) + reach - span(axis.outputs, axis.stride) - low
        steps = {"stride": axis.lhs_dilation, "lhs_dilation": axis.stride}
        axes.append(replace(axis, size=axis.outputs, low=low, high=high, **steps))
    return replace(problem, axes=tuple(axes), channels=problem.features, features=problem.channels)


def _mirror(w: jax.Array, groups: int) -> jax.Array:
    """The weights of the adjoint convolution."""
    *taps, group_channels, _ = w.shape
    w = jnp.flip(w, range(len(taps))).reshape(*taps, group_channels, groups, -1)
    return w.swapaxes(-3, -1).reshape(*taps, -1, groups * group_channels)
