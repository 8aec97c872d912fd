"""Runs some of the passes on a function's graph. Nothing is compiled."""

from pallas_conv._src.accelerate import layout, passes
from pallas_conv._src.accelerate.graph import Graph
from pallas_conv._src.accelerate.options import Options


def before(last, fn, *args, **options):
    """Returns the graph that the pass `last` is given."""
    graph = Graph.trace(fn, *args)
    for each in passes.PASSES[: passes.PASSES.index(last)]:
        graph = each(graph, Options(**options))
    return graph


def after(last, fn, *args, **options):
    return last(before(last, fn, *args, **options), Options(**options))


def laid_out(fn, *args):
    return after(layout.make_channels_last, fn, *args)


def names(graph):
    return [node.name for node in graph.nodes]
