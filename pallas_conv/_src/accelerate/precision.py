"""Gives layers the `precision` of `accelerate`, and makes their roundings nodes of the graph.

    a = relu(z)                          a = relu(z)
    y = pallas_conv(a, w)         →      a16, w16 = bfloat16(a), bfloat16(w)
    dw = pallas_conv(a, dy)              y = pallas_conv(a16, w16)
                                         dw = pallas_conv(a16, bfloat16(dy))

Fusion then moves each rounding to where its value is made, so `a` is stored once, in 16 bits. But
JAX gives a 16-bit value a 16-bit gradient, which would round `dx` and `dw`. So such a graph is
never differentiated: its derivative is that of the graph whose layers do their own rounding.
"""

import functools

import jax
import numpy as np
from jax import lax
from jax.extend import core

from pallas_conv._src.accelerate.graph import Graph, Node, Read, Replacement, Value, replace
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.api import rules
from pallas_conv._src.compile.operation import call_in
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.primitive import precision
from pallas_conv._src.primitive.primitive import is_convolution
from pallas_conv._src.spec.dtypes import BFLOAT16
from pallas_conv._src.spec.elementwise.program import OPERATIONS

# Each of these elementwise operations is linear in one of its inputs at least.
_LINEAR = {"convert_element_type", "select_n", "add", "sub", "mul", "div", "neg"}


def name_precision(graph: Graph, options: Options) -> Graph:
    """Gives the option to each convolution that names no precision."""
    if options.precision is None:
        return graph

    def named(node: Node, read: Read) -> list[jax.Array]:
        arrays = list(map(read, node.inputs))
        if node.is_layer:
            return node.bind(arrays, call=node.call.with_precision(options.precision))
        return node.bind(arrays, precision=options.precision)

    unnamed = (n for n in graph.nodes if is_convolution(n.eqn) and _precision(n.eqn) is None)
    return replace(
        graph, (Replacement.traced(n, n.inputs, functools.partial(named, n)) for n in unnamed)
    )


def round_inputs(graph: Graph, options: Options) -> Graph:
    """Takes the roundings out of the layers, so that each value is rounded once."""
    if not options.stores_rounded or not any(map(_rounds_its_inputs, graph.nodes)):
        return graph
    types = (value.aval for value in graph.arguments)
    return Graph.trace(functools.partial(_with_roundings, graph), *types)


def _with_roundings(graph: Graph, *arguments: jax.Array) -> list[jax.Array]:
    arrays = dict(zip(graph.arguments, arguments, strict=True))

    def read(value: Value) -> jax.Array:
        return arrays[value] if value.constant is None else value.constant

    @functools.cache
    def rounded(value: Value, dtype: np.dtype) -> jax.Array:
        if join := value.made_by("concatenate"):  # whose parts a kernel can read where they are
            return join.bind([rounded(part, dtype) for part in join.inputs])[0]
        return lax.convert_element_type(read(value), dtype)

    for node in graph.nodes:
        with node.context():
            if _rounds_its_inputs(node):
                call, (a, b, *operands) = node.call.on_rounded_inputs(), node.inputs
                inputs = [rounded(value, call.problem.dtype) for value in (a, b)]
                results = node.bind([*inputs, *map(read, operands)], call=call)
            elif _can_test_rounded_value(node):
                results = [rounded(node.inputs[0], BFLOAT16) > 0]
            else:
                results = node.bind(list(map(read, node.inputs)))
        arrays.update(zip(node.outputs, results, strict=True))
    return list(map(read, graph.outputs))


def _rounds_its_inputs(node: Node) -> bool:
    return node.is_layer and node.call.has_unrounded_inputs and not any(node.call.prologues)


def _can_test_rounded_value(node: Node) -> bool:
    """Returns whether this is a ReLU's mask that bfloat16, with float32's range, can give too."""
    if node.name != "gt" or not node.inputs[1].is_zero:
        return False
    value = node.inputs[0]
    is_relu = value.producer is not None and rules.is_relu(value.producer.eqn)
    layers = (user for user in value.users if _rounds_its_inputs(user) and value in user.inputs[:2])
    is_rounded = any(layer.call.rounded_to == BFLOAT16 for layer in layers)
    return is_relu and is_rounded and node.output.shape == value.shape


def can_store_rounded(jaxpr: core.Jaxpr, options: Options) -> bool:
    """Returns whether a function has layers that round, and cannot be transposed."""
    named = map(_precision, filter(is_convolution, jaxprs.equations(jaxpr)))
    return (
        any(precision.rounds(each or options.precision) for each in named)
        # `jax.linear_transpose` heeds no `custom_jvp`, and would round the gradients.
        and any(map(_is_nonlinear, jaxprs.equations(jaxpr)))
    )


def _is_nonlinear(eqn: core.JaxprEqn) -> bool:
    if is_convolution(eqn) and (call := call_in(eqn)):
        return not call.is_bilinear
    return jaxprs.name(eqn) in OPERATIONS.keys() - _LINEAR


def _precision(convolution: core.JaxprEqn) -> object:
    call = call_in(convolution)
    return call.precision if call else convolution.params["precision"]
