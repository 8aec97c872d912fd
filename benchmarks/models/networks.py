"""The networks, written as they would be without pallas_conv: nothing here knows of it.

The Flax ones compute in bfloat16 and keep float32 parameters.
"""

import functools
from collections.abc import Sequence

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp

Conv = functools.partial(nn.Conv, dtype=jnp.bfloat16)
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
LayerNorm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)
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


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.relu(conv_norm(x, train, self.width))
        y = nn.relu(conv_norm(y, train, self.width, 3, self.stride))
        y = conv_norm(y, train, 4 * self.width)
        if x.shape != y.shape:
            x = conv_norm(x, train, 4 * self.width, 1, self.stride)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Version 1.5, which strides in the 3×3 layer."""

    depths: Sequence[int] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(conv_norm(x, train, 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = Bottleneck(64 << stage, 2 if stage and not block else 1)(x, train)
        return Dense(CLASSES)(x.mean((1, 2)))


class ConvNeXtBlock(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        y = LayerNorm()(Conv(width, (7, 7), feature_group_count=width)(x))
        y = Dense(width)(nn.gelu(Dense(4 * width)(y)))
        scale = self.param("layer_scale", nn.initializers.constant(1e-6), (width,))
        return x + scale.astype(y.dtype) * y


class ConvNeXt(nn.Module):
    depths: Sequence[int] = (3, 3, 9, 3)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = LayerNorm()(Conv(96, (4, 4), 4)(x))
        for stage, depth in enumerate(self.depths):
            if stage:
                x = Conv(96 << stage, (2, 2), 2)(LayerNorm()(x))
            for _ in range(depth):
                x = ConvNeXtBlock()(x)
        return Dense(CLASSES)(LayerNorm()(x.mean((1, 2))))


class InvertedResidual(nn.Module):
    expansion: int
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = self.expansion * x.shape[-1]
        y = nn.relu6(conv_norm(x, train, width)) if self.expansion > 1 else x
        y = nn.relu6(conv_norm(y, train, width, 3, self.stride, groups=width))
        y = conv_norm(y, train, self.features)
        return x + y if x.shape == y.shape else y


class MobileNetV2(nn.Module):
    # Each stage's expansion, features, blocks and stride.
    stages: Sequence[tuple[int, int, int, int]] = (
        *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
        *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
    )

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu6(conv_norm(x, train, 32, 3, 2))
        for expansion, features, blocks, stride in self.stages:
            for block in range(blocks):
                x = InvertedResidual(expansion, features, 1 if block else stride)(x, train)
        x = nn.relu6(conv_norm(x, train, 1280))
        return Dense(CLASSES)(x.mean((1, 2)))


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
        tokens = GroupNorm()(x).reshape(len(x), -1, x.shape[-1])
        x += nn.MultiHeadDotProductAttention(1, dtype=jnp.bfloat16)(tokens).reshape(x.shape)
        x = DecoderBlock(self.widths[0])(x)
        for stage, width in enumerate(self.widths):
            if stage:
                x = Conv(x.shape[-1], (3, 3))(x.repeat(2, axis=1).repeat(2, axis=2))
            for _ in range(3):
                x = DecoderBlock(width)(x)
        return Conv(3, (3, 3))(nn.silu(GroupNorm()(x)))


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


def equinox_cnn(key: jax.Array, widths: Sequence[int] = (64, 128, 256, 512)) -> eqx.Module:
    """In the style of VGG: float32, channels-first, and written for one image."""
    layers: list = []
    for before, width in zip((3, *widths), widths, strict=False):
        for channels in (before, width):
            key, own = jax.random.split(key)
            layers += [eqx.nn.Conv2d(channels, width, 3, padding=1, key=own)]
            layers += [eqx.nn.Lambda(jax.nn.relu)]
        layers += [eqx.nn.MaxPool2d(2, 2)]
    layers += [eqx.nn.Lambda(functools.partial(jnp.mean, axis=(1, 2)))]
    return eqx.nn.Sequential([*layers, eqx.nn.Linear(widths[-1], CLASSES, key=key)])
