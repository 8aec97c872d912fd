"""Runs elementwise work in the layout of one of its inputs."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from pallas_conv._src.accelerate.graph import Graph, Node
from pallas_conv._src.accelerate.layout import factors
from pallas_conv._src.accelerate.layout.factors import Axes
from pallas_conv._src.accelerate.layout.view import Enlargement, SmallerDx, View, leader_of
from pallas_conv._src.api import rules
from pallas_conv._src.jax_compat import jaxprs

type Arrays = Sequence[jax.Array]
type Bind = Callable[[Arrays], Arrays]  # applies the node's operation
type Propagate = Callable[[Graph, Sequence[View]], list[View]]


def run(node: Node, inputs: list[View], bind: Bind, propagate: Propagate) -> list[View] | None:
    """Returns the node's result, unless it must run in its own layout."""
    shape = node.output.shape
    full_size = [view for view in inputs if view.shape == shape]
    leader = _before_repeating(node, inputs) or leader_of(full_size)
    # After a pixel shuffle, another full-size operand would have to be shuffled back.
    if leader and any(view.is_whole and view.axes != leader.axes for view in full_size):
        leader = leader.intact()
    if leader is None:
        return None

    arrays = [view.operand_for(leader) for view in inputs]
    if leader.is_plain or not node.is_call:
        [result] = bind(arrays)
    elif rules.is_relu(node.eqn):  # which later passes must still know
        result = jax.nn.relu(*arrays)
    elif _has_plain_jvp(node):
        result = _custom_jvp(node.eqn, leader.axes, propagate)(*arrays)
    else:
        return None
    smaller_dx = _smaller_dx_through(node, inputs, bind)
    return [View(result, leader.axes, shape, leader.leads, smaller_dx=smaller_dx, origin=node)]


def _before_repeating(node: Node, inputs: Sequence[View]) -> View | None:
    """Returns a broadcast or upsampled input, if all the others repeat wherever it does."""
    if node.is_call and not rules.is_relu(node.eqn):  # its derivative could be anything
        return None
    for view in inputs:
        if view.shape == node.output.shape and not view.is_whole:
            held = factors.flat(view.axes)
            needed = (factor for each in inputs for factor in factors.flat(each.axes))
            if all(any(own.contains(factor) for own in held) for factor in needed):
                return view
    return None


def _smaller_dx_through(node: Node, inputs: Sequence[View], bind: Bind) -> SmallerDx | None:
    """Lets a cast of a `dx`, or a sum of two, come after a crop or a sum over repeated pixels."""
    parts = [view.smaller_dx for view in inputs if view.smaller_dx and view.axes == inputs[0].axes]
    is_linear = node.name in ("convert_element_type", "add_any")
    if len(parts) < len(inputs) or not is_linear:
        return None
    if not jnp.issubdtype(node.output.dtype, jnp.floating):
        return None

    def smaller_dx(enlargements: Sequence[Enlargement]) -> jax.Array | None:
        arrays = [array for part in parts if (array := part(enlargements)) is not None]
        return bind(arrays)[0] if len(arrays) == len(parts) else None

    return smaller_dx


def _has_plain_jvp(node: Node) -> bool:
    """Returns whether this is a `custom_jvp` whose rule takes and gives nothing but arrays."""
    params = jaxprs.parameters(node.eqn)
    return (
        node.name == "custom_jvp_call"
        and not (params["symbolic_zeros"] or params.get("num_consts"))
        and all(jnp.issubdtype(each.dtype, jnp.floating) for each in (*node.inputs, node.output))
    )


def _custom_jvp(eqn: core.JaxprEqn, axes: Axes, propagate: Propagate) -> Callable[..., jax.Array]:
    """Returns an elementwise `custom_jvp` function, which was traced for one layout, in another.

    Its rule outlives this pass, so it holds the equation and nothing of the graph.
    """
    types = [atom.aval for atom in eqn.invars]

    def in_layout(graph: Graph, arrays: Arrays) -> list[jax.Array]:
        views = [
            View(array, axes, value.shape, leads=True) if value.shape else View.of(array)
            for array, value in zip(arrays, graph.arguments, strict=True)
        ]
        return [view.arranged(axes) for view in propagate(graph, views)]

    def original_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, ...]:
        return jax.jvp(lambda *arrays: jaxprs.bind(eqn, arrays)[0], primals, tangents)

    @jax.custom_jvp
    def function(*arrays: jax.Array) -> jax.Array:
        return in_layout(Graph.of(jaxprs.callees(eqn)[0]), arrays)[0]

    @function.defjvp
    def _(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        result, tangent = in_layout(Graph.trace(original_jvp, types, types), [*primals, *tangents])
        return result, tangent

    return function
