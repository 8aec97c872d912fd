"""Merges equal sums, and equal work on the way to sums and layers. XLA would, but after fusion."""

from collections.abc import Hashable

import numpy as np

from pallas_conv._src.accelerate.fusion.legality import images_of
from pallas_conv._src.accelerate.graph import MOMENTS, Graph, Node, Replacement, Value, replace
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.reductions.pixels import pixel_sums

_NOT_ELEMENTWISE = {"reduce_sum", "reshape", "broadcast_in_dim", "slice", MOMENTS}


def merge_duplicates(graph: Graph, options: Options) -> Graph:
    first_of: dict[Hashable, Value] = {}
    earlier: dict[Value, Value] = {}

    def identity(value: Value) -> Hashable:
        if value.is_literal:
            return value.aval, np.asarray(value.array).tobytes()
        return earlier.get(value, value)

    replacements = []
    for node in _candidates(graph):
        inputs = tuple(map(identity, node.inputs))
        key = node.eqn.primitive, inputs, frozenset(node.params.items()), node.eqn.ctx
        if (first := first_of.setdefault(key, node.output)) is not node.output:
            earlier[node.output] = first
            replacements.append(Replacement.by_earlier(node, first))
    return replace(graph, replacements)


def _candidates(graph: Graph) -> list[Node]:
    """Returns the nodes that lead to a sum or a layer through only work that can be merged."""
    wanted, found = {each.node.output for each in pixel_sums(graph)}, []
    for node in reversed(graph.nodes):
        wanted.update(node.outputs if node.name == MOMENTS else images_of(node))
        if wanted.isdisjoint(node.outputs):
            continue
        if node.name in _NOT_ELEMENTWISE or (node.is_elementwise and not node.is_call):
            wanted.update(node.inputs)
            found.append(node)
    return found[::-1]
