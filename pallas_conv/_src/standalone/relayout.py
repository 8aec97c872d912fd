"""Copies between the layouts that oneDNN's format tags name, such as "nChw16c"."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.standalone.reorder import reorder


def relayout(
    x: jax.Array,
    source: str,
    target: str,
    *,
    sizes: Mapping[str, int] | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Copies `x` from the layout `source` to the layout `target`.

    A layout has a letter for each dimension, outermost first. A capital is a dimension that is cut
    into blocks, and the blocks come last, each as a size and a small letter. So "nChw16c" has the
    shape `(N, ceil(C / 16), H, W, 16)`. A ragged block is filled with zeros. Where `source` has
    such blocks, `sizes` gives the dimensions' true sizes, as in `{"c": 20}`.
    """
    before, after = _Tag.parse("source", source), _Tag.parse("target", target)
    if sorted(before.dimensions) != sorted(after.dimensions):
        raise ValueError(f"source and target need the same dimensions; got {source!r}, {target!r}")
    blocks = tuple(size for _, size in before.blocks)
    if x.ndim != len(before.letters) or x.shape[len(before.dimensions) :] != blocks:
        form = ", ".join([*before.dimensions.upper(), *map(str, blocks)])
        raise ValueError(f"x must have shape ({form}) in the layout {source!r}; got {x.shape}")
    counts = dict(zip(before.dimensions, x.shape, strict=False))
    for letter, size in (sizes or {}).items():
        if (
            letter not in counts
            or size < 0
            or pl.cdiv(size, before.block(letter)) != counts[letter]
        ):
            raise ValueError(f"sizes must fit x of shape {x.shape} in {source!r}; got {sizes}")

    if not before.blocks:
        return _to_blocks(x, before.dimensions, after, interpret)
    order = before.axes_by_dimension(after.dimensions)
    whole = [counts[letter] * before.block(letter) for letter in after.dimensions]
    plain = reorder(x, order, interpret=interpret).reshape(whole)
    plain = plain[tuple(slice((sizes or {}).get(letter)) for letter in after.dimensions)]
    return _to_blocks(plain, after.dimensions, after, interpret) if after.blocks else plain


@dataclasses.dataclass(frozen=True)
class _Tag:
    dimensions: str  # in small letters
    blocks: list[tuple[str, int]]

    @classmethod
    def parse(cls, name: str, tag: str) -> Self:
        if isinstance(tag, str) and (found := re.fullmatch(r"([a-zA-Z]+)([1-9]\d*[a-z])*", tag)):
            outer = found[1]
            blocks = [(letter, int(size)) for size, letter in re.findall(r"(\d+)([a-z])", tag)]
            cut = {letter.lower() for letter in outer if letter.isupper()}
            if len(set(outer.lower())) == len(outer) and cut == {letter for letter, _ in blocks}:
                return cls(outer.lower(), blocks)
        raise ValueError(
            f"{name} must be a layout such as 'nhwc' or 'nChw16c': each dimension once, and a "
            f"capital only if a block of it follows; got {tag!r}"
        )

    @property
    def letters(self) -> str:
        """Returns the dimension of each axis of an array."""
        return self.dimensions + "".join(letter for letter, _ in self.blocks)

    def block(self, dimension: str) -> int:
        return math.prod(size for letter, size in self.blocks if letter == dimension)

    def axes_by_dimension(self, dimensions: str) -> list[int]:
        """Returns the order of the axes in which each dimension's lie together."""
        return sorted(range(len(self.letters)), key=lambda i: dimensions.index(self.letters[i]))


def _to_blocks(x: jax.Array, dimensions: str, tag: _Tag, interpret: bool) -> jax.Array:
    sizes = dict(zip(dimensions, x.shape, strict=True))
    shape = [pl.cdiv(sizes[letter], tag.block(letter)) for letter in tag.dimensions]
    shape += [size for _, size in tag.blocks]
    order = tag.axes_by_dimension(dimensions)
    x = jnp.pad(x, [(0, -size % tag.block(letter)) for letter, size in sizes.items()])
    split = x.reshape([shape[axis] for axis in order])
    return reorder(split, [order.index(axis) for axis in range(len(order))], interpret=interpret)
