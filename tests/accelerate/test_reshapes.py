"""Whatever reshapes a model has, the work around a layer reaches fusion in the layer's shape."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, fused, with_gradients
from graphs import laid_out
from jax import lax
from norms import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    keras_norm,
)
from small_layers import NCHW, W_FIRST, X_FIRST, B, W, X, conv, layer, normal

from pallas_conv import accelerate
from pallas_conv._src.accelerate.layout.view import View

pytestmark = pytest.mark.usefixtures("exact_float32")


def obstacles(graph, shape):
    """What is done to large arrays, but for what a kernel on images of this shape can do."""
    found = []
    for node in graph.nodes:
        values = (*node.inputs, *node.outputs)
        large = {value.shape for value in values if value.size > shape[0] * shape[-1]}
        if node.is_layer or not large or values[0].size == W.size:
            continue
        is_sum = node.name == "reduce_sum" and node.params["axes"] in ((1, 2), (0, 1, 2))
        is_fusable = is_sum or node.is_elementwise or node.name == "broadcast_in_dim"
        if large != {shape} or not is_fusable:
            found.append(node.name)
    return found


@pytest.mark.parametrize("name", [*CHANNELS_LAST, *CHANNELS_FIRST])
def test_a_norm_between_layers_has_their_shape_in_both_directions(name):
    is_first = name in CHANNELS_FIRST
    norm = (CHANNELS_LAST | CHANNELS_FIRST)[name]
    convolve = functools.partial(conv, layout=NCHW) if is_first else conv
    args = (X_FIRST, W_FIRST, B) if is_first else (X, W, B)

    @with_gradients
    def step(x, w, b):
        return convolve(jax.nn.silu(norm(convolve(x, w), b)).astype(x.dtype), w)

    for dtype in (jnp.float32, jnp.bfloat16):
        found = obstacles(laid_out(step, *(array.astype(dtype) for array in args)), X.shape)
        assert found == (["transpose"] * 3 if is_first else [])  # `x`, the result and `dx`
    assert_close(accelerate(step)(*args), jax.jit(step)(*args))


def test_a_norm_of_an_argument_takes_the_shape_of_the_layer_after_it():
    def fn(x, w, b):
        return conv(keras_norm(x, b), w)

    assert obstacles(laid_out(fn, X, W, B), X.shape) == []
    assert_same(fn, X, W, B)


def test_reshapes_far_from_any_layer_stay_as_they_are():
    graph = laid_out(lambda x, w, b: (conv(x, w), keras_norm(x, b)), X, W, B)
    assert (1, 2, 4) in [node.params.get("axes") for node in graph.nodes]


def test_a_16_bit_sum_over_a_group_is_rounded_once():
    def total(x, w):
        return lax.reduce_sum(conv(x, w).reshape(1, 4, 1, 2), (1, 3))

    x = np.full((1, 2, 2, 2), [30000, -30000], np.float16)
    with jax.default_device(jax.devices("cpu")[0]):  # on a GPU lax's own sum overflows
        assert accelerate(total)(x, np.eye(2, dtype=x.dtype)[None, None]) == 0


def test_vmap_of_a_function_that_takes_a_batch_fuses():
    def network(x, w, b):
        y = layer(x, w, b)
        y = nn.avg_pool(jnp.concatenate([y[..., :3], y[..., 3:] * 2], -1), (2, 1), (2, 1))
        y = jax.nn.softplus(conv(jnp.pad(y, ((0, 0), (1, 1), (1, 1), (0, 0))), w, "VALID") + y)
        return conv(CHANNELS_LAST["flax"](y, b), w)

    fn, args = jax.vmap(network, (0, None, None)), (normal(3, *X.shape), W, B)
    assert fused(jax.vmap(layer, (0, None, None)), *args) == ["bias, relu"]
    graph = laid_out(fn, *args)
    large = [node for node in graph.nodes if node.output.size > 6 * 8]
    assert [node.output for node in large if node.output.ndim != 4] == graph.outputs
    assert "pad" not in [node.name for node in large]
    assert_same(fn, *args)


def test_an_activation_after_a_pixel_shuffle_is_fused_but_a_residual_is_not():
    def shuffled(x, w):
        return conv(x, w).reshape(2, 6, 5, 2, 2, 2).swapaxes(2, 3).reshape(2, 12, 10, 2)

    def fn(x, w, b, skip):
        return jnp.tanh(shuffled(x, w) + b[:2]) + skip

    args = X, W, B, normal(2, 12, 10, 2)
    assert fused(fn, *args) == ["bias, tanh"]
    assert_same(fn, *args)


def random_shape(rng, size):
    shape = [1] * rng.integers(1, 5)
    for prime in (2, 3):
        while size % prime == 0:
            shape[rng.integers(len(shape))] *= prime
            size //= prime
    return shape


def test_random_views_equal_numpys(monkeypatch):
    def broadcast(array, shape, axes):
        units = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        assert list(axes) == sorted(axes)
        return np.broadcast_to(array.reshape(units), shape)

    monkeypatch.setattr(lax, "reshape", np.reshape)  # so that nothing is compiled
    monkeypatch.setattr(lax, "transpose", np.transpose)
    monkeypatch.setattr(lax, "broadcast_in_dim", broadcast)
    rng = np.random.default_rng(0)
    for _ in range(500):
        value = np.arange(72).reshape(random_shape(rng, 72))
        view = View.of(value)
        for step in rng.integers(3, size=5):
            if step == 0:
                order = rng.permutation(value.ndim)
                value, view = value.transpose(order), view.transposed(order)
            elif step == 1:
                value = value.reshape(random_shape(rng, value.size))
                view = view.reshaped(value.shape) or View.of(value)
            else:
                axis, places = rng.integers(value.ndim + 1), range(value.ndim)
                value = np.stack([value, value], axis)
                view = view.moved({i: i + int(i >= axis) for i in places}, value.shape)
        np.testing.assert_array_equal(view.value(), value, strict=True)

        other = View.of(value.reshape(random_shape(rng, value.size))).reshaped(value.shape)
        if other:
            np.testing.assert_array_equal(view.arranged(other.axes), other.array, strict=True)
