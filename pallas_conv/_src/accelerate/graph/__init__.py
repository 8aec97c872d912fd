"""The graph that the passes work on: a jaxpr whose values know their producers and their users."""

from pallas_conv._src.accelerate.graph.graph import Graph
from pallas_conv._src.accelerate.graph.nodes import MOMENTS, Node, Value
from pallas_conv._src.accelerate.graph.rewriter import Read, Replacement, replace
from pallas_conv._src.accelerate.graph.slices import Access, Slice, backward_slice, evaluate

__all__ = [
    "MOMENTS",
    "Access",
    "Graph",
    "Node",
    "Read",
    "Replacement",
    "Slice",
    "Value",
    "backward_slice",
    "evaluate",
    "replace",
]
