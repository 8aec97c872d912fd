"""A causal decoder makes a video one chunk at a time, and carries frames from chunk to chunk."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.networks.common import Conv, RMSNorm

CARRIED_FRAMES = 2


class CausalConv(nn.Module):
    """The layer keeps the last frames of its input in the collection "cache"."""

    features: int
    size: int = 3  # in space

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (len(x), CARRIED_FRAMES, *x.shape[2:])
        carried = self.variable("cache", "frames", jnp.zeros, shape, x.dtype)
        x = jnp.concatenate([carried.value, x], axis=1)
        carried.value = x[:, -CARRIED_FRAMES:]
        window, margin = (CARRIED_FRAMES + 1, self.size, self.size), self.size // 2
        return Conv(self.features, window, padding=(0, margin, margin))(x)


def _block(x: jax.Array, features: int) -> jax.Array:
    y = CausalConv(features)(nn.silu(RMSNorm()(x)))
    y = CausalConv(features)(nn.silu(RMSNorm()(y)))
    return y + (x if x.shape == y.shape else Conv(features, (1, 1, 1))(x))


def _attention_in_each_frame(x: jax.Array) -> jax.Array:
    tokens = RMSNorm()(x).reshape(*x.shape[:2], -1, x.shape[-1])
    return nn.MultiHeadDotProductAttention(1, dtype=jnp.bfloat16)(tokens).reshape(x.shape)


def _twice_the_frames(x: jax.Array) -> jax.Array:
    videos, frames, *frame = x.shape
    pairs = CausalConv(2 * x.shape[-1], size=1)(x).reshape(*x.shape[:-1], 2, -1)
    return jnp.moveaxis(pairs, 4, 2).reshape(videos, 2 * frames, *frame)


def _twice_the_side(x: jax.Array) -> jax.Array:
    videos, frames, height, length, width = x.shape
    x = jax.image.resize(x, (videos, frames, 2 * height, 2 * length, width), "nearest")
    return Conv(width // 2, (3, 3))(x)


class VideoDecoder(nn.Module):
    """With the sizes of Wan's VAE, a latent frame becomes four frames of eight times the side."""

    widths: Sequence[int] = (384, 384, 192, 96)
    blocks: int = 3

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _block(CausalConv(self.widths[0])(x), self.widths[0])
        x = _block(x + _attention_in_each_frame(x), self.widths[0])
        for stage, width in enumerate(self.widths):
            if stage in (1, 2):
                x = _twice_the_frames(x)
            if stage:
                x = _twice_the_side(x)
            for _ in range(self.blocks):
                x = _block(x, width)
        return CausalConv(3)(nn.silu(RMSNorm()(x)))
