"""A backward slice is all the nodes that some values need, as far back as its loads."""

import dataclasses
import enum
import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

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
    loads: Set[Value]  # in the order that they were found
    small_loads: Sequence[Value]
    is_complete: bool  # or the walk ended at an impossible value, or as it passed a limit


def backward_slice(
    wanted: Iterable[Value],
    access: Callable[[Value], Access],
    max_nodes: float = math.inf,
    max_loads: float = math.inf,
) -> Slice:
    """Walks back from the wanted values, and asks `access` about each one but the literals.

    It asks about later values first. So a value's users have been decided when its turn comes, and
    `max_loads` is reached before the walk goes far down a chain of residual additions.
    """
    nodes, loads, small_loads = dict[Node, None](), dict[Value, None](), list[Value]()
    seen, waiting = set[Value](), list[tuple[int, int, Value]]()

    def want(values: Iterable[Value]) -> None:
        for value in values:
            if not value.is_literal and value not in seen:
                seen.add(value)
                heapq.heappush(waiting, (-value.position, len(seen), value))

    want(wanted)
    is_complete = True
    while waiting and is_complete:
        *_, value = heapq.heappop(waiting)
        match access(value):
            case Access.LOAD:
                loads[value] = None
            case Access.LOAD_SMALL:
                small_loads.append(value)
            case Access.RECOMPUTE if value.producer:
                nodes[value.producer] = None
                want(value.producer.inputs)
            case _:
                is_complete = False
        is_complete &= len(nodes) <= max_nodes and len(loads) <= max_loads
    return Slice(list(reversed(nodes)), loads.keys(), small_loads, is_complete)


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
