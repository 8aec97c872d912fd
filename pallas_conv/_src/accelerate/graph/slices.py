"""A backward slice is all the nodes that some values need, as far back as its loads."""

import dataclasses
import enum
import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

from pallas_conv._src.accelerate.graph.nodes import Node, Value


class Access(enum.Enum):
    """How a slice gets a value that it needs."""

    LOAD = enum.auto()  # it is in memory already. In a kernel it costs a tile of shared memory
    LOAD_SMALL = enum.auto()  # it is computed beforehand, and costs next to nothing
    RECOMPUTE = enum.auto()  # its producer joins the slice
    IMPOSSIBLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Slice:
    nodes: Sequence[Node]  # in the graph's order
    loads: frozenset[Value]
    small_loads: Sequence[Value]
    stopped_at: Value | None = None  # which is impossible, or took the slice over a limit

    @property
    def is_complete(self) -> bool:
        return self.stopped_at is None


def backward_slice(
    wanted: Iterable[Value],
    access: Callable[[Value], Access],
    max_nodes: float = math.inf,
    max_loads: float = math.inf,
) -> Slice:
    """Walks back from the wanted values, and asks `access` about each one but the literals.

    It asks about later values first. So a value's users have been decided when its turn comes, and
    a residual stream, which has no end, comes after the loads that cut it short.
    """
    nodes, loads, small_loads = dict[Node, None](), set[Value](), list[Value]()
    seen, waiting = set[Value](), list[tuple[int, int, Value]]()

    def want(values: Iterable[Value]) -> None:
        for value in values:
            if not value.is_literal and value not in seen:
                seen.add(value)
                heapq.heappush(waiting, (-value.position, len(seen), value))

    want(wanted)
    stopped_at = None
    while waiting and not stopped_at:
        *_, value = heapq.heappop(waiting)
        match access(value):
            case Access.LOAD:
                loads.add(value)
            case Access.LOAD_SMALL:
                small_loads.append(value)
            case Access.RECOMPUTE if value.producer:
                nodes[value.producer] = None
                want(value.producer.inputs)
            case _:
                stopped_at = value
        if len(nodes) > max_nodes or len(loads) > max_loads:
            stopped_at = value
    return Slice(list(reversed(nodes)), frozenset(loads), small_loads, stopped_at)


def missing(wanted: Iterable[Value], known: Mapping[Value, object]) -> Sequence[Node]:
    """Returns the nodes that lead from the known values to the wanted ones."""

    def access(value: Value) -> Access:
        return Access.RECOMPUTE if value.producer and value not in known else Access.LOAD

    return backward_slice(wanted, access).nodes


def evaluate(wanted: Sequence[Value], known: Mapping[Value, jax.Array]) -> list[jax.Array]:
    """Computes the wanted values from the known ones, in the caller's trace."""
    return run(missing(wanted, known), known, wanted)


def run(
    nodes: Iterable[Node], known: Mapping[Value, jax.Array], wanted: Iterable[Value]
) -> list[jax.Array]:
    """Applies these nodes one after another, and returns the arrays of the wanted values."""
    arrays = dict(known)

    def read(values: Iterable[Value]) -> list[jax.Array]:
        return [arrays[each] if each.constant is None else each.constant for each in values]

    for node in nodes:
        with node.context():
            arrays.update(zip(node.outputs, node.bind(read(node.inputs)), strict=True))
    return read(wanted)
