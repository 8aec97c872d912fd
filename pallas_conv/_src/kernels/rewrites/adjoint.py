"""Rewrites by the adjoint convolution, which leads from the outputs back to the inputs."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite
from pallas_conv._src.spec.problem import Problem, span


def as_forward(problem: Problem) -> Rewrite:
    """Rewrites an input gradient as the adjoint convolution of `dy`, on the weights as they lie."""
    if problem.computes != "dx":
        return Rewrite(problem)
    return Rewrite(replace(_adjoint(problem), computes="y", mirrored=True))


def unmirror(problem: Problem) -> Rewrite:
    if not problem.mirrored:
        return Rewrite(problem)
    return Rewrite(replace(problem, mirrored=False), lambda x, w: (x, _mirror(w, problem.groups)))


def exchange_operands(problem: Problem) -> Rewrite:
    """Rewrites a weight gradient as that of the adjoint convolution, mirrored."""
    return Rewrite(
        _adjoint(problem),
        lambda x, dy: (dy, x),
        lambda dw: _mirror(dw, problem.groups),
        sources=(1, 0),
    )


def as_adjoint(problem: Problem) -> Rewrite:
    """Rewrites any pass as one of the adjoint convolution, where `x` and `y` change places."""
    if problem.computes == "dw":
        rewrite = exchange_operands(problem)
    else:
        adjoint = replace(_adjoint(problem), computes="dx" if problem.computes == "y" else "y")
        rewrite = Rewrite(adjoint, lambda a, w: (a, _mirror(w, problem.groups)), sources=(0, None))
    moved = 2 * math.prod(problem.w_shape) * problem.dtype.itemsize
    return replace(rewrite, copies=(Copy("it runs as its adjoint", moved),))


def without_lhs_dilation(problem: Problem) -> Rewrite:
    """Rewrites a weight gradient. The adjoint convolution has this dilation as its stride."""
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
        sources=(None, 1),
    )


def _adjoint(problem: Problem) -> Problem:
    axes = tuple(axis.adjoint() for axis in problem.axes)
    return replace(problem, axes=axes, channels=problem.features, features=problem.channels)


def _mirror(w: jax.Array, groups: int) -> jax.Array:
    """Returns the weights of the adjoint convolution."""
    *taps, group_channels, _ = w.shape
    w = jnp.flip(w, range(len(taps))).reshape(*taps, group_channels, groups, -1)
    return w.swapaxes(-3, -1).reshape(*taps, -1, groups * group_channels)
