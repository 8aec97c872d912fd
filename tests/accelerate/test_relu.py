"""`jax.nn.relu` is known by its rule, so a function that only resembles it keeps its own."""

import functools

import jax
import jax.numpy as jnp
import pytest
from comparisons import assert_close, with_gradients
from jax.extend import core
from small_layers import W, X, conv

import pallas_conv
from pallas_conv import accelerate
from pallas_conv._src.api import rules

pytestmark = pytest.mark.usefixtures("exact_float32")


@pytest.fixture(params=[False, True], ids=["usual", "custom_jvp3"], autouse=True)
def custom_jvp3(request):
    before = jax.config.jax_custom_jvp3
    jax.config.update("jax_custom_jvp3", request.param)
    yield
    jax.config.update("jax_custom_jvp3", before)


def straight_through(fn):
    activation = jax.custom_jvp(fn)
    activation.defjvps(lambda tangent, y, x: tangent)
    return activation


def with_twice_relus_slope():
    activation, rule = jax.custom_jvp(jax.nn.relu), jax.nn.relu.jvp

    @activation.defjvp
    @functools.wraps(rule)
    def _(primals, tangents):
        y, slope = rule(primals, tangents)
        return y, 2 * slope

    return activation


LOOKALIKES = {
    "around_relu": straight_through(jax.nn.relu),
    "around_its_function": straight_through(jax.nn.relu.fun),
    "under_its_name": straight_through(functools.wraps(jax.nn.relu.fun)(lambda x: jnp.abs(x))),
    "around_its_rule": with_twice_relus_slope(),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_keeps_its_own_derivative(name):
    activation = LOOKALIKES[name]

    def plain(x, w):
        return activation(conv(activation(x), w))

    def fused(x, w):
        return pallas_conv.conv(x, w, prologue=activation, activation=activation)

    expected = jax.jit(with_gradients(plain))(X, W)
    for fn in (accelerate(plain), fused):
        assert_close(jax.jit(with_gradients(fn))(X, W), expected)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.vmap], ids=["bound_again", "vmap"])
def test_relu_is_known_after_a_transformation(transform):
    jaxpr = jax.make_jaxpr(lambda x: jax.nn.relu(x))(X[0])
    x = X if transform is jax.vmap else X[0]
    [eqn] = jax.make_jaxpr(transform(core.jaxpr_as_fun(jaxpr)))(x).eqns
    assert rules.is_relu(eqn)
