"""Sums a concatenation of channels part by part, so that each part's own kernel can do it.

    sum(f(concatenate(a, b)))  →  concatenate(sum(f(a)), sum(f(b)))

A U-Net's skip connection has then been summed already, for the norm that read it first.
"""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.accelerate.graph import (
    Access,
    Graph,
    Node,
    Read,
    Replacement,
    Value,
    backward_slice,
    replace,
)
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.patterns import joins
from pallas_conv._src.accelerate.reductions.pixels import PixelSum, Vector, pixel_sums, total

_MAX_NODES = 8  # between the concatenation and the sum


def sum_each_part(graph: Graph, options: Options) -> Graph:
    too_deep = joins.too_deep(graph)
    return replace(graph, filter(None, (_by_parts(each, too_deep) for each in pixel_sums(graph))))


def _by_parts(pixel_sum: PixelSum, too_deep: Collection[Value]) -> Replacement | None:
    """Returns the replacement, if the term is a function of one concatenation and of vectors."""

    def access(value: Value) -> Access:
        if Vector.of(value):
            return Access.LOAD_SMALL
        if value.shape != pixel_sum.term.shape or not (node := value.producer):
            return Access.IMPOSSIBLE
        if joins.concatenates_channels(value):
            return Access.LOAD
        is_plain = node.is_elementwise and not node.is_call
        return Access.RECOMPUTE if is_plain else Access.IMPOSSIBLE

    found = backward_slice([pixel_sum.term], access, _MAX_NODES, max_loads=1)
    if not found.is_complete or not found.loads:
        return None
    if any(v.is_literal and not Vector.of(v) for node in found.nodes for v in node.inputs):
        return None
    [whole] = found.loads
    parts = joins.parts_of(whole, too_deep)
    vectors = [vector.source for vector in map(Vector.of, found.small_loads) if vector]
    totals = functools.partial(_totals, pixel_sum, found.nodes, whole, parts)
    return pixel_sum.replaced([*vectors, *parts], totals)


def _totals(
    pixel_sum: PixelSum, nodes: Sequence[Node], whole: Value, parts: Sequence[Value], read: Read
) -> jax.Array:
    def operand(value: Value, channels: slice, shape: tuple[int, ...]) -> jax.Array:
        if not (vector := Vector.of(value)):
            return arrays[value]
        if not value.shape:
            return read(vector.source)
        rows = vector.rows(read)[:, channels] if vector.channels > 1 else vector.rows(read)
        return lax.broadcast_in_dim(rows, shape, (0, len(shape) - 1))

    totals, start = [], 0
    for part in parts:
        arrays, channels = {whole: read(part)}, slice(start, start + part.shape[-1])
        for node in nodes:
            [arrays[node.output]] = node.bind(
                [operand(v, channels, part.shape) for v in node.inputs]
            )
        totals.append(total(arrays[pixel_sum.term], pixel_sum.per_image))
        start = channels.stop
    return jnp.concatenate(totals, -1)
