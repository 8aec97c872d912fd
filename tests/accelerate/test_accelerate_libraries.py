"""Unmodified Flax linen and Equinox models, and Flax's own hook."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, count, fused, passes, plans_of
from small_layers import X, variables_of

import pallas_conv
from pallas_conv import accelerate, explain

pytestmark = pytest.mark.usefixtures("exact_float32")


class LinenBlock(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, train=False):
        y = nn.Conv(8, (3, 3), 2, use_bias=False, dtype=self.dtype)(x)
        y = nn.relu(nn.BatchNorm(not train, dtype=self.dtype)(y))
        y = nn.ConvTranspose(8, (3, 3), (2, 2), dtype=self.dtype, transpose_kernel=True)(y)
        return nn.gelu(y[:, :, :5]) + x


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linen_inference(dtype):
    model, x = LinenBlock(dtype), X.astype(dtype)
    variables = variables_of(model, x)
    plans = plans_of(accelerate(model.apply), variables, x)
    assert [(plan._layer, plan._fused, plan._problem.out_dtype) for plan in plans] == [
        ("LinenBlock/Conv_0", "batch norm, relu", dtype),
        ("LinenBlock/ConvTranspose_0", "bias, gelu, residual", dtype),
    ]
    if dtype == jnp.float32:
        assert_same(model.apply, variables, x)


def test_linen_training_runs_each_convolution_once():
    model = LinenBlock()
    variables = variables_of(model, X)
    fast = accelerate(model.apply)

    def gradient(apply, variables):
        def loss(variables):
            y, statistics = apply(variables, X, train=True, mutable=["batch_stats"])
            return jnp.sin(y).sum(), statistics

        return jax.grad(loss, has_aux=True)(variables)

    expected = jax.jit(functools.partial(gradient, model.apply))(variables)
    for step in (functools.partial(gradient, fast), accelerate(lambda v: gradient(model.apply, v))):
        assert passes(step, variables) == ["dw", "dw", "dx", "y", "y"]
        assert_close(jax.jit(step)(variables), expected)


def test_linen_without_a_batch_and_with_causal_padding():
    model = nn.Sequential([nn.Conv(8, (4,), padding="CAUSAL", feature_group_count=8), nn.silu])
    variables, x = variables_of(model, X[0, 0]), X[0, 0]
    assert fused(model.apply, variables, x) == ["bias, silu"]
    assert count("pad", accelerate(model.apply), variables, x) == 0
    assert_close(accelerate(model.apply)(variables, x), jax.jit(model.apply)(variables, x))


@functools.cache
def equinox_model():
    key, relu = jax.random.key(0), eqx.nn.Lambda(jax.nn.relu)
    first, second = (eqx.nn.Conv2d(8, 8, 3, padding=1, key=key) for _ in range(2))
    up = eqx.nn.ConvTranspose2d(8, 8, 3, 2, key=key)
    return eqx.nn.Sequential([first, relu, eqx.nn.MaxPool2d(2, 2), second, relu, up])


@pytest.mark.parametrize("form", ["one", "vmap_inside", "vmap_outside"])
def test_equinox_stays_channels_last(form):
    model, x = equinox_model(), X.transpose(0, 3, 1, 2)
    plain, fast, x = {
        "one": (model, accelerate(model), x[0]),
        "vmap_inside": (jax.vmap(model), accelerate(jax.vmap(model)), x),
        "vmap_outside": (jax.vmap(model), jax.vmap(accelerate(model)), x),
    }[form]
    assert [plan._fused for plan in plans_of(fast, x)] == [
        "bias, relu, 2×2 max pool alone",
        "bias, relu",
        "bias",
    ]
    if form != "vmap_outside":  # there JAX's rule for pooling adds two that change nothing
        assert count("transpose", fast, x) == 2 + 3  # the two ends, and the weights
    assert_close(fast(x), jax.jit(lambda x: plain(x))(x))


def test_equinox_gradients():
    def loss(model, x):
        return jnp.square(jax.vmap(model)(x)).sum()

    args = equinox_model(), X.transpose(0, 3, 1, 2)
    expected = eqx.filter_jit(eqx.filter_grad(loss))(*args)
    for step in (eqx.filter_grad(accelerate(loss)), accelerate(eqx.filter_grad(loss))):
        assert passes(step, *args) == ["dw"] * 3 + ["dx"] * 2 + ["y"] * 3
        assert_close(eqx.filter_jit(step)(*args), expected)


def test_a_number_in_an_equinox_module_is_a_constant():
    class Scale(eqx.Module):
        factor: float

    fast = accelerate(lambda held, rate: [isinstance(n, float) for n in (held[0].factor, rate)])
    assert fast([Scale(jnp.asarray(2.0))], 0.5) == [False, False]
    assert fast([Scale(2.0)], 0.5) == [True, False]


def test_a_bound_linen_module():
    class Network(nn.Module):
        def setup(self):
            self.block = LinenBlock()

        def __call__(self, x):
            return self.block(x)

    variables = variables_of(Network(), X)
    assert_close(accelerate(Network().bind(variables))(X), Network().apply(variables, X))


def test_flax_hook():
    hook = pallas_conv.conv_general_dilated
    variables = variables_of(nn.Conv(8, (3, 3)), X)
    ours = nn.Conv(8, (3, 3), conv_general_dilated=hook).apply
    assert passes(ours, variables, X) == ["y"]
    assert_close(ours(variables, X), nn.Conv(8, (3, 3)).apply(variables, X))


def test_a_linen_layer_on_a_kernel():
    conv, norm = nn.Conv(8, (1, 2), dtype=jnp.bfloat16), nn.BatchNorm(True, dtype=jnp.bfloat16)
    model, x = nn.Sequential([conv, norm, nn.relu6]), X[:1].astype(jnp.bfloat16)
    variables = jax.tree.map(np.abs, variables_of(model, x))
    fast = accelerate(model.apply, interpret=True)
    [plan] = explain(fast, variables, x)
    assert plan.algorithm != "xla"
    assert plan._fused == "bias, batch norm, clipped relu"
    results = (np.float32(f(variables, x)) for f in (fast, model.apply))
    np.testing.assert_allclose(*results, atol=6 * 2**-7)
