"""Recognises joins: concatenations, splits and slices along one axis, which need no copy."""

from collections.abc import Collection

from pallas_conv._src.accelerate.graph import Graph, Value
from pallas_conv._src.spec import joined

MAX_NESTED = 12  # joins that a kernel reads through


def axis_of(value: Value) -> int | None:
    """Returns the axis along which a value only joins or cuts others, if it does."""
    node = value.made_by(*joined.JOINS)
    ranges = node and joined.ranges(node.eqn, node.outputs.index(value))
    return ranges[0][1].axis if ranges else None


def is_join(value: Value) -> bool:
    return axis_of(value) is not None


def is_of_pixels(value: Value) -> bool:
    return axis_of(value) not in (None, joined.CHANNELS)


def concatenates_channels(value: Value) -> bool:
    node = value.made_by("concatenate")
    return node is not None and node.params["dimension"] == value.ndim - 1


def too_deep(graph: Graph) -> frozenset[Value]:
    """Returns the joins that XLA is to store, so that no kernel reads through too many.

    In a DenseNet each joins the one before it, and a kernel has code for every part.
    """
    nested: dict[Value, int] = {}
    stored = set()
    for node in graph.nodes:
        for value in filter(is_join, node.outputs):
            count = 1 + sum(nested.get(part, 0) for part in node.inputs)
            if count > MAX_NESTED:
                stored.add(value)
            else:
                nested[value] = count
    return frozenset(stored)


def parts_of(whole: Value, stored: Collection[Value]) -> list[Value]:
    """Returns the arrays that a value concatenates, or itself. `stored` joins stay whole."""
    if not (whole.producer and concatenates_channels(whole)):
        return [whole] if whole.size else []
    parts = []
    for value in whole.producer.inputs:
        parts += [value] if value in stored else parts_of(value, stored)
    return parts
