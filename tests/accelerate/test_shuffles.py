"""A pixel shuffle, or its inverse, is folded into the weights of the layer beside it."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, plans_of, with_gradients
from graphs import laid_out
from jax import lax
from small_layers import NCHW, NHWC, W, conv, normal

from pallas_conv import accelerate

pytestmark = pytest.mark.usefixtures("exact_float32")

X, WIDE, BIAS, NARROW = (
    normal(2, 4, 6, 8),
    normal(3, 2, 8, 384) / 8,
    normal(384),
    normal(1, 1, 64, 8),
)


def as_pytorch(y):
    return y.reshape(2, 4, 6, -1, 2, 3).transpose(0, 1, 4, 2, 5, 3).reshape(2, 8, 18, -1)


def as_tensorflow(y):
    return y.reshape(2, 4, 6, 2, 3, -1).swapaxes(2, 3).reshape(2, 8, 18, -1)


def unshuffled(x):
    return x.reshape(2, 2, 2, 2, 3, 8).transpose(0, 1, 3, 5, 2, 4).reshape(2, 2, 2, 48)


def spacings(name, fn, *args):
    problems = (plan._problem for plan in plans_of(fn, *args))
    return sorted((p.computes, *(getattr(axis, name) for axis in p.axes)) for p in problems)


def moves_an_image(fn, *args):
    transposes = (node for node in laid_out(fn, *args).nodes if node.name == "transpose")
    return any(node.output.shape[0] == 2 and node.output.ndim > 4 for node in transposes)


@pytest.mark.parametrize("shuffle", [as_pytorch, as_tensorflow])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_layer_stores_its_result_shuffled(shuffle, has_bias):
    def fn(x, w, b, v):
        y = conv(x, w) + b if has_bias else conv(x, w)
        return conv(jnp.tanh(shuffle(y)), v)

    args = X, WIDE, BIAS, NARROW
    first, _ = plans_of(accelerate(fn), *args)
    assert first._fused == ("bias, tanh" if has_bias else "tanh")
    assert not moves_an_image(with_gradients(fn), *args)
    found = spacings("lhs_dilation", accelerate(with_gradients(fn)), *args)
    assert {(computes, rows) for computes, rows, _ in found} >= {("y", 2), ("dx", 2), ("dw", 2)}
    assert_same(fn, *args, orders=["outside", "inside"] if shuffle is as_pytorch else ["outside"])


@pytest.mark.parametrize("padding", ["SAME", "VALID", ((2, -1), (0, 3))])
def test_a_layer_reads_its_input_unshuffled(padding):
    def fn(x, w, v):
        return conv(unshuffled(jax.nn.relu(conv(x, w))), v, padding)

    args = X, W, normal(2, 2, 48, 8) / 8
    found = spacings("stride", accelerate(with_gradients(fn)), *args)
    assert set(found) >= {("y", 2, 3), ("dx", 2, 3), ("dw", 2, 3)}
    assert_same(fn, *args, orders=["outside"])


def test_channels_first_with_a_residual_after_it(never_xla):
    def fn(x, w, b, skip):
        y = conv(x, w, "VALID", NCHW) + b[:, None, None]
        y = y.reshape(2, 64, 2, 3, 2, 5).transpose(0, 1, 4, 2, 5, 3).reshape(2, 64, 4, 15)
        return y + skip

    args = X.transpose(0, 3, 1, 2), WIDE.transpose(3, 2, 0, 1), BIAS, normal(2, 64, 4, 15)
    ours = accelerate(fn, interpret=not harness.ON_GPU)
    [plan] = plans_of(ours, *args)
    assert plan._problem.axes[0].lhs_dilation == 2
    assert_close(ours(*args), jax.jit(fn)(*args))


def spaced(x, w, **spacing):
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": NHWC}
    return lax.conv_general_dilated(x, w, **options | spacing)


NEAR_MISSES = {
    "few_features": lambda x: as_pytorch(conv(x, WIDE[..., :18])),
    "read_twice": lambda x: (as_pytorch(y := conv(x, WIDE)), y),
    "residual_first": lambda x: as_pytorch(conv(x, WIDE) + normal(2, 4, 6, 384)),
    "dilated": lambda x: as_pytorch(spaced(x, WIDE, rhs_dilation=(2, 1))),
    "strided": lambda x: as_pytorch(
        spaced(np.repeat(X, 2, 1) * x[0, 0], WIDE, window_strides=(2, 1))
    ),
    "grouped": lambda x: as_pytorch(spaced(x, WIDE[:, :, :4], feature_group_count=2)),
    "tiled": lambda x: (
        conv(x, WIDE).reshape(2, 4, 6, 2, -1).transpose(0, 3, 1, 2, 4).reshape(2, 8, 6, -1)
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_to_xla(name):
    fn = NEAR_MISSES[name]
    assert spacings("lhs_dilation", accelerate(fn), X) == [("y", 1, 1)]
    assert_close(accelerate(fn)(X), jax.jit(fn)(X))
