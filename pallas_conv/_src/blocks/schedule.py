"""Shares a grid of work tiles among the CTAs of a persistent kernel."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.blocks.launch import CTA_AXIS
from pallas_conv._src.blocks.loops import Index, unravel


@dataclasses.dataclass(frozen=True)
class Schedule:
    """This CTA's share of a grid of work tiles: `schedule[i]` for each `i` below `count`.

    Tiles that are neighbours should run at one time. So with a CTA for each SM they are
    dealt out round-robin. With many more CTAs, which the GPU starts in order, each takes
    `consecutive` ones.
    """

    grid: tuple[int, ...]
    consecutive: bool = False

    @property
    def count(self) -> jax.Array:
        whole, rest = divmod(math.prod(self.grid), lax.axis_size(CTA_AXIS))
        return whole + jnp.int32(lax.axis_index(CTA_AXIS) < rest)

    def __getitem__(self, number: Index) -> tuple[Index, ...]:
        cta, ctas = lax.axis_index(CTA_AXIS), lax.axis_size(CTA_AXIS)
        if not self.consecutive:
            return unravel(number * ctas + cta, self.grid)
        whole, rest = divmod(math.prod(self.grid), ctas)
        return unravel(cta * whole + jnp.minimum(cta, rest) + number, self.grid)
