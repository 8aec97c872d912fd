"""Exact rewrites of a problem into one that a kernel takes."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.blocks.shared import round_up
from pallas_conv._src.blocks.window import CHANNEL_MULTIPLE
from pallas_conv._src.problem import Axis, Problem, span

type Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Another problem, how to get its inputs, and how to get the caller's result from its own."""

    problem: Problem
    inputs: Callable[[jax.Array, jax.Array], Pair] = lambda a, b: (a, b)
    result: Callable[[jax.Array], jax.Array] = lambda result: result
    copies: tuple[str, ...] = ()  # the passes over activations that it costs, for `explain`

    def then(self, step: Callable[..., "Rewrite"], *args: int) -> "Rewrite":
        after = step(self.problem, *args)
        return Rewrite(
            after.problem,
            lambda a, b: after.inputs(*self.inputs(a, b)),
            lambda result: self.result(after.result(result)),
            self.copies + after.copies,
        )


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


def without_lhs_dilation(problem: Problem) -> Rewrite:
    """For a weight gradient: that of the adjoint convolution, whose stride is this dilation."""
    if all(axis.lhs_dilation == 1 for axis in problem.axes):
        return Rewrite(problem)
    if all(axis.stride == 1 for axis in problem.axes):
        return Rewrite(
            _adjoint(problem), lambda x, dy: (dy, x), lambda dw: _mirror(dw, problem.groups)
        )
    gaps = [(0, 0, 0), *((0, 0, axis.lhs_dilation - 1) for axis in problem.axes), (0, 0, 0)]
    axes = [replace(a, size=span(a.size, a.lhs_dilation), lhs_dilation=1) for a in problem.axes]
    return Rewrite(
        replace(problem, axes=tuple(axes)),
        lambda x, dy: (lax.pad(x, jnp.zeros((), x.dtype), gaps), dy),
        copies=("zeros are inserted into x",),
    )


def split_float32(problem: Problem) -> Rewrite:
    """For a weight gradient: three bfloat16 products, which together keep more bits than TF32."""
    if problem.dtype != jnp.float32:
        return Rewrite(problem)

    def halves(array: jax.Array) -> list[jax.Array]:
        """The leading bits, the same with zeros for what is not finite, and the other bits."""
        finite = jnp.isfinite(array)
        high = jnp.where(finite, (array.view(jnp.int32) & -(2**16)).view(jnp.float32), 0)
        parts = jnp.where(finite, high, array), high, jnp.where(finite, array - high, 0)
        return [part.astype(jnp.bfloat16) for part in parts]

    def inputs(x: jax.Array, dy: jax.Array) -> Pair:
        whole, high, low = halves(dy)
        return jnp.concatenate(halves(x)), jnp.concatenate([whole, low, high])

    split = replace(problem, batch=3 * problem.batch, dtype=jnp.dtype(jnp.bfloat16))
    return Rewrite(split, inputs, copies=("float32 is split into bfloat16 parts",))


def fold_taps(problem: Problem, index: int) -> Rewrite:
    """Moves the taps of one spatial axis into the channels, which leaves it one tap."""
    axis = problem.axes[index]
    axes = (*problem.axes[:index], Axis(size=axis.outputs), *problem.axes[index + 1 :])
    folded = replace(problem, axes=axes, channels=problem.channels * axis.taps)

    def fold(x: jax.Array) -> jax.Array:
        starts = jnp.arange(axis.outputs) * axis.stride - axis.low
        positions = starts[:, None] + jnp.arange(axis.taps) * axis.dilation
        positions = jnp.where(positions < 0, axis.size, positions)
        x = x.reshape(*x.shape[:-1], problem.groups, -1)
        x = jnp.take(x, positions, axis=index + 1, mode="fill", fill_value=0)
        return jnp.moveaxis(x, index + 2, -2).reshape(folded.x_shape)

    def unfold(dw: jax.Array) -> jax.Array:
        dw = dw.squeeze(index)
        dw = dw.reshape(*dw.shape[:-2], axis.taps, problem.group_channels, problem.features)
        return jnp.moveaxis(dw, -3, index)

    copies = (f"{axis.taps} taps of x are folded into its channels",)
    if problem.computes == "dw":
        return Rewrite(folded, lambda x, dy: (fold(x), dy), unfold, copies)
    return Rewrite(
        folded,
        lambda x, w: (fold(x), jnp.moveaxis(w, index, -3).reshape(folded.w_shape)),
        copies=copies,
    )


def fold_thin_input(problem: Problem) -> Rewrite:
    """A stem's few channels would be copied for alignment anyway, and leave the tensor cores idle."""
    rewrite = Rewrite(problem)
    for index in (2, 1):
        axis, channels = problem.axes[index], rewrite.problem.group_channels
        if channels < CHANNEL_MULTIPLE and 1 < axis.taps <= 32 and axis.lhs_dilation == 1:
            rewrite = rewrite.then(unmirror).then(fold_taps, index)
    return rewrite


def note_alignment(problem: Problem, groups: int) -> Rewrite:
    """Changes nothing, but tells of the copies that a kernel makes to align `groups` groups."""
    counts = (problem.channels // groups, problem.features // groups)
    each = " a group" if groups > 1 else ""
    copies = [
        f"{count} channels{each} are padded to {round_up(count, CHANNEL_MULTIPLE)}"
        for count in dict.fromkeys(counts)
        if count % CHANNEL_MULTIPLE
    ]
    return Rewrite(problem, copies=tuple(copies))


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
