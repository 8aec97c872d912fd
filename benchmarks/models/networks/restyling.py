"""These networks turn an image into another: in a painter's style, or with more pixels."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.networks.common import Conv


def _reflected(x: jax.Array, features: int, size: int = 3, stride: int = 1) -> jax.Array:
    margin = (size // 2, size // 2)
    x = jnp.pad(x, ((0, 0), margin, margin, (0, 0)), mode="reflect")
    return nn.Conv(features, (size, size), stride, "VALID")(x)


def _normalised(x: jax.Array, features: int, size: int = 3, stride: int = 1) -> jax.Array:
    return nn.InstanceNorm()(_reflected(x, features, size, stride))


class StyleTransfer(nn.Module):
    """This is the network of Johnson et al., in float32, with instance norms and resizing."""

    width: int = 32
    levels: int = 2
    blocks: int = 5

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(_normalised(x, self.width, 9))
        for _ in range(self.levels):
            x = nn.relu(_normalised(x, 2 * x.shape[-1], stride=2))
        for _ in range(self.blocks):
            x += _normalised(nn.relu(_normalised(x, x.shape[-1])), x.shape[-1])
        for _ in range(self.levels):
            images, height, length, width = x.shape
            x = jax.image.resize(x, (images, 2 * height, 2 * length, width), "bilinear")
            x = nn.relu(_normalised(x, width // 2))
        return _reflected(x, 3, 9)


def _dense_block(x: jax.Array) -> jax.Array:
    width, maps = x.shape[-1], [x]
    for _ in range(4):
        maps.append(nn.leaky_relu(Conv(width // 2, (3, 3))(jnp.concatenate(maps, -1)), 0.2))
    return x + 0.2 * Conv(width, (3, 3))(jnp.concatenate(maps, -1))


def _pixel_shuffle(x: jax.Array) -> jax.Array:
    """The channels are in PyTorch's order, with the four pixels of each feature together."""
    images, height, length, _ = x.shape
    x = x.reshape(images, height, length, -1, 2, 2).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(images, 2 * height, 2 * length, -1)


class SuperResolution(nn.Module):
    """A short ESRGAN generator makes each side four times as long, by two pixel shuffles."""

    width: int = 64
    groups: int = 3
    blocks: int = 3  # in each group

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = shallow = Conv(self.width, (3, 3))(x)
        for _ in range(self.groups):
            y = x
            for _ in range(self.blocks):
                y = _dense_block(y)
            x += 0.2 * y
        x = shallow + Conv(self.width, (3, 3))(x)
        for _ in range(2):
            x = nn.leaky_relu(_pixel_shuffle(Conv(4 * self.width, (3, 3))(x)), 0.2)
        return Conv(3, (3, 3))(nn.leaky_relu(Conv(self.width, (3, 3))(x), 0.2))
