"""Networks that give an image or a volume."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.networks.common import Conv, Dense, GroupNorm


def attention(x: jax.Array) -> jax.Array:
    tokens = GroupNorm()(x).reshape(len(x), -1, x.shape[-1])
    return nn.MultiHeadDotProductAttention(1, dtype=jnp.bfloat16)(tokens).reshape(x.shape)


class DecoderBlock(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = Conv(self.features, (3, 3))(nn.silu(GroupNorm()(x)))
        y = Conv(self.features, (3, 3))(nn.silu(GroupNorm()(y)))
        return y + (x if x.shape == y.shape else Conv(self.features, (1, 1))(x))


class VaeDecoder(nn.Module):
    """Stable Diffusion's, from 4 latent channels to an image of eight times the side."""

    widths: Sequence[int] = (512, 512, 256, 128)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(self.widths[0], (3, 3))(Conv(4, (1, 1))(x))
        x = DecoderBlock(self.widths[0])(x)
        x += attention(x)
        x = DecoderBlock(self.widths[0])(x)
        for stage, width in enumerate(self.widths):
            if stage:
                x = Conv(x.shape[-1], (3, 3))(x.repeat(2, axis=1).repeat(2, axis=2))
            for _ in range(3):
                x = DecoderBlock(width)(x)
        return Conv(3, (3, 3))(nn.silu(GroupNorm()(x)))


def time_embedding(steps: jax.Array, width: int) -> jax.Array:
    angles = steps[:, None] * 1e-4 ** jnp.linspace(0, 1, width // 2)
    time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
    return Dense(4 * width)(nn.silu(Dense(4 * width)(time)))


class TimedBlock(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        y = Conv(self.features, (3, 3))(nn.silu(GroupNorm()(x)))
        y += Dense(self.features)(nn.silu(time))[:, None, None]
        y = Conv(self.features, (3, 3))(nn.silu(GroupNorm()(y)))
        return y + (x if x.shape == y.shape else Conv(self.features, (1, 1))(x))


class DiffusionUNet(nn.Module):
    """DDPM's noise predictor, with attention in the middle only."""

    widths: Sequence[int] = (128, 256, 256, 256)
    blocks: int = 2

    @nn.compact
    def __call__(self, x: jax.Array, steps: jax.Array) -> jax.Array:
        colours, base = x.shape[-1], self.widths[0]
        time = time_embedding(steps, base)

        skips = [Conv(base, (3, 3))(x)]
        for level, width in enumerate(self.widths):
            if level:
                skips.append(Conv(skips[-1].shape[-1], (3, 3), 2)(skips[-1]))
            for _ in range(self.blocks):
                skips.append(TimedBlock(width)(skips[-1], time))

        x = TimedBlock(self.widths[-1])(skips[-1], time)
        x = TimedBlock(self.widths[-1])(x + attention(x), time)

        for level, width in reversed(list(enumerate(self.widths))):
            for _ in range(self.blocks + 1):
                x = TimedBlock(width)(jnp.concatenate([x, skips.pop()], -1), time)
            if level:
                images, height, length, _ = x.shape
                x = jax.image.resize(x, (images, 2 * height, 2 * length, width), "nearest")
                x = Conv(width, (3, 3))(x)
        return Conv(colours, (3, 3))(nn.silu(GroupNorm()(x)))


class VolumeUNet(nn.Module):
    """A 3-D U-Net with instance norms, as in medical segmentation."""

    widths: Sequence[int] = (32, 64, 128, 256)
    labels: int = 4

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = nn.leaky_relu(nn.InstanceNorm(dtype=jnp.bfloat16)(Conv(width, (3, 3, 3))(x)))
            return x

        skips = []
        for width in self.widths[:-1]:
            skips.append(block(x, width))
            x = nn.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = block(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2), dtype=jnp.bfloat16)(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return Conv(self.labels, (1, 1, 1))(x)
