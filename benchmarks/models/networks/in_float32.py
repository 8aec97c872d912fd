"""Residual networks in Flax's default dtype, float32."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.networks.common import CLASSES


def _batch_norm(x: jax.Array, train: bool) -> jax.Array:
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, dtype=x.dtype)(x)


class GoResNet(nn.Module):
    """A tower of pre-activation blocks scores each move, and last the position, as AlphaZero's.

    It computes in its input's dtype, so it also runs in bfloat16.
    """

    width: int = 128
    blocks: int = 6

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        boards, rows, columns, _ = x.shape
        conv = functools.partial(nn.Conv, dtype=x.dtype)
        dense = functools.partial(nn.Dense, dtype=x.dtype)
        x = conv(self.width, (3, 3))(x)
        for _ in range(self.blocks):
            y = conv(self.width, (3, 3))(nn.relu(_batch_norm(x, train)))
            x += conv(self.width, (3, 3))(nn.relu(_batch_norm(y, train)))
        x = nn.relu(_batch_norm(x, train))

        def head(features: int) -> jax.Array:
            return nn.relu(_batch_norm(conv(features, (1, 1))(x), train)).reshape(boards, -1)

        moves = dense(rows * columns + 1)(head(2))
        value = jnp.tanh(dense(1)(nn.relu(dense(self.width)(head(1)))))
        return jnp.concatenate([moves, value], -1)


class CifarResNet(nn.Module):
    """This is ResNet-18 for small images, whose stem neither strides nor pools."""

    depths: Sequence[int] = (2, 2, 2, 2)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def layer(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            conv = nn.Conv(features, (size, size), stride, size // 2, use_bias=False)
            return _batch_norm(conv(x), train)

        x = nn.relu(layer(x, 64, 3))
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = layer(nn.relu(layer(x, width, 3, stride)), width, 3)
                x = nn.relu(y + (x if stride == 1 else layer(x, width, 1, stride)))
        return nn.Dense(10)(x.mean((1, 2)))


class StandardisedConv(nn.Module):
    """Each feature's weights get a mean of 0 and a variance of 1 before they are used."""

    features: int
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        w = self.param("kernel", nn.initializers.lecun_normal(), shape)
        w -= w.mean((0, 1, 2))
        w /= jnp.sqrt(jnp.square(w).mean((0, 1, 2)) + 1e-5)
        return jax.lax.conv_general_dilated(
            x, w, (self.stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )


class GroupNormResNet(nn.Module):
    """This is ResNet-50 with group norms and standardised weights, as in Big Transfer."""

    depths: Sequence[int] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        norm = functools.partial(nn.GroupNorm, 32)
        x = nn.relu(norm()(StandardisedConv(64, 7, 2)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(norm()(StandardisedConv(width)(x)))
                y = nn.relu(norm()(StandardisedConv(width, 3, stride)(y)))
                y = norm()(StandardisedConv(4 * width)(y))
                if x.shape != y.shape:
                    x = norm()(StandardisedConv(4 * width, 1, stride)(x))
                x = nn.relu(x + y)
        return nn.Dense(CLASSES)(x.mean((1, 2)))
