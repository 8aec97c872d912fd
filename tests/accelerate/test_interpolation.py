"""Bilinear and bicubic upsampling by whole factors run as one depthwise layer."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, count, plans_of, with_gradients
from jax import lax
from small_layers import NCHW, W_FIRST, W, conv, normal

from pallas_conv import accelerate

pytestmark = pytest.mark.usefixtures("exact_float32")

X = normal(2, 9, 12, 8)


def resized(x, *factors, method="bilinear"):
    return jax.image.resize(x, np.multiply(x.shape, factors).tolist(), method)


def resizes(fn, *args):
    """Returns the pass and the factors of each resize."""
    problems = [plan._problem for plan in plans_of(fn, *args) if plan._call.origin == "resize"]
    return [(p.computes, *(axis.lhs_dilation for axis in p.axes)) for p in problems]


@pytest.mark.parametrize(
    "method, rows, columns",
    [("bilinear", 2, 2), ("bilinear", 3, 4), ("linear", 1, 2), ("cubic", 1, 2)],
)
def test_both_passes_are_right_at_the_edges(method, rows, columns):
    def fn(x, w):
        return conv(resized(jnp.tanh(conv(x, w)), 1, rows, columns, 1, method=method), w)

    for step in (accelerate(with_gradients(fn)), with_gradients(accelerate(fn))):
        assert resizes(step, X, W) == [("y", rows, columns), ("dx", rows, columns)]
        assert count("dot_general", step, X, W) == 0
    assert_same(fn, X, W, orders=["outside", "inside"] if rows == 2 else ["outside"])


def test_channels_first_and_one_image_at_a_time():
    @jax.vmap
    def fn(x):
        return resized(conv(x[None], W_FIRST, layout=NCHW)[0], 1, 2, 3)

    x = X.transpose(0, 3, 1, 2)
    assert resizes(accelerate(fn), x) == [("y", 2, 3)]
    assert_close(accelerate(fn)(x), jax.jit(fn)(x))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_kernel_takes_the_work_around_it(dtype, never_xla):
    def fn(x, w, skip):
        y = conv(x, w)
        return resized(y * y.max(), 1, 2, 2, 1) + skip

    rng = np.random.default_rng(0)  # such that no sum is rounded
    x, skip = (16 * harness.integers(rng, s, dtype, 1) for s in (X.shape, (2, 18, 24, 8)))
    args = x, jnp.eye(8, dtype=dtype)[None, None] / 16, skip / 16
    ours = accelerate(fn, interpret=not harness.ON_GPU)
    _, plan = plans_of(ours, *args)
    assert (plan.algorithm, plan._prologue, plan._fused) == ("direct", "scale", "scale, residual")
    assert_close(*(np.asarray(f(*args), np.float32) for f in (ours, jax.jit(fn))))


def test_an_infinity_reaches_only_its_neighbours():
    x = X.copy()
    x[0, 0, 0] = np.inf
    y = accelerate(lambda x: resized(conv(x, W[:1, :1]), 1, 2, 2, 1))(x)
    assert np.isfinite(y[:, 4:]).all() and not np.isfinite(y[0, :3, :3]).any()


def by_matrix(y, row, column, weight):
    """Doubles the rows by linear interpolation's matrix, with one weight changed."""
    places = (np.arange(18) + 0.5) / 2 - 0.5
    matrix = np.maximum(0, 1 - abs(places.clip(0, 8) - np.arange(9)[:, None]), dtype=np.float32)
    matrix[row, column] = weight
    return jnp.einsum("nhwc,hk->nkwc", y, matrix)


def test_a_matrix_that_the_program_holds():
    assert resizes(accelerate(lambda x: by_matrix(conv(x, W), 6, 12, 0.75)), X) == [("y", 2, 1)]


def test_a_matrix_that_is_computed_in_16_bits_stays_a_product():
    def fn(x):  # bfloat16 cannot hold the later places, so these rows have other weights
        places = lax.max(lax.min(lax.iota(jnp.bfloat16, 400) / 2 - 0.25, last), 0 * last)
        matrix = jnp.maximum(0, 1 - abs(places - lax.iota(jnp.bfloat16, 200)[:, None]))
        return jnp.einsum("nhwc,wk->nhkc", conv(x, W), matrix.astype(x.dtype))

    x, last = normal(1, 2, 200, 8), jnp.bfloat16(199)
    assert not resizes(accelerate(fn), x)
    assert_close(accelerate(fn)(x), jax.jit(fn)(x))


def test_float32_pixels_are_never_rounded_to_tf32():
    step = accelerate(with_gradients(lambda x: resized(conv(x, W), 1, 2, 2, 1)))
    with jax.default_matmul_precision(None):
        plans = [plan for plan in plans_of(step, X) if plan._call.origin == "resize"]
    assert [plan._problem.exact_float32 for plan in plans] == [True, True]


NEAR_MISSES = {
    "fraction": lambda y: jax.image.resize(y, (2, 14, 12, 8), "bilinear"),
    "smaller": lambda y: jax.image.resize(y, (2, 3, 12, 8), "bilinear"),
    "channels": lambda y: resized(y, 1, 1, 1, 2),
    "other_scale": lambda y: jax.image.scale_and_translate(
        y, (2, 18, 12, 8), (1,), np.float32([2.001]), np.float32([0]), "linear"
    ),
    "traced_scale": lambda y: jax.image.scale_and_translate(
        y, (2, 18, 12, 8), (1,), 2 + 0 * y[0, 0, 0, :1], np.float32([0]), "linear"
    ),
    "one_weight": lambda y: by_matrix(y, 6, 12, 0.7501),
    "far_weight": lambda y: by_matrix(y, 0, 17, 1e-4),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_matrices_stay_products(name):
    def fn(x):
        return NEAR_MISSES[name](conv(x, W))

    assert not resizes(accelerate(fn), X)
    assert_close(accelerate(fn)(X), jax.jit(fn)(X))
