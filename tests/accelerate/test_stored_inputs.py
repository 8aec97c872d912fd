"""The first layer to read a value computes it in its prologue, and stores it for the others."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, plans_of, with_gradients
from graphs import after
from jax import lax
from small_layers import NHWC, W, X, conv, normal

from pallas_conv import accelerate
from pallas_conv._src.accelerate import fusion

pytestmark = pytest.mark.usefixtures("exact_float32")


def norm(y):
    return (y - y.mean((0, 1, 2))) * lax.rsqrt(jnp.square(y).mean((0, 1, 2)))


def blocks(x, w):
    for _ in range(2):
        x = jax.nn.relu(norm(conv(jnp.sin(conv(x, w)), w)) + x)
    return conv(x, w)


def stored(fn, *args):
    return [p._problem.computes for p in plans_of(fn, *args) if p._call.stores_input]


def passes_on_xla(fn, *args):
    """Returns the names of the full-size nodes that are no launch."""
    nodes = after(fusion.fuse, fn, *args).nodes
    left = (node for node in nodes if "pallas_conv" not in (node.name, *node.nested_names))
    return [n.name for n in left if n.is_elementwise and n.output.shape == X.shape]


def test_a_residual_stream_needs_no_pass():
    assert stored(accelerate(blocks), X, W) == ["y"]
    assert passes_on_xla(blocks, X, W) == []
    assert_same(blocks, X, W)


def test_nor_does_its_gradient():
    def step(x, w, dy):
        return jax.vjp(lambda w: blocks(conv(x, w), w), w)[1](dy)

    assert stored(accelerate(step), X, W, X).count("dx") == 2
    assert passes_on_xla(step, X, W, X) == []


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_kernel_stores_what_it_multiplies(dtype, never_xla):
    harness.needs_hopper()

    def fn(y, skip, scale, w):
        x = jax.nn.relu(y * scale + skip)
        return jnp.cumsum(x, 1), conv(x, w)

    rng = np.random.default_rng(0)
    shapes = (2, 8, 16, 64), (2, 8, 16, 64), (64,), (1, 1, 64, 64)
    args = [harness.integers(rng, shape, dtype, 1) for shape in shapes]
    ours = accelerate(fn, interpret=not harness.ON_GPU)
    [plan] = plans_of(ours, *args)
    assert plan._cells["prologue"] == "scale, residual, relu, stored"
    jax.tree.map(np.testing.assert_array_equal, ours(*args), jax.jit(fn)(*args))


def strided(x, w):
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=NHWC)


def printed_first(x, w):
    jax.debug.callback(lambda _: None, x, ordered=True)
    return conv(x, w)


NOT_STORED = {
    "own_residual": lambda x, w: x + conv(x, w),
    "own_weights": lambda x, w: conv(x, w * x[0, 0, 0, 0]),
    "own_scale": lambda x, w: x[0, 0, 0] * conv(x, w),
    "strided": lambda x, w: (x, strided(x, w)),
    "summed": lambda x, w: (x.sum((0, 1, 2)), conv(x, w)),
    "effect": printed_first,
}


@pytest.mark.parametrize("name", NOT_STORED)
def test_near_misses(name):
    def fn(x, skip, w):
        return NOT_STORED[name](jnp.tanh(x + skip), w)

    args = X, normal(*X.shape) / 2, W
    assert not stored(accelerate(fn), *args)
    assert_close(accelerate(fn)(*args), jax.jit(fn)(*args))


def summed_with_another_layer(x, y, w):
    joined, other = conv(y, w) + x, conv(y, -w)
    return (joined * other).sum((0, 1, 2)), joined, other


def added_to_a_gradient(x, y, w):
    dx, dw = jax.vjp(conv, y, w)[1](jnp.sin(y * y))
    return dx + x, dw


EARLIER_LAUNCHES = {
    "sum": summed_with_another_layer,
    "residual": added_to_a_gradient,
    "barrier": lambda x, y, w: jax.vjp(conv, x, w)[1](y),
}


@pytest.mark.parametrize("name", EARLIER_LAUNCHES)
def test_no_layer_runs_twice_if_an_earlier_launch_needs_the_input(name):
    def fn(x, y, w):
        x = jnp.tanh(x + y)
        return EARLIER_LAUNCHES[name](x, y, w), x, conv(x, 2 * w)

    args = X, normal(1, *X.shape)[0], W
    assert len(plans_of(accelerate(fn), *args)) == 3
    assert_close(accelerate(fn)(*args), jax.jit(fn)(*args))


def test_under_vmap_and_with_the_input_unused():
    def fn(x, w):
        return (y := jnp.tanh(x + 1)), conv(y, w)

    xs, ws = normal(3, *X.shape), normal(3, *W.shape)
    assert stored(jax.vmap(accelerate(fn), (0, None)), xs, W) == ["y"]
    assert not stored(lambda x: accelerate(fn)(x, W)[1], X)
    for axes, args in {(0, None): (xs, W), (None, 0): (X, ws), (0, 0): (xs, ws)}.items():
        assert_close(*(jax.jit(jax.vmap(f, axes))(*args) for f in (accelerate(fn), fn)))
    assert_close(*(jax.jit(with_gradients(f))(X, W) for f in (accelerate(fn), fn)))
