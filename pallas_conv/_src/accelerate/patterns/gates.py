"""Recognises a gated activation, such as GLU: a function of the two halves of the channels."""

from collections.abc import Sequence
from typing import NamedTuple

from pallas_conv._src.accelerate.graph import Node, Value, slices
from pallas_conv._src.spec import joined

_MAX_STEPS = 24  # which is enough for two GELUs


class Found(NamedTuple):
    value: Value
    nodes: Sequence[Node]  # from the whole to that value


def halves_of(whole: Value) -> list[Value] | None:
    """Returns the first and the second half of a value's channels, if those are all its users."""
    channels = whole.shape[-1]
    wanted = [
        [(0, joined.Part(channels, start, stop))]
        for start, stop in ((0, channels // 2), (channels // 2, channels))
    ]
    cuts = [(joined.ranges(n.eqn, i), v) for n in whole.users for i, v in enumerate(n.outputs)]
    halves = [value for part in wanted for cut, value in cuts if cut == part]
    is_cut_once = len(cuts) == 2 and all(part in (cut for cut, _ in cuts) for part in wanted)
    return halves if is_cut_once and channels % 2 == 0 else None


def find(whole: Value) -> Found | None:
    """Returns the longest gate that reads only the halves, and in which nothing else is needed."""
    halves = halves_of(whole)
    if not halves or any(value.is_output or not value.users for value in (whole, *halves)):
        return None
    inside, waiting = set(halves), {user for half in halves for user in half.users}
    gated = None
    for _ in range(_MAX_STEPS):
        node = min(waiting, key=lambda user: user.position)
        reads_only_halves = all(value in inside or value.is_number for value in node.inputs)
        if not (node.is_step and reads_only_halves and node.output.shape == halves[0].shape):
            break
        inside.add(last := node.output)
        waiting.remove(node)
        if not waiting and last.dtype == whole.dtype:
            gated = last
        if last.is_output:
            break
        waiting.update(last.users)
    return Found(gated, slices.missing([gated], {whole: None})) if gated else None
