"""Unmodified Flax NNX models, whose state lives in the model."""

import functools

import jax.numpy as jnp
import pytest
from test_accelerate import (
    X,
    assert_close,
    exact_float32,  # noqa: F401
    normal,
    passes,
    plans_of,
)

from pallas_conv import accelerate, conv_general_dilated

# NNX uses private parts of jax, so it can lag behind the newest. CI runs these on the oldest too.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class NnxBlock(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        ours = {"rngs": rngs, "kernel_init": lambda _, shape, dtype: jnp.asarray(normal(*shape))}
        self.conv = nnx.Conv(8, 8, (3, 3), **ours)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.same_norm = self.norm
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.up = nnx.ConvTranspose(8, 4, (2, 2), (2, 2), **ours)

    def __call__(self, x):
        return self.up(self.dropout(self.same_norm(nnx.relu(self.norm(self.conv(x)) + x))))


@pytest.mark.parametrize("form", ["model", "method", "argument"])
def test_nnx_state_is_updated_in_place(form):
    model, twin = NnxBlock(), NnxBlock()
    fast = {
        "model": accelerate(model),
        "method": accelerate(model.__call__),
        "argument": functools.partial(accelerate(lambda model, x: model(x)), model),
    }[form]
    for _ in range(2):
        assert_close(fast(X), twin(X))
    assert_close(*(nnx.state(each, nnx.BatchStat) for each in (model, twin)))


def test_nnx_sees_new_weights_and_modes_and_differentiates():
    model = NnxBlock()
    fast = accelerate(model)
    assert [plan._fused for plan in plans_of(fast, X)] == ["bias, 2 sums over the pixels", "bias"]
    model.eval()
    assert plans_of(fast, X)[0]._fused == "bias, batch norm, residual, relu, batch norm"
    fast(X)
    model.up.bias[...] += 1
    assert_close(fast(X), model(X))

    def loss(model):
        return jnp.square(model(X)).sum()

    expected = nnx.jit(nnx.grad(loss))(model)
    assert_close(nnx.jit(nnx.grad(accelerate(loss)))(model), expected)
    assert_close(accelerate(nnx.grad(loss))(model), expected)


def test_nnx_hook():
    layer = NnxBlock().conv
    expected = layer(X)
    layer.conv_general_dilated = conv_general_dilated
    assert passes(layer, X) == ["y"]
    assert_close(layer(X), expected)
