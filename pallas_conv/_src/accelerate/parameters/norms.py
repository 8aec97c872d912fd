"""Finds the work that sums over each feature's weights, such as standardisation and weight norm.

The forward formula goes from the parameters to a layer's weights, and saves its sums. The backward
one goes from `dw` and those sums to the parameters' gradients, and computes all else again.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pallas_conv._src.accelerate.graph import Access, Graph, Node, Value
from pallas_conv._src.accelerate.parameters import formulas
from pallas_conv._src.accelerate.parameters.elementwise import from_parameters
from pallas_conv._src.accelerate.parameters.formulas import Formula, Frame

_JOINTS = ("convert_element_type", "transpose")


def forward(graph: Graph, constants: Collection[Value]) -> Iterator[Formula]:
    layers = (node for node in graph.nodes if node.is_layer and node.call.problem.computes != "dw")
    for weights in dict.fromkeys(layer.inputs[1] for layer in layers):
        chain = [weights]
        while node := chain[-1].made_by(*_JOINTS):
            chain.append(node.inputs[0])
        if frame := _frame(chain):
            found = formulas.formula([weights], frame, constants, from_parameters, saves_sums=True)
            if found and found.job.sum_count:
                yield found


def backward(graph: Graph, constants: Collection[Value]) -> Iterator[Formula]:
    claimed = set[Node]()  # layers that share their weights lead to the same nodes
    for layer in graph.nodes:
        if not layer.is_layer or layer.call.problem.computes != "dw":
            continue
        chain = [layer.outputs[0]]
        while chain[-1].use_count == len(chain[-1].users) == 1:
            if (user := chain[-1].users[0]).name not in _JOINTS:
                break
            chain.append(user.output)
        if frame := _frame(chain):
            nodes = _gradient_work(chain[0], frame, constants)
            if any(map(formulas.is_sum, nodes)) and claimed.isdisjoint(nodes):
                claimed.update(nodes)
                yield from filter(None, [_gradients(nodes, frame, constants)])


def _frame(chain: Sequence[Value]) -> Frame | None:
    """Returns the frame of the work at the far end of a chain that starts at a layer's array."""
    first = chain[0]
    if not all(map(formulas.is_plain, chain)) or first.shape[-1] == first.size:
        return None
    joints = []
    for count, (near, far) in enumerate(itertools.pairwise(chain), 1):
        is_upstream = far.position < near.position
        node = (near if is_upstream else far).producer
        assert node is not None
        joints.append(node)
        if node.name == "transpose":
            permutation = node.params["permutation"]
            order = permutation if is_upstream else np.argsort(permutation).tolist()
            return Frame(far.shape, tuple(order), first.shape[-1], chain[:count], joints)
    return Frame(first.shape, tuple(range(first.ndim)), first.shape[-1])


def _gradient_work(dw: Value, frame: Frame, constants: Collection[Value]) -> list[Node]:
    """Returns the nodes of the backward pass that follow from `dw`, as far as a job can go.

    It leaves out the optimizer, whose results XLA writes in place of donated arguments.
    """
    nodes, seen = list[Node](), set(dw.users)
    waiting = sorted((user.position, user) for user in seen)
    while waiting:
        _, node = heapq.heappop(waiting)
        if node in frame.joints or (node.is_of_backward_pass and frame.holds(node, constants)):
            nodes.append(node)
            for user in set(node.output.users) - seen:
                seen.add(user)
                heapq.heappush(waiting, (user.position, user))
    return nodes


def _gradients(nodes: Sequence[Node], frame: Frame, constants: Collection[Value]) -> Formula | None:
    inside = set(nodes)

    def access(value: Value) -> Access:
        node = value.producer
        is_cheap = node and frame.holds(node, constants) and not formulas.is_sum(node)
        return Access.RECOMPUTE if node in inside or is_cheap else Access.LOAD

    values = (node.output for node in nodes)
    results = [value for value in values if value.is_output or not inside.issuperset(value.users)]
    return formulas.formula(results, frame, constants, access)
