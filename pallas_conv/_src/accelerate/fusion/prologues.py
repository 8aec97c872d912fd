"""Finds the work on a layer's input that its kernel can do, so that the input is never stored."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

from pallas_conv._src.accelerate.fusion import budget
from pallas_conv._src.accelerate.fusion.legality import (
    COMPARISONS,
    free_conversion,
    full_size_source,
    images_of,
)
from pallas_conv._src.accelerate.fusion.memory import Memory
from pallas_conv._src.accelerate.fusion.region import Input, Region, Stop, loads_of
from pallas_conv._src.accelerate.graph import Access, Graph, Slice, Value, backward_slice
from pallas_conv._src.accelerate.patterns import joins, titles
from pallas_conv._src.planner import profit

# A slice looks behind so many nested values with several users, to see if one array gives them.
_SHARED_LEVELS = 4

# A slicer looks behind so many levels of those values, or with None behind them all.
type _Slicer = Callable[[int | None], Slice]

STORED_BY_ANOTHER = Stop("another layer stores it", is_expected=True)


def candidates(graph: Graph) -> list[Value]:
    """Returns the layers' inputs that nothing else needs."""
    return list(filter(_only_layers_need, _inputs(graph)))


def find(graph: Graph, memory: Memory) -> tuple[dict[Value, Input], Memory]:
    """Decides how the layers get each of their inputs."""
    found, memory = {}, memory.with_fused(())
    # A prologue may load an input that an earlier decision has stored. Joins are decided first,
    # since any prologue may read through one.
    for value in sorted(_inputs(graph), key=lambda value: not joins.is_join(value)):
        memory.fused.add(value)
        found[value] = _input(value, memory)
        if not found[value].prologue:
            memory.fused.remove(value)
    return found, memory


def attach(region: Region, found: Mapping[Value, Input], stored: Collection[Value]) -> Region:
    """Returns the region with its prologues. An input that another region stores gets none."""
    inputs = []
    for each in region.inputs:
        if each.value in stored:
            inputs.append(Input(each.value, STORED_BY_ANOTHER))
        elif each.value in images_of(region.anchor):
            inputs.append(found[each.value])
        else:
            inputs.append(each)
    return dataclasses.replace(region, inputs=inputs)


def _inputs(graph: Graph) -> list[Value]:
    return list(dict.fromkeys(value for node in graph.nodes for value in images_of(node)))


def _only_layers_need(value: Value) -> bool:
    """Returns whether only layers read it, apart from masks, which they compute again."""
    return not value.is_output and all(
        user.name in COMPARISONS or value in images_of(user) for user in value.users
    )


def _input(value: Value, memory: Memory) -> Input:
    if stop := _why_no_pass_is_saved(value, memory):
        return Input(value, stop)
    found = _best_slice(value, memory, _slicer(value, memory))
    layers = [user.call.problem for user in value.users if value in images_of(user)]
    elements = None if joins.is_join(value) else value.size
    reason = _why_illegal(value, found, memory) or profit.why_store_input(
        layers, len(found.loads), elements
    )
    if reason:
        return Input(value, Stop(reason))
    return _computed_by(found, value, memory, len(layers))


def as_stored_prologue(value: Value, memory: Memory) -> Input | None:
    """Returns a prologue that computes and stores an input, if it needs only stored arrays."""
    node = memory.free_producer(value)
    if not (node and node.is_step and _is_image(value)):
        return None
    slicer = _slicer(value, memory)
    found = slicer(None)
    if _why_illegal(value, found, memory) or not found.loads:
        return None
    if not all(map(memory.can_load, _best_slice(value, memory, slicer).loads)):
        return None
    return dataclasses.replace(_computed_by(found, value, memory, users=1), is_stored=True)


def _computed_by(found: Slice, value: Value, memory: Memory, users: int) -> Input:
    nodes = {*found.nodes, *(node for load in found.loads for node in memory.joins_of(load))}
    loads = loads_of([value], nodes)
    full_size = (v for v in loads if v.shape[:-1] == value.shape[:-1] and v.shape[-1] != 1)
    stop = next(filter(None, (_obstacle(load, memory) for load in full_size)), None)
    stop = stop or Stop("it starts from stored arrays", is_expected=True)
    return Input(value, stop, frozenset(nodes), users)


def _is_image(value: Value) -> bool:
    return value.is_float and value.has_static_shape and value.size > value.shape[-1]


def _why_no_pass_is_saved(value: Value, memory: Memory) -> Stop | None:
    node = memory.free_producer(value)
    if not node or not (node.is_elementwise or memory.reads_through(value)):
        return _obstacle(value, memory) or Stop("it is in memory anyway", is_expected=True)
    if not _is_image(value):
        return Stop("it is not an image of floats with a known size")
    if joins.is_join(value) or _only_layers_need(value):
        return None
    return Stop("other operations read it too")


def _obstacle(value: Value, memory: Memory) -> Stop | None:
    """Returns the stop at an array that XLA makes, by work that no prologue can do."""
    if value in memory.stored_joins:
        return Stop(f"it has over {joins.MAX_NESTED} nested concatenations")
    source = titles.source_of(value)
    node = memory.free_producer(source)
    if not node or titles.is_convolution(node):
        return None
    if node.is_elementwise:
        return None if source is value else Stop("it comes from a reshape")
    return Stop(f"it comes from {titles.title(node)}")


def _best_slice(wanted: Value, memory: Memory, slicer: _Slicer) -> Slice:
    """Goes back to what is stored anyway, unless stopping earlier takes fewer loads.

    The earlier stop is at a value that has other users and follows from several arrays, which XLA
    had better store.
    """
    deep, shallow = slicer(None), slicer(_SHARED_LEVELS)
    is_no_worse = len(deep.loads) <= len(shallow.loads) and not _why_illegal(wanted, deep, memory)
    return deep if is_no_worse else shallow


def _slicer(wanted: Value, memory: Memory) -> _Slicer:
    """Returns a value's slicer, which makes each slice only once."""

    def is_written_here(value: Value) -> bool:
        return value is wanted and not joins.is_join(value)

    def access(levels: int | None, root: Value, value: Value) -> Access:
        if not full_size_source(value, wanted.shape):
            is_free = memory.free_producer(value) and free_conversion(value)
            return Access.RECOMPUTE if is_free else Access.LOAD_SMALL
        if (memory.can_load(value) and not is_written_here(value)) or not _can_recompute(value):
            return Access.LOAD
        is_shared = value.is_output or len(set(value.users)) > 1
        if levels is None or not is_shared or value is root:
            return Access.RECOMPUTE
        if levels == 0 or len(slice_of(value, levels - 1).loads) > 1:
            return Access.LOAD
        return Access.RECOMPUTE

    @functools.cache
    def slice_of(root: Value, levels: int | None) -> Slice:
        own = functools.partial(access, levels, root)
        return backward_slice([root], own, budget.PROLOGUE.nodes, budget.PROLOGUE.loads)

    return functools.partial(slice_of, wanted)


def _can_recompute(value: Value) -> bool:
    return value.producer is not None and (
        value.producer.is_step or free_conversion(value) is not None
    )


def _why_illegal(value: Value, found: Slice, memory: Memory) -> str | None:
    if reason := budget.PROLOGUE.why_not(found.nodes, found.loads, "input"):
        return reason
    for load in sorted(found.loads, key=lambda load: (str(load.aval), load.position)):
        if (node := load.producer) and not (memory.can_load(load) or _can_recompute(load)):
            # XLA would do all the rest in the pass that runs this node.
            return node.why_no_step or f"it uses {titles.title(node)}"
        if load.dtype != value.dtype:
            return f"it reads {load.dtype}"
    return None
