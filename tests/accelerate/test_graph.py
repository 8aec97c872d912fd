"""The graph, its slices and its rewriter."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import names
from jax import lax
from small_layers import B, W, X, layer

from pallas_conv import accelerate
from pallas_conv._src.accelerate.graph import Access, Graph, Replacement, backward_slice, replace

VECTOR = np.arange(4, dtype=np.float32)


def test_calls_are_inlined_and_dead_nodes_dropped():
    def fn(x):
        jnp.cos(x)
        inner = jax.jit(lax.sin)
        return inner(inner(x))

    assert names(Graph.trace(fn, VECTOR)) == ["sin", "sin"]


def test_a_node_with_effects_stays():
    assert len(Graph.trace(lambda x: jax.debug.print("{}", x), VECTOR).nodes) == 1


def test_values_know_their_producers_and_users():
    graph = Graph.trace(lambda x: (y := lax.sin(x), y * y + x), VECTOR)
    [x], [sin, mul, add] = graph.arguments, graph.nodes
    assert (x.producer, x.users, x.is_output) == (None, [sin, add], False)
    assert (sin.output.users, sin.output.use_count) == ([mul, mul], 3)
    assert (add.output.made_by("add", "sub"), add.output.made_by("mul")) == (add, None)


def test_a_graph_prints_a_line_for_each_node():
    graph = Graph.trace(lambda x, y: lax.reduce_sum(x * 2 + y + VECTOR, (0,)), VECTOR, VECTOR)
    assert str(graph).splitlines() == [
        "graph(%arg0: f32[4], %arg1: f32[4])",
        "  %0: f32[4] = mul %arg0 2",
        "  %1: f32[4] = add %0 %arg1",
        "  %2: f32[4] = add %1 constant",
        "  %3: f32[] = reduce_sum[axes=(0,)] %2",
        "  return %3",
    ]


def everything(value):
    return Access.RECOMPUTE if value.producer else Access.LOAD


@pytest.mark.parametrize(
    ("limits", "is_complete"),
    [
        ({"max_nodes": 3, "max_loads": 2}, True),
        ({"max_nodes": 2}, False),
        ({"max_loads": 1}, False),
    ],
)
def test_a_slice_stops_at_its_limits(limits, is_complete):
    graph = Graph.trace(lambda x, y: lax.sin(x) * y + 1, VECTOR, VECTOR)
    found = backward_slice(graph.outputs, everything, **limits)
    assert found.is_complete == is_complete
    if is_complete:
        assert (found.nodes, found.loads) == (graph.nodes, set(graph.arguments))


def test_a_slice_asks_once_about_each_value_and_after_its_users():
    graph, asked = Graph.trace(lambda x: (y := lax.sin(x)) + lax.cos(y) * y, VECTOR), []
    backward_slice(graph.outputs, lambda value: asked.append(value.position) or everything(value))
    assert asked == [3, 2, 1, 0, -1]


def test_a_replacement_leaves_the_old_graph_as_it_was():
    graph = Graph.trace(lambda x: lax.exp(lax.log(x)) + 1, VECTOR)
    text, [x], [_, exp, _] = str(graph), graph.arguments, graph.nodes
    rewritten = replace(graph, [Replacement.by_earlier(exp, x)])
    assert (names(rewritten), str(graph)) == (["add"], text)
    assert replace(graph, []) is graph


def test_a_replacement_moves_up_the_work_that_it_reads():
    graph = Graph.trace(lambda x, y: (lax.sin(x) + 1, lax.cos(y)), VECTOR, VECTOR)
    sin, _, cos = graph.nodes
    negated = Replacement.traced(sin, [cos.output], lambda read: [-read(cos.output)])
    rewritten = replace(graph, [negated])
    assert names(rewritten) == ["cos", "neg", "add"]
    first, second = rewritten.run(VECTOR, VECTOR + 1)
    np.testing.assert_array_equal(first, 1 - second)


def test_a_traced_program_keeps_no_graph_alive(monkeypatch):
    """The derivative rules of its layers live as long as it does."""
    graphs, of = [], Graph.of
    monkeypatch.setattr(Graph, "of", lambda jaxpr: graphs.append(of(jaxpr)) or graphs[-1])
    with jax.checking_leaks():
        traced = accelerate(lambda *args: (y := layer(*args), y.sum((0, 1, 2)))).trace(X, W, B)
    nodes = [weakref.ref(node) for graph in graphs for node in graph.nodes]
    graphs.clear()
    gc.collect()
    assert traced.jaxpr.eqns
    assert nodes
    assert not any(node() for node in nodes)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_garbage_collection_is_left_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        accelerate(layer).trace(X, W, B)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
