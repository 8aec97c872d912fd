"""Checks a full-size result on the device, against float32 at the highest precision.

The reference is a loop of matrix products. A convolution op would need cuDNN's slow autotuning,
or leave an untuned choice in the cache that the timed XLA side reads.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks import passes
from benchmarks.layers import Layer
from pallas_conv._src import accuracy
from pallas_conv._src.problem import Problem, span

# For programs that are not timed: they compile sooner, and without using the GPU.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def error(layer: Layer, name: str, result: jax.Array, operands: passes.Operands) -> jax.Array:
    """The `accuracy.worst_error` of `result`, as the outcome of the pass `name`."""
    wide = passes.Operands(*(operand.astype(jnp.float32) for operand in operands))
    expected = passes.PASSES[name].plain(functools.partial(exact_conv, layer.problem), wide)
    return accuracy.worst_error(result, expected)


def exact_conv(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    axes, groups = problem.axes, problem.groups
    edges = [(axis.low, axis.high, axis.lhs_dilation - 1) for axis in axes]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    taps = problem.w_shape[:-2]
    w = w.reshape(-1, problem.group_channels, groups, problem.group_features)
    extent = (problem.batch, *(span(axis.outputs, axis.stride) for axis in axes), problem.channels)

    def add_tap(index: jax.Array, total: jax.Array) -> jax.Array:
        tap = jnp.unravel_index(index, taps)
        origin = [offset * axis.dilation for offset, axis in zip(tap, axes, strict=True)]
        window = lax.dynamic_slice(x, (0, *origin, 0), extent)
        window = window[:, *(slice(None, None, axis.stride) for axis in axes)]
        rows = window.reshape(-1, groups, problem.group_channels)
        if problem.group_channels == 1:  # nothing to sum, so spare the transposes around a product
            return total + (rows * w[index, 0]).reshape(total.shape)
        product = jnp.einsum("pgc,cgk->pgk", rows, w[index], precision="highest")
        return total + product.reshape(total.shape)

    return lax.fori_loop(0, math.prod(taps), add_tap, jnp.zeros(problem.y_shape, x.dtype))
