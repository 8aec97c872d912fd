"""Exact rewrites of a problem into one that a kernel takes."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.blocks.shared import round_up
from pallas_conv._src.blocks.window import CHANNEL_MULTIPLE
from pallas_conv._src.problem import Axis, Problem, span


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """A problem with the same outputs as the caller's, in the same order, and how to get its inputs."""

    problem: Problem
    inputs: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    copies: tuple[str, ...] = ()  # the passes over memory that it costs, for `explain`

    def then(self, after: "Rewrite") -> "Rewrite":
        return Rewrite(
            after.problem, lambda x, w: after.inputs(*self.inputs(x, w)), self.copies + after.copies
        )


def canonical(problem: Problem, lone_axis: int) -> Rewrite:
    """Three spatial axes and no input dilation. A 1-D problem's axis becomes `lone_axis`."""
    axes = [
        dataclasses.replace(axis, size=span(axis.size, axis.lhs_dilation), lhs_dilation=1)
        for axis in problem.axes
    ]
    lifted = dataclasses.replace(problem, axes=tuple(three_axes(axes, Axis(), lone_axis)))
    gaps = [(0, 0, 0), *((0, 0, axis.lhs_dilation - 1) for axis in problem.axes), (0, 0, 0)]
    dilates = any(gap for _, _, gap in gaps)

    def inputs(x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = lax.pad(x, jnp.zeros((), x.dtype), gaps) if dilates else x
        return x.reshape(lifted.x_shape), w.reshape(lifted.w_shape)

    return Rewrite(lifted, inputs, ("zeros are inserted into x",) * dilates)


def three_axes[T](values: list[T], filler: T, lone_axis: int) -> list[T]:
    before = lone_axis if len(values) == 1 else 3 - len(values)
    return [filler] * before + values + [filler] * (3 - len(values) - before)


def fold_taps(problem: Problem, index: int) -> Rewrite:
    """Moves the taps of one spatial axis into the channels, which leaves it one tap and no stride."""
    axis = problem.axes[index]
    axes = (*problem.axes[:index], Axis(size=axis.outputs), *problem.axes[index + 1 :])
    folded = dataclasses.replace(problem, axes=axes, channels=problem.channels * axis.taps)

    def inputs(x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        starts = jnp.arange(axis.outputs) * axis.stride - axis.low
        positions = starts[:, None] + jnp.arange(axis.taps) * axis.dilation
        positions = jnp.where(positions < 0, axis.size, positions)
        x = x.reshape(*x.shape[:-1], problem.groups, -1)
        x = jnp.take(x, positions, axis=index + 1, mode="fill", fill_value=0)
        x, w = jnp.moveaxis(x, index + 2, -2), jnp.moveaxis(w, index, -3)
        return x.reshape(folded.x_shape), w.reshape(folded.w_shape)

    return Rewrite(folded, inputs, (f"{axis.taps} taps of x are folded into its channels",))


def alignment_copies(channels: int, features: int) -> tuple[str, ...]:
    return tuple(
        f"{name} is padded from {count} channels to {round_up(count, CHANNEL_MULTIPLE)}"
        for name, count in (("x", channels), ("the output", features))
        if count % CHANNEL_MULTIPLE
    )
