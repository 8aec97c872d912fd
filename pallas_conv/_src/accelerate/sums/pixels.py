"""Finds the sums over a layer's pixels, and tells the small operands of their terms from arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_conv._src.accelerate.program import Formula, Program, Read, variables
from pallas_conv._src.accelerate.storage import stored_joins
from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.primitive import primitive
from pallas_conv._src.spec.dtypes import FLOATS


class PixelSum(NamedTuple):
    term: Any  # of the shape (images, *pixels, channels)
    result: Any
    per_image: bool  # else it is over the images too

    @property
    def pixels(self) -> int:
        return math.prod(self.term.aval.shape[1:-1])

    def finish(self, totals: jax.Array) -> jax.Array:
        """The result, from float32 sums with a row for each image, or one row for all."""
        if not self.per_image and len(totals) > 1:
            totals = totals.sum(0)
        return totals.reshape(self.result.aval.shape).astype(self.result.aval.dtype)


class Small(NamedTuple):
    """An operand that is the same for all pixels."""

    source: Any  # before any broadcast
    images: int  # 1 if it is the same for all of them, like the next
    channels: int

    def rows(self, read: Read) -> jax.Array:
        return jnp.reshape(read(self.source), (self.images, self.channels))


class PixelSums:
    def __init__(self, flat: Program) -> None:
        self.flat = flat
        self._last_layer: dict[Any, int] = {}  # of those that a value follows from, by its place
        shapes = set()
        for place, eqn in enumerate(flat.eqns):
            last = max(map(self.last_layer, eqn.invars), default=-1)
            if eqn.primitive is primitive.conv_p:
                problem, last = eqn.params["call"].problem, place
                shapes |= {problem.x_shape, problem.y_shape}
            self._last_layer.update(dict.fromkeys(eqn.outvars, last))

        sums = (eqn for eqn in flat.eqns if eqn.primitive is lax.reduce_sum_p)
        # A concatenation's parts have only their pixels in common with the layer.
        images = {shape[:-1] for shape in shapes}
        candidates = (eqn for eqn in sums if eqn.invars[0].aval.shape[:-1] in images)
        self.found = list(filter(None, map(_pixel_sum, candidates)))

    @functools.cached_property
    def stored_joins(self) -> set[Any]:
        return stored_joins(self.flat)

    def formulas(self, of: Callable[[Self, PixelSum], Formula | None]) -> dict[Any, Formula]:
        """For each sum that has one."""
        return {each.result: formula for each in self.found if (formula := of(self, each))}

    def last_layer(self, atom: Any) -> int:
        return self._last_layer.get(atom, -1) if isinstance(atom, core.Var) else -1

    def is_late(self, small: Small, array: Any) -> bool:
        """Whether the operand is known only after the kernel that could sum the array has run."""
        return self.last_layer(small.source) >= self.last_layer(array) >= 0

    def small(self, atom: Any) -> Small | None:
        shape = atom.aval.shape
        if (eqn := self.flat.producer(atom, "broadcast_in_dim")) and len(eqn.invars) == 1:
            [atom], places = eqn.invars, eqn.params["broadcast_dimensions"]
            sizes = dict(zip(places, atom.aval.shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        images, *pixels, channels = shape or (1, 1)
        return Small(atom, images, channels) if math.prod(pixels) == 1 else None

    def squared(self, atom: Any) -> Any:
        """The value that this is the square of, if any."""
        eqn = self.flat.producer(atom, "square", "integer_pow", "mul")
        if eqn is None or eqn.params.get("y", 2) != 2 or eqn.invars[0] is not eqn.invars[-1]:
            return None
        return eqn.invars[0]


def total(array: jax.Array, per_image: bool) -> jax.Array:
    """In float32, with a row for each image or one for all."""
    axes = range(1 if per_image else 0, array.ndim - 1)
    return lax.reduce_sum(array.astype(jnp.float32), axes).reshape(-1, array.shape[-1])


def _pixel_sum(eqn: Any) -> PixelSum | None:
    [term], [result] = eqn.invars, eqn.outvars
    aval, axes = term.aval, eqn.params["axes"]
    if aval.dtype not in FLOATS or aval.weak_type or mesh_types.explicit_sharding(aval):
        return None
    if any(map(jax.export.is_symbolic_dim, aval.shape)) or not aval.size or not variables([term]):
        return None
    pixels = {axis for axis in range(1, aval.ndim - 1) if aval.shape[axis] != 1}
    if not pixels or not pixels <= set(axes) or aval.ndim - 1 in axes:
        return None
    return PixelSum(term, result, per_image=0 not in axes)
