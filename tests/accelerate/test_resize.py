"""Nearest upsampling before a layer, however it is spelled, becomes part of all three passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, count, plans_of, with_gradients
from jax import lax
from small_layers import NCHW, NHWC, W_FIRST, X_FIRST, B, W, X, conv, normal

from pallas_conv import accelerate

pytestmark = pytest.mark.usefixtures("exact_float32")


def resized(x, rows=2, columns=3):
    images, height, width, channels = x.shape
    return jax.image.resize(x, (images, rows * height, columns * width, channels), "nearest")


def broadcast(x):
    spread = jnp.broadcast_to(x[:, :, None, :, None], (2, 6, 2, 5, 3, 8))
    return spread.reshape(2, 12, 15, 8)


SPELLINGS = {
    "resize": resized,
    "repeat": lambda x: x.repeat(2, 1).repeat(3, 2),
    "broadcast": broadcast,
    "einops": lambda x: jnp.tile(x[:, :, None, :, None], (2, 1, 3, 1)).reshape(2, 12, 15, 8),
    "indices": lambda x: x[:, np.arange(12) // 2][:, :, np.arange(15) // 3],
    "keras": lambda x: pytest.importorskip("keras").layers.UpSampling2D((2, 3))(x),
    "of_each_image": jax.vmap(lambda x: jax.image.resize(x, (12, 15, 8), "nearest")),
}


def factors_of(fn, *args):
    """Each pass of each layer, with its upsampling."""
    problems = [plan._problem for plan in plans_of(fn, *args)]
    return sorted((p.computes, *(axis.upsampling for axis in p.axes)) for p in problems)


def assert_folds(fn, *args, factors=(2, 3), layers=1):
    expected = sorted([(computes, *factors) for computes in ("y", "dx", "dw")] * layers)
    for step in (accelerate(with_gradients(fn)), with_gradients(accelerate(fn))):
        assert factors_of(step, *args) == expected
        assert count("gather", step, *args) == count("scatter-add", step, *args) == 0


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_folds_into_every_pass(name):
    def fn(x, w):
        return conv(SPELLINGS[name](x), w)

    assert_folds(fn, X, W)
    assert_same(fn, X, W, orders=["outside"])


def test_between_channels_first_layers():
    def fn(x, w, b):
        y = jax.image.resize(jnp.tanh(x + b[:, None, None]), (2, 8, 12, 5), "nearest")
        return jax.nn.silu(conv(y, w, layout=NCHW) + b[:, None, None])

    assert_folds(fn, X_FIRST, W_FIRST, B, factors=(2, 1))
    assert_same(fn, X_FIRST, W_FIRST, B)


def test_through_a_cast_and_for_two_layers():
    def fn(x, w):
        y, w = resized(x).astype(jnp.bfloat16), w.astype(jnp.bfloat16)
        return conv(y, w) + conv(y, w[:1, :1])

    assert_folds(fn, X, W, layers=2)
    x, w, dy = (np.sign(array) for array in (X, W, normal(2, 12, 15, 8)))

    def step(x, w):
        y, pull_back = jax.vjp(fn, x, w)
        return y, pull_back(dy.astype(y.dtype))

    jax.tree.map(np.testing.assert_array_equal, accelerate(step)(x, w), jax.jit(step)(x, w))


def zero_sum_layer():
    """Any error in the sum of its taps lets the image's large mean through."""
    w = normal(3, 3, 16, 16)
    return jnp.bfloat16(100 + normal(1, 4, 4, 16)), w - w.mean((0, 1))


def upsampled(x, w):
    return conv(resized(x, 2, 2), w.astype(x.dtype), "VALID")


@pytest.mark.parametrize(
    ("dtype", "weights", "taps", "folds"),
    [
        (jnp.bfloat16, [jnp.float32], 3, True),
        (jnp.bfloat16, [jnp.bfloat16], 1, True),  # no taps are added
        (jnp.bfloat16, [jnp.bfloat16], 3, False),
        (jnp.bfloat16, [jnp.bfloat16, jnp.float32], 3, False),
        (jnp.float32, [jnp.bfloat16], 3, False),  # TF32 holds the taps, but not their sums
        (jnp.float16, [jnp.float32], 3, False),  # the sums could overflow
    ],
)
def test_it_folds_only_where_that_adds_no_rounding(dtype, weights, taps, folds):
    def fn(x, w):
        return upsampled(x, w.astype(weights[-1]))

    args = X.astype(dtype), W[:taps, :taps].astype(weights[0])
    factor = 2 if folds else 1
    expected = [("dw", 2, 2), ("dx", factor, factor), ("y", factor, factor)]
    assert factors_of(accelerate(with_gradients(fn)), *args) == expected
    fast = accelerate(with_gradients(fn), fast_math=True)
    assert {each[1:] for each in factors_of(fast, *args)} == {(2, 2)}


def test_weights_whose_rounding_is_read_do_not_fold():
    def fn(x, w):
        high = w.astype(jnp.bfloat16)
        return upsampled(x, high), w - high

    assert factors_of(accelerate(fn), *zero_sum_layer()) == [("y", 1, 1)]


@pytest.mark.parametrize("weights", [jnp.bfloat16, jnp.float32])
def test_a_zero_sum_filter_passes_no_more_of_the_mean_than_under_jit(weights):
    def error(fn):
        return np.linalg.norm(np.float32(fn(x, w)) - upsampled(np.float32(x), np.float32(w)))

    x, w = zero_sum_layer()
    w = w.astype(weights)
    ours = accelerate(upsampled, interpret=True)
    assert plans_of(ours, x, w)[0].algorithm != "xla"
    assert error(ours) < 1.5 * error(lambda x, w: upsampled(x, w.astype(jnp.bfloat16)))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["inside", "outside"])
def test_float32_weights_are_rounded_once_in_every_pass(order):
    """The two taps cancel if they are rounded to bfloat16 before they are added."""

    def fn(x, w):
        return upsampled(jax.nn.relu(x), w)

    x = jnp.zeros((1, 3, 3, 16), jnp.bfloat16).at[0, 1, 1, 0].set(1)
    w = jnp.zeros((2, 2, 16, 16)).at[0, :, 0, 0].set(jnp.array([1 + 2**-9, -1]))
    dy = jnp.zeros((1, 5, 5, 16), jnp.bfloat16).at[0, 2, 2, 0].set(1)

    def step(fn, x, w):
        y, pull_back = jax.vjp(fn, x, w)
        return y, *pull_back(dy)

    if order == "inside":
        y, dx, dw = step(accelerate(fn, interpret=True), x, w)
    else:
        y, dx, dw = accelerate(functools.partial(step, fn), interpret=True)(x, w)
    assert y[0, 2, 2, 0] == dx[0, 1, 1, 0] == 2**-9
    np.testing.assert_array_equal(dw, step(fn, x, w)[2], strict=True)


def test_a_second_derivative_folds_into_no_16_bit_cotangent():
    def penalty(x, w):
        return jnp.square(accelerate(jax.grad(lambda w: upsampled(x, w).sum()))(w)).sum()

    x, w = zero_sum_layer()
    plans = plans_of(jax.grad(penalty), x, w.astype(jnp.bfloat16))
    assert [plan.reason for plan in plans if plan._problem.computes == "dx"] == ["it was asked for"]


def test_under_vmap():
    fn = jax.vmap(lambda x, w: conv(resized(x), w), (0, None))
    assert_folds(fn, normal(3, *X.shape), W)
    assert_same(fn, normal(3, *X.shape), W, orders=["outside"])


def test_an_activation_after_the_upsampling_joins_the_layer_before_it():
    def fn(x, w, b):
        return conv(jax.nn.relu(resized(conv(x, w)) + b), w)

    first, second = plans_of(accelerate(fn), X, W, B)
    assert first._fused == "bias, relu"
    assert second._problem.is_upsampled
    assert_same(fn, X, W, B, orders=["outside"])


def test_a_dx_that_is_read_twice_runs_once():
    def fn(x, w):
        dx = jax.vjp(functools.partial(conv, w=w), x)[1](x)[0]
        return dx, dx.reshape(2, 3, 2, 5, 8).sum(2)

    assert factors_of(accelerate(fn), X, W) == [("dx", 1, 1)]
    assert_close(accelerate(fn)(X, W), fn(X, W))


def dilated(x, w):
    options = {"rhs_dilation": (3, 4), "dimension_numbers": NHWC}
    return lax.conv_general_dilated(resized(x), w, (1, 1), "SAME", **options)


OTHERS = {
    "tiled": lambda x, w: conv(jnp.tile(x, (1, 2, 1, 1)), w),
    "tiled_beside_a_new_axis": lambda x, w: conv(
        jnp.tile(x[:, :, None], (1, 2, 2, 1, 1)).reshape(2, 24, 5, 8), w
    ),
    "by_a_fraction": lambda x, w: conv(jax.image.resize(x, (2, 15, 5, 8), "nearest"), w),
    "other_indices": lambda x, w: conv(x[:, np.arange(12) % 6], w),
    "of_channels": lambda x, w: conv(x[..., :4].repeat(2, 3), w),
    "with_a_residual": lambda x, w: conv(resized(conv(x, w)) * normal(2, 12, 15, 8), w),
    "joined": lambda x, w: conv(jnp.concatenate([resized(conv(x, w))[..., :4]] * 2, -1), w),
    "dilated": dilated,  # which no kernel would take
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_does_not_fold_is_still_right(name):
    step = with_gradients(OTHERS[name])
    assert {factors[1:] for factors in factors_of(accelerate(step), X, W)} == {(1, 1)}
    assert_close(accelerate(step)(X, W), jax.jit(step)(X, W))


def test_zeros_from_before_the_upsampling_are_repeated_too():
    def fn(x, w):
        return conv(resized(jnp.pad(x, ((0, 0), (1, 1), (1, 0), (0, 0)))), w)

    assert_close(accelerate(fn)(X, W), jax.jit(fn)(X, W))
