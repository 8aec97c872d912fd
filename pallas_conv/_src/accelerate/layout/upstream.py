"""Looks back from each convolution's input, for the work before it that should take its layout."""

import dataclasses
from collections.abc import Sequence

from pallas_conv._src.accelerate.graph import Graph, Node, Value
from pallas_conv._src.accelerate.layout import convolutions
from pallas_conv._src.accelerate.layout.view import View
from pallas_conv._src.accelerate.patterns import dense
from pallas_conv._src.spec.joined import JOINS
from pallas_conv._src.util.shapes import differ_by_unit_axes

_MOVES = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "tile", "gather"}

type Order = Sequence[int]  # a convolution's input's axes, in the order of channels-last


class Upstream:
    def __init__(self, graph: Graph) -> None:
        self.dense = dense.find(graph)
        # The convolution that each value reaches through only elementwise work and moves.
        self.reaching: dict[Value, Node] = {}
        self._grouped: dict[Value, Order] = {}  # the values that a group norm reshapes
        # The values whose first two axes become a convolution's batch, as under `vmap`.
        self._batched: dict[Value, Order] = {}
        for node in reversed(graph.nodes):
            self._pass_batch_through(node)
            if convolutions.can_replace(node):
                self._start_at(node)
            elif node in self.dense:
                self.reaching.update(dict.fromkeys(self.dense[node].images, node))
            elif len(node.outputs) == 1 and (convolution := self.reaching.get(node.output)):
                self._pass_through(node, convolution)

    def in_layout_of_its_layer(self, value: Value, view: View) -> View:
        """Returns a value's view, in the layout of the layer ahead if none behind gave it one."""
        if value in self._grouped and view.is_whole and not view.leads:
            return dataclasses.replace(view.held_as(self._grouped[value]), leads=True)
        if value in self._batched and view.is_whole and not view.leads:
            return _as_one_batch(view, self._batched[value])
        return view

    def _start_at(self, convolution: Node) -> None:
        x, order = convolution.inputs[0], convolutions.image_order(convolution)
        self.reaching[x] = convolution
        if (reshape := x.made_by("reshape")) and _joins_batches(reshape) and order[0] == 0:
            self._batched[reshape.inputs[0]] = order

    def _pass_batch_through(self, node: Node) -> None:
        result = next((value for value in node.outputs if value in self._batched), None)
        if result and (node.name in JOINS or node.is_elementwise):
            for value in node.variables:
                if value.shape[:-1] == result.shape[:-1]:
                    self._batched[value] = self._batched[result]

    def _pass_through(self, node: Node, convolution: Node) -> None:
        if node.is_elementwise:
            self.reaching.update(dict.fromkeys(node.inputs, convolution))
        elif node.name in _MOVES:
            self.reaching[node.inputs[0]] = convolution

        if (
            node.name == "reshape"
            and convolution not in self.dense
            and _splits_channels(node, convolution)
        ):
            value = node.inputs[0]
            while cast := value.made_by("convert_element_type"):
                [value] = cast.inputs
            self._grouped[value] = convolutions.image_order(convolution)


def _joins_batches(reshape: Node) -> bool:
    before, after = reshape.inputs[0].shape, reshape.output.shape
    return not reshape.params["dimensions"] and before[2:] == after[1:] and 1 not in before[:2]


def _splits_channels(reshape: Node, convolution: Node) -> bool:
    before, after = reshape.inputs[0].shape, reshape.output.shape
    return before == convolution.inputs[0].shape and not differ_by_unit_axes(before, after)


def _as_one_batch(view: View, order: Order) -> View:
    """Holds a view's first two axes as one. `order` is that of the axes after they are joined."""
    maps, images, *rest = view.shape
    if (joined := view.reshaped((maps * images, *rest))) is None:
        return view
    held = dataclasses.replace(joined.held_as(order), leads=True)
    return held.reshaped(view.shape) or view
