"""The regions that fusion finds, and why each stopped growing. Nothing is compiled."""

import jax
import jax.numpy as jnp
import pytest
from graphs import before
from jax import lax
from small_layers import B, W, X, conv, halves_its_gradient, normal

from pallas_conv._src.accelerate import fusion
from pallas_conv._src.accelerate.fusion.region import Reduce, Stop, Store
from pallas_conv._src.planner import profit


def regions_of(fn, *args):
    return fusion.find_regions(before(fusion.fuse, fn, *args))[0]


def work(nodes):
    return [node.name for node in sorted(nodes, key=lambda node: node.position)]


def expected(reason):
    return Stop(reason, is_expected=True)


def sines(y, count):
    for _ in range(count):
        y = lax.sin(y)
    return y


AFTER = {
    "returned": (lambda y, x: y, expected("the function returns it")),
    "next_layer": (lambda y, x: conv(y, W), expected("it meets a convolution")),
    "reduced": (lambda y, x: y.max(), Stop("it meets a reduction")),
    "shared": (lambda y, x: (y * y.max(), y + 1), Stop("it meets a reduction")),
    "two_results": (lambda y, x: (y * x, y + x), Stop("a value has several uses")),
    "cumsum": (lambda y, x: lax.cumsum(y, 1), Stop("it meets cumsum")),
    "custom_vjp": (lambda y, x: halves_its_gradient(y), Stop("it has a custom_vjp")),
    "long": (lambda y, x: sines(y, 90), Stop("it has over 64 steps")),
    "mask": (
        lambda y, x: jnp.where(lax.cumsum(x, 1) > 0, y, 0),
        Stop("it reads a mask, which XLA need not store"),
    ),
    "three_arrays": (
        lambda y, x: y + x + lax.cumsum(x, 1) + lax.cumsum(x, 2),
        Stop("it reads more than 2 arrays of the result's size"),
    ),
    "joined": (lambda y, x: y + conv(x, W), expected("another convolution's kernel joins the two")),
}


@pytest.mark.parametrize("name", AFTER)
def test_why_an_epilogue_stopped(name):
    rest, stop = AFTER[name]
    first, *_ = regions_of(lambda x, w: rest(lax.tanh(conv(x, w)), x), X, W)
    assert "tanh" in work(first.epilogue)
    assert first.stop == stop


BEFORE = {
    "argument": (lambda x: x, [], expected("it is in memory anyway")),
    "activation": (
        lambda x: lax.tanh(x) * 2,
        ["tanh", "mul"],
        expected("it starts from stored arrays"),
    ),
    "cumsum": (lambda x: lax.cumsum(x, 1), [], Stop("it comes from cumsum")),
    "after_cumsum": (
        lambda x: lax.cumsum(x, 1) * 2,
        [],
        Stop("it uses cumsum"),
    ),
    "long": (lambda x: sines(x, 65), [], Stop("it has over 64 steps")),
}


@pytest.mark.parametrize("name", BEFORE)
def test_why_a_prologue_stopped(name):
    first, nodes, stop = BEFORE[name]
    [region] = regions_of(lambda x, w: conv(first(x), w), X, W)
    assert (work(region.inputs[0].prologue), region.inputs[0].stop) == (nodes, stop)


def test_a_norm_between_two_layers_is_shared_between_them():
    def fn(x, w, b):
        y = conv(x, w) + b
        return conv(lax.tanh(y - y.mean((0, 1, 2))), w)

    first, second = regions_of(fn, X, W, B)
    assert [type(sink) for sink in first.sinks] == [Store, Reduce]
    assert [load.size for load in first.loads] == [B.size]
    assert work(second.inputs[0].prologue)[-2:] == ["sub", "tanh"]


def test_a_mask_is_computed_again_from_what_is_stored():
    [region] = regions_of(lambda x, w: jnp.where(x > 0, conv(x, w), 0), X, W)
    assert "gt" in work(region.epilogue)
    assert [load for load in region.loads if load.shape] == [region.anchor.inputs[0]]


def test_a_residual_stream_is_stored_where_it_has_several_sources():
    def fn(x, y, z, w):
        stream = x + y + z
        return conv(lax.tanh(stream), w), stream.max()

    [region] = regions_of(fn, X, X, X, W)
    assert work(region.inputs[0].prologue) == ["tanh"]


def test_what_is_legal_is_fused_only_if_the_planner_expects_a_gain(monkeypatch):
    monkeypatch.setattr(profit, "why_store_input", lambda *_: "it does not pay")
    monkeypatch.setattr(profit, "is_worth_storing_input", lambda _: False)
    [region] = regions_of(lambda x, w: conv(lax.tanh(x), w), X, W)
    assert (region.inputs[0].prologue, region.inputs[0].stop) == (set(), Stop("it does not pay"))


@pytest.mark.parametrize(("channels", "stores"), [(8, 1), (128, 2)])
def test_a_deep_layer_stores_the_next_ones_input(channels, stores):
    def fn(x, w):
        return conv(jax.nn.silu(y := conv(x, w)), w), y

    first, second = regions_of(fn, normal(2, 6, 5, channels), normal(3, 3, channels, channels))
    assert (len(first.sinks), bool(second.inputs[0].prologue)) == (stores, stores == 1)
