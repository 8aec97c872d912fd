"""Stable Diffusion's U-Net predicts the noise in a latent image, given a text."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.networks.common import Conv, Dense, GroupNorm, LayerNorm
from benchmarks.models.networks.images import TimedBlock, time_embedding

TEXT_SHAPE = (77, 768)  # tokens and features
HEADS = 8


def _attention(x: jax.Array, context: jax.Array) -> jax.Array:
    def heads(tokens: jax.Array) -> jax.Array:
        return Dense(x.shape[-1], use_bias=False)(tokens).reshape(*tokens.shape[:2], HEADS, -1)

    y = nn.dot_product_attention(heads(x), heads(context), heads(context))
    return Dense(x.shape[-1])(y.reshape(x.shape))


class Transformer(nn.Module):
    """The pixels attend to each other and to the text, and then pass through a GEGLU."""

    @nn.compact
    def __call__(self, x: jax.Array, text: jax.Array) -> jax.Array:
        width = x.shape[-1]
        tokens = Conv(width, (1, 1))(GroupNorm()(x)).reshape(len(x), -1, width)
        normalised = LayerNorm()(tokens)
        tokens += _attention(normalised, normalised)
        tokens += _attention(LayerNorm()(tokens), text)
        value, gate = jnp.split(Dense(8 * width)(LayerNorm()(tokens)), 2, axis=-1)
        tokens += Dense(width)(value * nn.gelu(gate))
        return x + Conv(width, (1, 1))(tokens.reshape(x.shape))


class UNet(nn.Module):
    """This is version 1, whose coarsest level has attention only in the middle."""

    widths: Sequence[int] = (320, 640, 1280, 1280)
    blocks: int = 2

    @nn.compact
    def __call__(self, x: jax.Array, steps: jax.Array, text: jax.Array) -> jax.Array:
        latents, time = x.shape[-1], time_embedding(steps, self.widths[0])

        def block(x: jax.Array, level: int) -> jax.Array:
            x = TimedBlock(self.widths[level])(x, time)
            return Transformer()(x, text) if level < len(self.widths) - 1 else x

        skips = [Conv(self.widths[0], (3, 3))(x)]
        for level in range(len(self.widths)):
            if level:
                skips.append(Conv(skips[-1].shape[-1], (3, 3), 2, padding=1)(skips[-1]))
            for _ in range(self.blocks):
                skips.append(block(skips[-1], level))

        x = Transformer()(TimedBlock(self.widths[-1])(skips[-1], time), text)
        x = TimedBlock(self.widths[-1])(x, time)

        for level in reversed(range(len(self.widths))):
            for _ in range(self.blocks + 1):
                x = block(jnp.concatenate([x, skips.pop()], -1), level)
            if level:
                images, height, length, width = x.shape
                x = jax.image.resize(x, (images, 2 * height, 2 * length, width), "nearest")
                x = Conv(width, (3, 3))(x)
        return Conv(latents, (3, 3))(nn.silu(GroupNorm()(x)))
