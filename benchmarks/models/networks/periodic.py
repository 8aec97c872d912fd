"""A dilated ResNet, as in PDEArena, advances fields on a periodic grid by one step in time."""

from collections.abc import Sequence

import equinox as eqx
import jax


class DilatedBlock(eqx.Module):
    norms: list[eqx.nn.GroupNorm]
    convs: list[eqx.nn.Conv2d]

    def __init__(self, key: jax.Array, width: int, dilations: Sequence[int]) -> None:
        self.norms = [eqx.nn.GroupNorm(1, width) for _ in dilations]
        self.convs = [
            eqx.nn.Conv2d(width, width, 3, padding=d, dilation=d, padding_mode="CIRCULAR", key=own)
            for d, own in zip(dilations, jax.random.split(key, len(dilations)), strict=True)
        ]

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for norm, conv in zip(self.norms, self.convs, strict=True):
            y = jax.nn.relu(conv(norm(y)))
        return x + y


class PeriodicResNet(eqx.Module):
    """The network is float32, channels-first, and written for one sample."""

    lift: eqx.nn.Conv2d
    blocks: list[DilatedBlock]
    project: eqx.nn.Conv2d

    def __init__(
        self,
        key: jax.Array,
        fields: int = 2,
        width: int = 32,
        blocks: int = 2,
        dilations: Sequence[int] = (1, 2, 4, 8, 4, 2, 1),
    ) -> None:
        first, last, *keys = jax.random.split(key, blocks + 2)
        self.lift = eqx.nn.Conv2d(fields, width, 1, key=first)
        self.blocks = [DilatedBlock(own, width, dilations) for own in keys]
        self.project = eqx.nn.Conv2d(width, fields, 1, key=last)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.lift(x)
        for block in self.blocks:
            x = block(x)
        return self.project(x)
