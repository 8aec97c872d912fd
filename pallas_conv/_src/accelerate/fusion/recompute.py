"""Finds how an epilogue can compute a value again, from arrays that are stored anyway.

XLA stores neither a ReLU's mask nor a batch norm's `x - mean`. As operands they would cost a write.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence, Set
from typing import NamedTuple

from pallas_conv._src.accelerate.fusion import budget
from pallas_conv._src.accelerate.fusion.legality import (
    COMPARISONS,
    free_conversion,
    full_size_source,
)
from pallas_conv._src.accelerate.fusion.memory import Memory
from pallas_conv._src.accelerate.graph import Access, Node, Slice, Value, backward_slice
from pallas_conv._src.planner import profit

_RESHAPES_AND_TRANSPOSES = ("reshape", "squeeze", "transpose")
_SPARE_LOADS = 1  # over the budget, which a slice may lose again when it is shortened


class Operands(NamedTuple):
    """The full-size operands of an epilogue's steps, and how it gets them."""

    recomputed: Set[Value]
    loads: Set[Value]


@dataclasses.dataclass(frozen=True)
class Recomputer:
    """Finds what a kernel that ends at the node `last` can compute again instead of loading."""

    memory: Memory
    last: Node

    def operands(self, steps: Sequence[Node], outside: Iterable[Value]) -> Operands:
        """Decides how the steps get the full-size values among those that they read from outside.

        A mask is always computed again. The others are too, if that takes fewer loads: the gradient
        of hard swish reads `z` and `hard_sigmoid(z)`, and one array gives both.
        """
        sources = set(filter(None, (full_size_source(v, self.last.output.shape) for v in outside)))
        floats = {value for value in sources if value.is_float}
        usual, again = self.slice(sources - floats, given=floats), self.slice(sources)
        if usual and again and not _may_miss_a_tie(steps, again.nodes):
            saved = self._transfers(floats | usual.loads) - self._transfers(again.loads)
            if saved > 0:
                return Operands(sources, again.loads)
        return Operands(sources - floats, floats)

    def slice(self, wanted: Collection[Value], given: Set[Value] = frozenset()) -> Slice | None:
        """Returns a slice of these values with few loads, beside those that are `given` anyway."""
        avoided: Set[Value] = frozenset()
        if not (best := self._slice(wanted, given, avoided)):
            return None
        # A stored array that follows from the others need not be read.
        for load in sorted(best.loads - given, key=lambda value: -value.position):
            if self.memory.free_producer(load):
                other = self._slice(wanted, given, avoided | {load})
                if other and other.loads - given < best.loads - given:
                    best, avoided = other, avoided | {load}
        return best

    def slice_from_result(self, value: Value) -> Slice | None:
        """Returns the slice of a later value, if it follows from the result and vectors alone."""
        result = {self.last.output}
        found = self._slice([value], given=result, avoided={value})
        return found if found and found.loads == result else None

    def _slice(
        self, wanted: Iterable[Value], given: Set[Value], avoided: Set[Value]
    ) -> Slice | None:
        found = backward_slice(
            wanted,
            lambda value: self._access(value, given, avoided),
            budget.WITH_STATS.nodes,
            budget.WITH_STATS.loads + _SPARE_LOADS + len(given),
        )
        return (
            found if found.is_complete and not _may_miss_a_tie(found.nodes, found.nodes) else None
        )

    def _access(self, value: Value, given: Set[Value], avoided: Set[Value]) -> Access:
        node = self.memory.free_producer(value)
        is_ready = value.position <= self.last.position
        is_free = node is not None and free_conversion(value) is not None
        is_full_size = full_size_source(value, self.last.output.shape) is not None
        if is_ready and not is_full_size and not is_free:
            return Access.LOAD_SMALL
        must_be_loaded = value in given or node is None
        can_be_loaded = must_be_loaded or (value not in avoided and self.memory.can_load(value))
        if is_ready and is_full_size and can_be_loaded:
            return Access.LOAD if value.is_float else Access.IMPOSSIBLE
        if node and (
            node.is_step or is_free or (node.name in _RESHAPES_AND_TRANSPOSES and not is_full_size)
        ):
            return Access.RECOMPUTE
        return Access.IMPOSSIBLE

    def _transfers(self, loads: Iterable[Value]) -> int:
        return profit.transfers([self.memory.can_load(value) for value in loads])


def _may_miss_a_tie(nodes: Iterable[Node], recomputed: Collection[Node]) -> bool:
    """Returns whether one of the nodes compares a recomputed value with another array.

    A kernel rounds in its own way, so its `z` may never equal the `z.max()` that XLA has.
    """
    for node in nodes:
        if node.name in COMPARISONS or not COMPARISONS.isdisjoint(node.nested_names):
            sides = [side for side in map(_source, node.inputs) if not side.is_literal]
            if len(sides) > 1 and any(side.producer in recomputed for side in sides):
                return True
    return False


def _source(value: Value) -> Value:
    """Returns what this value only repeats, widens or relabels."""
    while node := free_conversion(value) or value.made_by(*_RESHAPES_AND_TRANSPOSES):
        value = node.inputs[0]
    return value
