"""Makes a layer's `dx` wait for its `dw`, which XLA could put off while it keeps `x` and `dy`.

    dw = conv(x, dy)           dw = conv(x, dy)
                          →    w, _ = barrier(w, dw)
    dx = conv(dy, w)           dx = conv(dy, w)

It is `w` that waits, because `dy` may never be stored.
"""

import jax
from jax import lax

from pallas_conv._src.accelerate.graph import Graph, Node, Replacement, replace
from pallas_conv._src.accelerate.options import Options


def finish_weight_gradients_first(graph: Graph, options: Options) -> Graph:
    # With several devices `dw` can end in a sum over them, which is better left to overlap.
    if jax.device_count() > 1:
        return graph
    barriers = []
    for layer in graph.nodes:
        if layer.is_layer and layer.call.is_bilinear and not _is_weight_gradient(layer):
            dy = layer.inputs[0]
            for user in filter(_is_weight_gradient, dy.users):
                if user.inputs[1] is dy and user.position < layer.position:
                    barriers.append(_barrier(layer, user))
    return replace(graph, barriers)


def _is_weight_gradient(node: Node) -> bool:
    return node.is_layer and node.call.problem.computes == "dw"


def _barrier(layer: Node, weight_gradient: Node) -> Replacement:
    w, dw = layer.inputs[1], weight_gradient.output
    return Replacement.traced(
        layer,
        [w, dw],
        lambda read: lax.optimization_barrier([read(w), read(dw)])[:1],
        outputs=[w],
        named_after=weight_gradient,
    )
