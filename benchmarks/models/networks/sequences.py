"""Networks over time: blocks of language and speech models, a vocoder and an audio codec."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.networks.common import BatchNorm, Conv, Dense, LayerNorm


class MambaConv(nn.Module):
    """A Mamba block without its scan: projections and a gate around a causal convolution."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = 2 * x.shape[-1]
        y, gate = Dense(width, use_bias=False)(x), Dense(width, use_bias=False)(x)
        y = nn.silu(Conv(width, (4,), padding="CAUSAL", feature_group_count=width)(y))
        return x + Dense(x.shape[-1], use_bias=False)(y * nn.silu(gate))


class ConformerConv(nn.Module):
    """A Conformer's convolution module."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        y = nn.glu(Conv(2 * width, (1,))(LayerNorm()(x)))
        y = Conv(width, (31,), feature_group_count=width)(y)
        y = nn.silu(BatchNorm(use_running_average=not train)(y))
        return x + Conv(width, (1,))(y)


class VocoderBlock(nn.Module):
    taps: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for dilation in (1, 3, 5):
            y = Conv(x.shape[-1], self.taps, kernel_dilation=dilation)(nn.leaky_relu(x, 0.1))
            x += Conv(x.shape[-1], self.taps)(nn.leaky_relu(y, 0.1))
        return x


class HifiGan(nn.Module):
    """The generator of version 1, from mel frames to samples. Few of its 78 layers are alike."""

    width: int = 512
    upsampling: Sequence[int] = (8, 8, 2, 2)
    taps: Sequence[int] = (3, 7, 11)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(self.width, 7)(x)
        for factor in self.upsampling:
            upsample = nn.ConvTranspose(x.shape[-1] // 2, 2 * factor, [factor], dtype=jnp.bfloat16)
            x = upsample(nn.leaky_relu(x, 0.1))
            branches = [VocoderBlock(taps)(x) for taps in self.taps]
            x = functools.reduce(jnp.add, branches) / len(branches)
        return jnp.tanh(Conv(1, 7)(nn.leaky_relu(x)))


class Snake(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        alpha = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return x + jnp.sin(alpha * x) ** 2 / (alpha + 1e-9)


def _residual_units(x: jax.Array) -> jax.Array:
    for dilation in (1, 3, 9):
        y = nn.Conv(x.shape[-1], 7, kernel_dilation=dilation)(Snake()(x))
        x += 0.3 * nn.Conv(x.shape[-1], 1)(Snake()(y))  # which keeps random weights from growing it
    return x


class AudioCodec(nn.Module):
    """An encoder and a decoder with the Descript Audio Codec's sizes, without its quantiser."""

    widths: tuple[int, int] = (64, 1536)  # the encoder's first, and the decoder's
    strides: Sequence[int] = (2, 4, 8, 8)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(self.widths[0], 7)(x)
        for stride in self.strides:
            x = nn.Conv(2 * x.shape[-1], 2 * stride, stride)(Snake()(_residual_units(x)))
        x = nn.Conv(self.widths[1], 7)(nn.Conv(x.shape[-1], 3)(Snake()(x)))
        for stride in reversed(self.strides):
            x = nn.ConvTranspose(x.shape[-1] // 2, 2 * stride, [stride])(Snake()(x))
            x = _residual_units(x)
        return jnp.tanh(nn.Conv(1, 7)(Snake()(x)))
