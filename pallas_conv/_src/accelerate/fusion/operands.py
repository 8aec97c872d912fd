"""Moves work on an epilogue's operands into it, where XLA would have to store the result.

That is a broadcast, a widening, or the activation of a gate.
"""

from collections.abc import Collection, Sequence

from pallas_conv._src.accelerate.fusion.legality import free_conversion, full_size_source
from pallas_conv._src.accelerate.fusion.memory import Memory
from pallas_conv._src.accelerate.fusion.region import Region
from pallas_conv._src.accelerate.graph import Access, Node, Value, backward_slice

_LONGEST_GATE = 10  # nodes, which is enough for GELU


def moved_inside(region: Region, memory: Memory) -> Sequence[Node]:
    """Returns the nodes that the region's steps should run first."""
    steps, gates = region.epilogue, set[Node]()

    def access(value: Value) -> Access:
        if not memory.free_producer(value):
            return Access.LOAD
        if not free_conversion(value) and value.producer not in gates:
            gates.update(_gate(value, steps, region.result.shape, memory))
        return (
            Access.RECOMPUTE if free_conversion(value) or value.producer in gates else Access.LOAD
        )

    return backward_slice((value for step in steps for value in step.inputs), access).nodes


def _gate(
    operand: Value, steps: Collection[Node], shape: tuple[int, ...], memory: Memory
) -> Sequence[Node]:
    """Returns the nodes of an operand that is a function of one array, and that only steps read."""
    inside = set(steps)

    def access(value: Value) -> Access:
        node = memory.free_producer(value)
        is_private = not value.is_output and inside.issuperset(value.users)
        if node and node.is_step and is_private and full_size_source(value, shape):
            inside.add(node)
            return Access.RECOMPUTE
        return Access.LOAD

    found = backward_slice([operand], access, _LONGEST_GATE)
    sources = {full_size_source(value, shape) for value in found.loads}
    is_of_one_array = [source.dtype for source in sources if source] == [operand.dtype]
    return found.nodes if found.is_complete and is_of_one_array else []
