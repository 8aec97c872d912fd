"""Turns every convolution into a channels-last layer, and gives the work around it that layout.

    y = conv_general_dilated(x, w)     # NCHW          y = pallas_conv(transpose(x), transpose(w))
    z = y + bias[:, None, None]                   →    z = y + bias
    return z                                           return transpose(z)

The pass traces the graph again on `View`s, which put off transposes, reshapes and repeats until
something needs them. So a run of channels-first layers is transposed once at each end, nothing
stands between a layer and its bias or its group norm, and a layer sees that its input is upsampled.
"""

import jax

from pallas_conv._src.accelerate.graph import Graph
from pallas_conv._src.accelerate.layout.propagation import propagate
from pallas_conv._src.accelerate.layout.view import View
from pallas_conv._src.accelerate.options import Options


def make_channels_last(graph: Graph, options: Options) -> Graph:
    def channels_last(*arrays: jax.Array) -> list[jax.Array]:
        return [view.value() for view in propagate(options, graph, map(View.of, arrays))]

    return Graph.trace(channels_last, *(value.aval for value in graph.arguments))
