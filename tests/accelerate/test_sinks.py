"""A layer's kernel pools its result, and sums it across the channels for a layer norm."""

import equinox as eqx
import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, count, plans_of, with_gradients
from small_layers import W, conv, normal, variables_of

from pallas_conv import accelerate
from pallas_conv._src.planner import profit

pytestmark = pytest.mark.usefixtures("exact_float32")

X = normal(2, 8, 6, 8)


def windows(y):
    return y.reshape(2, 4, 2, 3, 2, 8)


POOLS = {
    "max": (lambda y: nn.max_pool(y, (2, 2), (2, 2)), ("max", (2, 2), 1)),
    "average": (lambda y: nn.avg_pool(y, (2, 3), (2, 3)), ("sum", (2, 3), 6)),
    "remainder": (lambda y: nn.max_pool(y, (3, 4), (3, 4)), ("max", (3, 4), 1)),
    "reshaped_max": (lambda y: windows(y).max((2, 4)), ("max", (2, 2), 1)),
    "reshaped_mean": (lambda y: windows(y).mean((2, 4)), ("sum", (2, 2), 4)),
    "rows": (lambda y: y.reshape(2, 2, 4, 6, 8).sum(2), ("sum", (4, 1), 1)),
}


def pools_of(fn, *args):
    return [plan._call.epilogue.pool for plan in plans_of(fn, *args)]


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_is_all_that_its_layer_writes(name):
    pool, expected = POOLS[name]

    def fn(x, w):  # the ReLU makes ties, among which the two kinds of maximum differ in slope
        return conv(jnp.tanh(pool(jax.nn.relu(conv(x, w) - 1) + jnp.sum(w))), w)

    first, second = pools_of(accelerate(fn), X, W)
    assert (first.operation, first.window, first.divisor, first.is_alone) == (*expected, True)
    assert second is None
    assert count("pallas_conv", accelerate(fn), X, W) == 2
    assert_same(fn, X, W, orders=["inside", "outside"] if "max" in name else ["inside"])


@pytest.mark.parametrize("name", ["max", "reshaped_mean"])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_pool_on_the_kernel(name, is_kept, never_xla):
    def fn(x, w):
        y = jax.nn.relu(conv(x, w))
        return POOLS[name][0](y), y if is_kept else None

    rng = np.random.default_rng(0)
    x, w = (harness.integers(rng, each.shape, jnp.bfloat16, 1) for each in (X, W))
    ours = accelerate(fn, interpret=not harness.ON_GPU)
    [plan] = plans_of(ours, x, w)
    assert not plan._plan.separate_stats and plan._call.epilogue.pool.is_alone != is_kept
    jax.tree.map(np.testing.assert_array_equal, ours(x, w), jax.jit(fn)(x, w))


def test_a_maximum_keeps_its_own_kernel_for_a_gradient():
    def fn(x, w):
        return POOLS["max"][0](conv(x, w))

    for step in (accelerate(with_gradients(fn)), with_gradients(accelerate(fn))):
        assert count("select_and_scatter_add", step, X, W) == 0
        assert not any(pools_of(step, X, W))


NO_SINKS = {
    "overlapping": lambda y: nn.max_pool(y, (3, 3), (2, 2)),
    "padded": lambda y: nn.max_pool(y, (3, 3), (3, 3), "SAME"),
    "gaps": lambda y: nn.avg_pool(y, (2, 2), (3, 3)),
    "minimum": lambda y: windows(y).min((2, 4)),
    "far_apart": lambda y: windows(y).max((1, 3)),
    "channels": lambda y: y.reshape(2, 8, 6, 4, 2).max(4),
}


@pytest.mark.parametrize("name", NO_SINKS)
def test_other_reductions_are_no_such_pool(name):
    def fn(x):
        return NO_SINKS[name](conv(x, np.sign(W)))

    assert pools_of(accelerate(fn), X) == [None]
    assert_close(accelerate(fn)(np.sign(X)), jax.jit(fn)(np.sign(X)))


class Normalised(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x):
        return nn.Conv(8, (3, 3))(nn.silu(self.norm()(nn.Conv(8, (3, 3))(x))))


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(profit, "is_worth_summing_channels", lambda *_: True)


def channel_sums(fn, *args):
    found = ((p._problem.computes, p._call.epilogue.channel_sums) for p in plans_of(fn, *args))
    return [(computes, sums.count) for computes, sums in found if sums]


@pytest.mark.parametrize("norm, sums", [(nn.LayerNorm, 2), (nn.RMSNorm, 1)])
def test_a_norm_across_the_channels_is_sums_and_a_prologue(norm, sums, at_any_size):
    model = Normalised(norm)
    args = variables_of(model, X), X
    ours = accelerate(model.apply)
    _, second = plans_of(ours, *args)
    assert channel_sums(ours, *args) == [("y", sums)]
    assert second._prologue.endswith("silu")
    assert_close(ours(*args), jax.jit(model.apply)(*args))

    step = accelerate(with_gradients(model.apply))
    assert channel_sums(step, *args) == [("y", sums), ("dx", sums)]
    assert_same(model.apply, *args)


def test_xla_makes_both_sums_if_one_waits_for_the_other(at_any_size):
    def fn(x, w):
        return conv(jax.vmap(jax.vmap(jax.vmap(eqx.nn.LayerNorm(8))))(conv(x, w)), w)

    assert channel_sums(accelerate(fn), X, W) == []
    assert plans_of(accelerate(fn), X, W)[1]._prologue
    assert_same(fn, X, W, orders=["outside"])
