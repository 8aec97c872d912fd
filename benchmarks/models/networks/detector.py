"""An object detector in the style of YOLOv8."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.networks.common import Conv, conv_norm


def conv_silu(
    x: jax.Array, train: bool, features: int, size: int = 1, stride: int = 1
) -> jax.Array:
    return nn.silu(conv_norm(x, train, features, size, stride))


class CrossStage(nn.Module):
    """Half of the channels go through bottlenecks, and every stage's result is joined."""

    features: int
    depth: int = 1
    shortcut: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        half = self.features // 2
        parts = jnp.split(conv_silu(x, train, self.features), 2, axis=-1)
        for _ in range(self.depth):
            y = conv_silu(conv_silu(parts[-1], train, half, 3), train, half, 3)
            parts.append(parts[-1] + y if self.shortcut else y)
        return conv_silu(jnp.concatenate(parts, -1), train, self.features)


class Detector(nn.Module):
    """Of the small model's size. It gives each cell's box and class scores, at three scales."""

    width: int = 32
    depths: Sequence[int] = (1, 2, 2, 1)
    box_bins: int = 64
    classes: int = 80

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> list[jax.Array]:
        x, scales = conv_silu(x, train, self.width, 3, 2), []
        for depth in self.depths:
            x = conv_silu(x, train, 2 * x.shape[-1], 3, 2)
            x = CrossStage(x.shape[-1], depth, shortcut=True)(x, train)
            scales.append(x)

        pyramid = [conv_silu(x, train, x.shape[-1] // 2)]
        for _ in range(3):
            pyramid.append(nn.max_pool(pyramid[-1], (5, 5), padding="SAME"))
        top_down = [conv_silu(jnp.concatenate(pyramid, -1), train, x.shape[-1])]
        for finer in reversed(scales[1:-1]):
            x = jnp.concatenate([top_down[-1].repeat(2, axis=1).repeat(2, axis=2), finer], -1)
            top_down.append(CrossStage(finer.shape[-1])(x, train))
        bottom_up = [top_down.pop()]
        for coarser in reversed(top_down):
            x = conv_silu(bottom_up[-1], train, bottom_up[-1].shape[-1], 3, 2)
            bottom_up.append(
                CrossStage(coarser.shape[-1])(jnp.concatenate([x, coarser], -1), train)
            )

        def head(x: jax.Array, width: int, outputs: int) -> jax.Array:
            return Conv(outputs, (1, 1))(conv_silu(conv_silu(x, train, width, 3), train, width, 3))

        heads = (self.box_bins, self.box_bins), (4 * self.width, self.classes)
        return [head(x, *sizes) for x in bottom_up for sizes in heads]
