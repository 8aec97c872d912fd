"""Tracks which of a graph's values will be in memory, and which XLA computes on the fly."""

import dataclasses
from collections.abc import Iterable
from typing import Self

from pallas_conv._src.accelerate.graph import Graph, Node, Value
from pallas_conv._src.accelerate.patterns import joins

# XLA stores the inputs and results of the operations whose names begin with one of these.
_KERNELS = ("pallas_", "dot_general", "conv_general_dilated", "scan", "while", "cond")
_WINDOWS = ("reduce_window", "select_and_scatter")  # of these it stores only the results
# XLA joins pixels in the pass that computes them, and so copies only those that are in memory.
_MIN_COPIED_SHARE = 1 / 8


@dataclasses.dataclass
class Memory:
    """The decisions so far. A round adds to its own copy, and returns that."""

    stored_joins: frozenset[Value]
    assigned: set[Node]  # layers, and the steps that lead from each to its result
    fused: set[Value]  # layers' inputs that are computed by their users' prologues

    @classmethod
    def of(cls, graph: Graph) -> Self:
        return cls(joins.too_deep(graph), assigned=set(), fused=set())

    def copy(self) -> Self:
        return self.with_fused(self.fused)

    def with_fused(self, fused: Iterable[Value]) -> Self:
        """Returns a copy in which these inputs are fused, and no others."""
        return type(self)(self.stored_joins, set(self.assigned), set(fused))

    def free_producer(self, value: Value) -> Node | None:
        """Returns the value's producer, unless that is assigned to a region."""
        return None if value.producer in self.assigned else value.producer

    def is_materialised(self, value: Value) -> bool:
        """Returns whether it is an argument or an output, or a kernel writes it or reads it."""
        while node := self.free_producer(value):
            if (
                node.eqn.primitive.name.startswith(_KERNELS + _WINDOWS)
                or value in self.stored_joins
            ):
                return True
            if value not in self.fused and (value.is_output or any(map(_is_kernel, value.users))):
                return True
            if node.name != "reshape" or node.params["dimensions"] or node.inputs[0].is_literal:
                return False
            value = node.inputs[0]  # which lies in the same buffer
        return True

    def can_load(self, value: Value) -> bool:
        """Returns whether a kernel can read a value without a pass that stores it."""
        return self.is_materialised(value) or self.reads_through(value)

    def reads_through(self, value: Value) -> bool:
        """Returns whether a value is a join that a kernel should read from its parts."""
        if not joins.is_join(value):
            return False
        if not joins.is_of_pixels(value):
            return True
        return not value.is_output and self._copied_share(value) >= _MIN_COPIED_SHARE

    def joins_of(self, value: Value) -> list[Node]:
        """Returns the nodes by which a kernel reads a value from its parts, unless it is stored."""
        if not (value.producer and self.reads_through(value)) or self.is_materialised(value):
            return []
        inner = (part for part in value.producer.inputs if _joins_alike(part, value))
        return [value.producer, *(node for part in inner for node in self.joins_of(part))]

    def _copied_share(self, value: Value) -> float:
        """Returns the share of a join's elements that XLA would copy from stored arrays."""
        assert value.producer
        copied = 0.0
        for part in value.producer.inputs:
            if self.is_materialised(part):
                copied += part.size
            elif _joins_alike(part, value):
                copied += part.size * self._copied_share(part)
        return copied / max(1, sum(part.size for part in value.producer.inputs))


def _joins_alike(part: Value, whole: Value) -> bool:
    return joins.axis_of(part) == joins.axis_of(whole)


def _is_kernel(node: Node) -> bool:
    return node.eqn.primitive.name.startswith(_KERNELS)
