"""Merges small groups into ones that fill the tensor cores."""

import math
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp

from pallas_conv._src.kernels.rewrites.alignment import note_alignment
from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite, linear
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.spec.problem import Problem

_WORTH_MERGING = 2_000_000  # outputs × taps × groups. Fewer take less time than the extra launches.


def merge_groups(problem: Problem, tile: int) -> Rewrite:
    """Joins small groups up to `tile` channels, with zeros in the weights between them."""
    largest = max(problem.group_channels, problem.group_features)
    merged = max(n for n in range(1, max(1, tile // largest) + 1) if problem.groups % n == 0)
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

    rewrite = linear(problem, joined, None, block_diagonal)
    moved = math.prod(joined.w_shape) * problem.dtype.itemsize
    copy = Copy(f"groups are merged, {merged} into one", moved)
    largest = note_alignment(problem, 1).largest if spreads_nan else 0  # in the NaN fallback
    return replace(rewrite, copies=(copy,), largest=largest)


def by_group[S: Source](array: S, groups: int) -> S:
    """Splits the channels into groups, unless they are one that is broadcast."""
    return cast(S, array.reshape((*array.shape[:-1], min(groups, array.shape[-1]), -1)))
