"""Flax's layers, in bfloat16."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

Conv = functools.partial(nn.Conv, dtype=jnp.bfloat16)
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
LayerNorm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)
RMSNorm = functools.partial(nn.RMSNorm, dtype=jnp.bfloat16)
GroupNorm = functools.partial(nn.GroupNorm, dtype=jnp.bfloat16)
BatchNorm = functools.partial(nn.BatchNorm, momentum=0.9, dtype=jnp.bfloat16)
CLASSES = 1000


def conv_norm(
    x: jax.Array, train: bool, features: int, size: int = 1, stride: int = 1, groups: int = 1
) -> jax.Array:
    conv = Conv(
        features, (size, size), stride, size // 2, feature_group_count=groups, use_bias=False
    )
    return BatchNorm(use_running_average=not train)(conv(x))
