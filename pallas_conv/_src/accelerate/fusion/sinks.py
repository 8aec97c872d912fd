"""Gives each region further sinks, which follow from its result while the kernel has that at hand.

A further store is a value that would cost a pass, such as `relu(y)` beside `y`. The reductions are
a norm's statistics or squeeze-excite's, and the gradients of scales and biases.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from pallas_conv._src.accelerate.fusion import budget, operands
from pallas_conv._src.accelerate.fusion.legality import FREE_CONVERSIONS
from pallas_conv._src.accelerate.fusion.memory import Memory
from pallas_conv._src.accelerate.fusion.recompute import Operands, Recomputer
from pallas_conv._src.accelerate.fusion.region import Reduce, Region, Stop, Store, loads_of
from pallas_conv._src.accelerate.graph import MOMENTS, Node, Value
from pallas_conv._src.planner import profit
from pallas_conv._src.spec.elementwise import moments
from pallas_conv._src.util.shapes import long_axes

# The most operations between the result and a further store, or a sum.
_FURTHEST_STORE, _FURTHEST_SUM = 16, 8


def add_stores(regions: Iterable[Region], memory: Memory) -> tuple[list[Region], Memory]:
    """Returns the regions with their further stores. A value so stored needs no prologue."""
    grown, claimed = [], set[Value]()
    for region in regions:
        values = [value for value in _storable(region, memory) if value not in claimed]
        room = budget.MAX_STORES - 1
        stop = Stop(f"it has {budget.MAX_STORES} results") if len(values) > room else region.stop
        sinks = [*region.sinks, *map(Store, values[:room])]
        grown.append(dataclasses.replace(region, sinks=sinks, stop=stop))
        claimed.update(values[:room])
    return grown, memory.with_fused(memory.fused - claimed)


def complete(region: Region, memory: Memory) -> Region:
    """Returns the region with its reductions, and with every node that its epilogue runs."""
    result, recomputer = region.result, Recomputer(memory, region.last)
    nodes = {*region.epilogue, *operands.moved_inside(region, memory)}
    outside = set(loads_of([result], nodes)) - {region.anchor.output}
    own = recomputer.operands(list(nodes), outside)
    reductions, stop = _reductions(recomputer, own) if _takes_further_sinks(region) else ([], None)

    terms = [node.inputs[0] for node in reductions]
    slices = [recomputer.slice([*own.recomputed, *terms], given={*own.loads, result})]
    slices += [recomputer.slice_from_result(sink.value) for sink in region.sinks[1:]]
    for found in filter(None, slices):
        # Work on vectors, such as a batch norm's `rsqrt`, is done outside, once for each channel.
        nodes.update(
            n for n in found.nodes if n.name in FREE_CONVERSIONS or n.output.size == result.size
        )
    sinks = [*region.sinks, *(Reduce(node.output) for node in reductions)]
    epilogue = frozenset({*nodes, *reductions})
    region = dataclasses.replace(region, epilogue=epilogue, sinks=sinks, stop=stop or region.stop)

    joined = [v for v in region.loads if v.shape == result.shape and result.has_static_shape]
    joins = {node for value in joined for node in memory.joins_of(value)}
    return dataclasses.replace(region, epilogue=region.epilogue | joins)


def _takes_further_sinks(region: Region) -> bool:
    # A weight gradient has a static shape even if the images that it sums over have none.
    is_static = all(value.has_static_shape for value in (region.result, *region.anchor.inputs))
    return is_static and not region.anchor.call.out_sharding


def _storable(region: Region, memory: Memory) -> Iterator[Value]:
    if not _takes_further_sinks(region):
        return
    recomputer = Recomputer(memory, region.last)
    spares_prologues = profit.hides_a_store(region.anchor.call.problem)
    for value in _followers(region.result, _FURTHEST_STORE):
        is_wanted = memory.is_materialised(value) or (spares_prologues and value in memory.fused)
        if is_wanted and value.is_float and recomputer.slice_from_result(value):
            yield value


def _reductions(recomputer: Recomputer, own: Operands) -> tuple[list[Node], Stop | None]:
    """Returns as many of the reductions as fit, and a stop if there was no room for one.

    Any moments come last, as a kernel wants them.
    """
    result, chosen, stop = recomputer.last.output, list[Node](), None
    for node in sorted(_sums_over_pixels(result), key=lambda node: node.position):
        if _rows([*chosen, node]) > budget.MAX_STATS:  # which leaves room for one set of moments
            stop = Stop(f"it would make over {budget.MAX_STATS} sums")
            continue
        terms = [each.inputs[0] for each in (*chosen, node)]
        found = recomputer.slice([*own.recomputed, *terms], given={result, *own.loads})
        if found and len((found.loads | own.loads) - {result}) <= budget.WITH_STATS.loads:
            chosen.append(node)
    return sorted(chosen, key=lambda node: node.name == MOMENTS), stop


def _rows(reductions: Sequence[Node]) -> int:
    return sum(moments.ROWS if node.name == MOMENTS else 1 for node in reductions)


def _sums_over_pixels(result: Value) -> Iterator[Node]:
    """Yields the reductions of what follows the result, over all images or each one's pixels."""
    long = set(long_axes(result.shape))
    all_images = long - {result.ndim - 1}
    kinds = [axes for axes in (all_images, all_images - {0}) if axes]
    for value in (result, *_followers(result, _FURTHEST_SUM)):
        for user in value.users:
            is_sum = user.name == "reduce_sum" and value.is_float
            if user.name == MOMENTS or (is_sum and set(user.params["axes"]) & long in kinds):
                yield user


def _followers(result: Value, distance: int) -> list[Value]:
    """Returns the full-size values that up to so many elementwise steps on the result give."""
    found, latest = set[Value](), {result}
    for _ in range(distance):
        steps = (user for value in latest for user in value.users if user.is_elementwise)
        latest = {step.output for step in steps if step.output.shape == result.shape} - found
        found |= latest
    return sorted(found, key=lambda value: value.position)
