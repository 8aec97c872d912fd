"""Fusion changes nothing that a program can see: roundings, custom rules, checks and series."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, fused, passes, plans_of, with_gradients
from jax import lax
from jax.experimental import checkify, jet
from nestings import NESTINGS
from small_layers import NCHW, W_FIRST, X_FIRST, B, W, X, conv, halves_its_gradient, layer

import pallas_conv
from pallas_conv import accelerate
from pallas_conv._src.api.arguments import ACTIVATIONS
from pallas_conv._src.tools.explain import convolutions

pytestmark = pytest.mark.usefixtures("exact_float32")


# Each sum is 2049 or 32 times that, which float16 rounds down to 2048 and up to infinity.
OBSERVERS = {
    "nan_to_num": jnp.nan_to_num,
    "isfinite": lambda y: jnp.where(jnp.isfinite(y), y, 0),
    "isfinite_later": lambda y: jnp.where(jnp.isfinite(y / 4 + 1), y / 4, 0),
    "isfinite_of_a_product": lambda y: jnp.where(jnp.isfinite(y * 32), y, 0),
    "comparison": lambda y: jnp.where(y > 2048, 1, y / 4),
    "widening": lambda y: (y.astype(jnp.float32) - 2047).astype(y.dtype),
    "to_integer": lambda y: (y.clip(0, 4000).astype(jnp.int32) - 2047).astype(y.dtype),
    "floor": lambda y: jnp.floor(y / 8 + 0.875),
}


def float16_sums():
    x = np.zeros((1, 1, 2, 8), np.float16)
    x[0, 0, :, :2] = [[2048, 1], [2048 * 16, 16]]
    return x, np.ones((1, 1, 8, 8), np.float16) * np.float16([1, 2] * 4)


@pytest.mark.parametrize("name", OBSERVERS)
def test_the_program_sees_each_value_as_it_would_have_been_stored(name):
    def fn(x, w):
        return OBSERVERS[name](conv(x, w))

    x, w = float16_sums()
    assert fused(fn, x, w) != [""]
    stored = jnp.asarray(np.float32(x) @ np.float32(w[0, 0])).astype(np.float16)
    np.testing.assert_array_equal(accelerate(fn)(x, w), OBSERVERS[name](stored), strict=True)


@pytest.mark.usefixtures("never_xla")
@pytest.mark.slow
def test_a_kernel_sees_them_so_too():
    def guards(y):  # one for each feature
        feature = jnp.arange(len(OBSERVERS))
        results = [jnp.where(feature == i, f(y), 0) for i, f in enumerate(OBSERVERS.values())]
        return functools.reduce(jnp.maximum, results)

    x, w = float16_sums()
    for w in (w, w[..., ::-1]):  # noqa: B020
        fast = accelerate(lambda x, w: guards(conv(x, w)), interpret=not harness.ON_GPU)
        [plan] = pallas_conv.explain(fast, x, w)
        assert plan.algorithm != "xla"
        assert "stops" not in plan.reason
        stored = jnp.asarray(np.float32(x) @ np.float32(w[0, 0])).astype(np.float16)
        harness.assert_exact(fast(x, w), guards(stored), np.float16)


@jax.custom_vjp
def soft_in_training(y):
    return (y > 0).astype(y.dtype)


soft_in_training.defvjp(lambda y: (jax.nn.sigmoid(y),) * 2, lambda s, g: (g * s * (1 - s),))


@jax.custom_jvp
def doubled_in_training(y):
    return y


doubled_in_training.defjvp(lambda y, t: (2 * y[0], 3 * t[0]))


@jax.custom_vjp
def centred_in_training(y):
    return y


centred_in_training.defvjp(lambda y: (y - y.mean(), None), lambda _, g: (g,))


@pytest.mark.parametrize("rule", [soft_in_training, doubled_in_training, centred_in_training])
def test_under_a_derivative_the_value_is_the_forward_rules(rule):
    def activation(y):
        return jax.nn.relu(rule(y) * B)

    def fn(x, w):
        return activation(conv(x, w))

    assert_close(accelerate(fn)(X, W), fn(X, W))
    assert_same(fn, X, W)
    ours = functools.partial(pallas_conv.conv, activation=activation)
    assert_close(*(jax.jit(with_gradients(f))(X, W) for f in (ours, fn)))
    assert passes(with_gradients(ours), X, W) == ["dw", "dx", "y"]


@pytest.mark.parametrize("name", [*ACTIVATIONS, "erf"])
def test_every_activations_derivative_is_fused_into_the_next_layers_dx(name):
    activation = lax.erf if name == "erf" else getattr(jax.nn, name)

    def backward(z, w, dy):
        return jax.vjp(lambda z: conv(activation(z), w), z)[1](dy)

    [plan] = plans_of(accelerate(backward), X, W, X)
    assert "which no kernel does" not in plan.reason
    if name in ("tanh", "erf"):  # whose derivatives have primitives of their own
        assert plan._fused
        assert_close(accelerate(backward)(X, W, X), jax.jit(backward)(X, W, X))


CHECKED = {
    "convolution": (lambda y: y, np.nan),
    "epilogue": (lambda y: jnp.log(-abs(y)), 1),
    "hidden_by_the_epilogue": (lambda y: jnp.where(y > 0, jnp.sqrt(y), 0), 1),
    "division": (lambda y: y / jnp.floor(y / 100), 1),
    "nothing": (jnp.tanh, 1),
}


@pytest.mark.parametrize("name", CHECKED)
def test_checkify_finds_what_it_finds_with_lax(name):
    activation, factor = CHECKED[name]

    def complaint(fn):
        error, _ = checkify.checkify(fn, checkify.float_checks)(X * factor, W)
        return error.get() and error.get().replace("conv_general_dilated", "pallas_conv")

    def plain(x, w):
        return activation(conv(x, w))

    assert (complaint(plain) is None) == (name == "nothing")
    assert complaint(accelerate(plain)) == complaint(plain)
    assert complaint(functools.partial(pallas_conv.conv, activation=activation)) == complaint(plain)


def test_jet_gives_the_series_that_lax_gives():
    def plain(x, w, b):
        return conv(jnp.tanh(conv(x, w) + b), w)

    def ours(x, w, b):
        return pallas_conv.conv(pallas_conv.conv(x, w, b, activation="tanh"), w)

    def series(fn):
        return jax.jit(lambda *a: jet.jet(fn, a, [(x, jnp.cos(x), -x) for x in a]))(X, W, B)

    assert_close(series(ours), series(plain))
    assert_close(series(accelerate(plain)), series(plain))


def channels_first(x, w, b):
    y = jax.nn.softplus(conv(x, w, layout=NCHW))
    return jax.nn.relu(conv(y, w, layout=NCHW) + b[:, None, None])


UPGRADED = {
    "relu": (layer, X, W, B),
    "silu_and_custom_vjp": (lambda x, w: halves_its_gradient(jax.nn.silu(conv(x, w))), X, W),
    "forward_rule": (lambda x, w: soft_in_training(conv(x, w)), X, W),
    "statistics": (lambda x, w: (y := conv(x, w)) - y.mean((0, 1, 2)), X, W),
    "channels_first": (channels_first, X_FIRST, W_FIRST, B),
    **{name: (NESTINGS[name], X, W, B) for name in ("scan", "custom_vjp", "custom_jvp")},
    "checkpoint": (lambda *args: jax.checkpoint(layer)(*args), X, W, B),
}


@pytest.fixture
def upgrade():
    flags = "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"
    before = {flag: getattr(jax.config, flag) for flag in flags}
    yield lambda: [jax.config.update(flag, True) for flag in flags]
    for flag, value in before.items():
        jax.config.update(flag, value)


@pytest.mark.parametrize("name", UPGRADED)
def test_jaxs_coming_defaults_change_nothing(name, upgrade):
    fn, *args = UPGRADED[name]
    usual = fused(fn, *args), passes(with_gradients(accelerate(fn)), *args)
    upgrade()
    assert (fused(fn, *args), passes(with_gradients(accelerate(fn)), *args)) == usual
    assert_same(fn, *args)


LATER_OBSERVERS = {  # which no kernel can store, so they follow the epilogue
    "isfinite": lambda y: jnp.isfinite(y / 2).all(),
    "isfinite_of_a_slice": lambda y: jnp.isfinite((y / 2)[..., 1]),
    "widening": lambda y: (y / 2).astype(jnp.float32),
    "comparison": lambda y: y + 1 > 2048,
    "to_integer": lambda y: (y + 1).clip(0, 4000).astype(jnp.int32),
}


@pytest.mark.parametrize("name", LATER_OBSERVERS)
def test_what_follows_the_epilogue_sees_the_stored_value_too(name):
    def fn(x, w):
        return LATER_OBSERVERS[name](conv(x, w))

    x, w = float16_sums()
    assert fused(fn, x, w) != [""]
    stored = jnp.asarray(np.float32(x) @ np.float32(w[0, 0])).astype(np.float16)
    np.testing.assert_array_equal(accelerate(fn)(x, w), LATER_OBSERVERS[name](stored), strict=True)


def test_a_checked_gradient_can_be_accelerated():
    checked = checkify.checkify(jax.grad(lambda x: layer(x, W, B).sum()), checkify.nan_checks)
    error, slope = accelerate(checked)(X)
    assert error.get() is None
    assert_close(slope, checked(X)[1])
    assert "nan" in accelerate(checked)(X * np.nan)[0].get()


@pytest.mark.parametrize("order", ["inside", "outside"])
def test_fast_math_reaches_the_layers_that_call_conv(order):
    def two_layers(x, w, b):
        y = pallas_conv.conv(x, w, b, activation="relu")
        return pallas_conv.conv(y, w, prologue=lambda y: y * b, activation="silu")

    fast = functools.partial(accelerate, fast_math=True)
    step = fast(with_gradients(two_layers))
    if order == "inside":
        step = with_gradients(fast(two_layers))
    calls = [eqn.params["call"] for eqn, _ in convolutions(step, X, W, B)]
    assert [call.fast_math for call in calls] == [True] * 6
    assert_close(jax.jit(step)(X, W, B), jax.jit(with_gradients(two_layers))(X, W, B))
