"""Lets a ReLU's gradient test the result, so that the argument need not be stored.

y = relu(z)                y = relu(z)
mask = z > 0          →    mask = y > 0
"""

from pallas_conv._src.accelerate.graph import Graph, Node, Replacement, replace
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.api import rules


def mask_by_result(graph: Graph, options: Options) -> Graph:
    masks = (node for node in graph.nodes if node.name == "gt" and node.inputs[1].is_zero)
    return replace(graph, filter(None, map(_by_result, masks)))


def _by_result(mask: Node) -> Replacement | None:
    argument, zero = mask.inputs
    for user in argument.users:
        if user.position < mask.position and rules.is_relu(user.eqn):
            inputs = user.output, zero
            return Replacement.traced(mask, inputs, lambda read: mask.bind(list(map(read, inputs))))
    return None
