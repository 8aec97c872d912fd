"""Sums over the pixels reach fusion in a form that kernels can make, and keep their values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, fused, plans_of, with_gradients
from graphs import before
from norms import CHANNELS_LAST, equinox_norm
from small_layers import NCHW, W_FIRST, X_FIRST, B, W, X, conv, normal

import pallas_conv
from pallas_conv import accelerate
from pallas_conv._src.accelerate import fusion
from pallas_conv._src.accelerate.graph import MOMENTS
from pallas_conv._src.accelerate.reductions.pixels import pixel_sums

pytestmark = pytest.mark.usefixtures("exact_float32")


def sums_of(fn, *args, fast_math=False):
    """For each sum or set of moments: its channels, and whether it waits for another."""
    graph = before(fusion.fuse, fn, *args, fast_math=fast_math)
    sums, waiting = {each.node for each in pixel_sums(graph)}, set()
    for node in graph.nodes:
        is_sum, waits = node in sums or node.name == MOMENTS, not waiting.isdisjoint(node.inputs)
        if node.is_layer:
            waiting = set()
        elif is_sum or waits:
            waiting.update(node.outputs)
        if is_sum:
            yield node.inputs[0].shape[-1], waits


def bfloat16(*arrays):
    return [jnp.asarray(array, jnp.bfloat16) for array in arrays]


def relative_error(result, expected):
    return np.linalg.norm(np.float64(result) - np.float64(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["flax", "flax_instance", "haiku", "keras", "equinox"])
def test_a_norm_and_a_bias_train_on_a_few_sums_that_wait_for_nothing(name):
    is_first = name == "equinox"
    norm = equinox_norm if is_first else CHANNELS_LAST[name]
    convolve = functools.partial(conv, layout=NCHW) if is_first else conv
    args = (X_FIRST, W_FIRST, B) if is_first else (X, W, B)

    @with_gradients
    def step(x, w, b):
        y = convolve(x, w) + (b[:, None, None] if is_first else b)
        return convolve(norm(y, b).astype(x.dtype), w)

    # These two sum a scaled gradient but not the bare one, so the factor stays inside.
    count = 5 if name in ("haiku", "equinox") else 4
    assert list(sums_of(step, *bfloat16(*args))) == [(8, False)] * count
    assert_close(accelerate(step)(*args), jax.jit(step)(*args))


def test_no_bias_of_a_deep_residual_stream_waits_for_a_sum():
    @with_gradients
    def step(x, w, b):
        x = conv(x, w) + b
        for _ in range(10):
            x += conv(jax.nn.relu(CHANNELS_LAST["flax"](x, b)), w / 8) + b
        return x

    assert not any(waits for _, waits in sums_of(step, X, W, B))
    assert_close(accelerate(step)(X, W, B), jax.jit(step)(X, W, B))


def variance(y, axes):
    return y.astype(jnp.float32).reshape(*y.shape[:-1], 2, 4).var(axes)


@pytest.mark.parametrize("axes", [(1, 2), (1, 2, 4), (0, 1, 2), (0, 1, 2, 4)])
@pytest.mark.parametrize(
    ("dtype", "fast_math"), [(jnp.bfloat16, False), (jnp.float16, False), (jnp.bfloat16, True)]
)
def test_a_variance_of_16_bit_values_takes_one_pass(axes, dtype, fast_math):
    def fn(x, w):
        return variance(conv(x, w), axes)

    args = jnp.asarray(np.sign(X) + 1, dtype), jnp.asarray(np.sign(W), dtype)  # an exact layer
    assert list(sums_of(fn, *args, fast_math=fast_math)) == [(8, False)] * 2
    [plan] = plans_of(fast := accelerate(fn, fast_math=fast_math), *args)
    assert plan._fused.startswith("2 sums" if fast_math else "1 sum and a variance")
    assert_close(fast(*args), jax.jit(fn)(*args))


def test_a_variance_of_float32_keeps_both_passes():
    assert list(sums_of(lambda x, w: variance(conv(x, w), (1, 2)), X, W)) == [(8, False), (8, True)]


def test_the_variance_of_a_concatenation_is_made_by_each_parts_layer():
    def fn(x, w):
        return variance(jnp.concatenate([conv(x, w[..., :3]), conv(x, -w[..., 3:])], -1), (1, 2, 4))

    args = bfloat16(np.sign(X) + 1, np.sign(W))
    assert fused(fn, *args) == ["1 sum and a variance over each image"] * 2
    assert_close(accelerate(fn)(*args), jax.jit(fn)(*args))


def instance_norm(y):
    y = y.astype(jnp.float32)
    return (y - y.mean((1, 2), keepdims=True)) / (y.var((1, 2), keepdims=True) + 1e-5) ** 0.5


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("wrap", [accelerate, lambda fn: jax.vmap(accelerate(fn), (0, None))])
def test_the_norm_of_a_nearly_flat_image_is_jits(dtype, wrap):
    def fn(x, w):
        y = conv(x, w).astype(jnp.float32)
        return instance_norm(y), y.var((0, 1, 2))

    x = jnp.full((2, 127, 127, 8), 255, dtype).at[0, 3, 3].set(260).at[1, 0, 0].set(254)
    w = jnp.eye(8, dtype=dtype)[None, None]
    results = wrap(fn)(x if wrap is accelerate else x[None], w)
    for result, expected in zip(results, jax.jit(fn)(x, w), strict=True):
        np.testing.assert_allclose(result.reshape(expected.shape), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("fast_math", [False, True])
def test_one_pass_is_as_accurate_as_two_when_the_mean_is_far_from_zero(fast_math):
    norm, accelerate = instance_norm, functools.partial(pallas_conv.accelerate, fast_math=fast_math)

    def fn(x, w):
        return norm(conv(x, w))

    def gradient(fn):
        return jax.jit(lambda x, w: jax.vjp(lambda x: fn(x, w), x)[1](dy)[0])

    signal, [identity] = normal(1, 128, 128, 16), bfloat16(np.eye(16)[None, None])
    dy = signal + normal(1, 128, 128, 17)[..., 1:]
    exact = [norm(signal), jax.vjp(norm, signal)[1](dy)[0]]
    plain = jax.jit(fn), gradient(fn)

    def assert_as_accurate(ours, which, means):
        for mean in means:
            [x] = bfloat16(signal + mean * np.linspace(0.7, 1.3, 16))
            errors = [relative_error(f(x, identity), exact[which]) for f in (ours, plain[which])]
            assert errors[0] < 1.1 * errors[1], mean

    # From about 500 on, rounding has left little signal.
    assert_as_accurate(accelerate(fn), 0, means=(0, 30, 300, 1000, 3000))
    assert_as_accurate(accelerate(gradient(fn)), 1, means=(0, 30, 300))
    # This order rounds the sums' gradient apart from the rest, which shows only near a mean of 0.
    assert_as_accurate(gradient(accelerate(fn)), 1, means=(30, 300))


def test_a_concatenation_is_summed_in_parts_and_a_skip_only_once():
    def moments(y):
        return y.mean((1, 2)), jnp.square(y).mean((1, 2))

    def fn(x, w, b):
        skip = conv(x, w)
        joined = jnp.concatenate([jnp.concatenate([conv(skip, w[..., :3]), skip], -1), x], -1)
        scaled = jnp.tanh(joined * jnp.concatenate([b, b[:3], -b]) + 1).sum((0, 1, 2))
        return moments(skip), moments(joined), scaled

    assert sorted(channels for channels, _ in sums_of(fn, X, W, B)) == [3] * 3 + [8] * 6
    assert_same(fn, X, W, B)


@pytest.mark.parametrize(
    ("window", "padding", "pixels"),
    [
        ((1, 3, 3, 1), "VALID", (2, 2)),
        ((1, 3, 3, 1), "SAME", (6, 5)),  # the padding may win
        ((1, 2, 2, 1), "VALID", (3, 2)),
        ((1, 2, 2, 2), "SAME", (6, 5)),  # over channels too
        ((1, 2, 2, 1), ((0, 0), (2, 0), (0, 0), (0, 0)), (6, 5)),  # one window is all padding
    ],
)
def test_a_bias_before_a_max_pool_sums_the_smaller_gradient(window, padding, pixels):
    def gradient(x, w, b):
        def pooled(b):
            y = conv(x, w) + b
            return jax.lax.reduce_window(y, -np.inf, jax.lax.max, window, (1, 2, 2, 1), padding)

        y, pull_back = jax.vjp(pooled, b)
        return pull_back(normal(*y.shape) * x[0, 0, 0, 0])

    graph = before(fusion.fuse, gradient, X, W, B)
    summed = [node.inputs[0].shape for node in graph.nodes if node.name == "reduce_sum"]
    assert summed[0][1:3] == pixels
    assert_close(accelerate(gradient)(X, W, B), jax.jit(gradient)(X, W, B))


@pytest.mark.parametrize("hidden", [-np.inf, np.nan])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_bias_before_a_masked_max_pool_has_laxs_gradient(hidden, padding):
    def loss(b, mask):
        y = conv(X, W) + b + mask
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    gradient = jax.grad(lambda *args: loss(*args).sum())
    mask = jnp.zeros(X.shape).at[:, :2].set(hidden).at[:, -1].set(hidden)
    assert_close(accelerate(gradient)(B, mask), jax.jit(gradient)(B, mask))


def test_the_parts_of_a_split_share_one_sum():
    def fn(x, w, b):
        first, second = jnp.split(conv(x, w), [3], -1)
        return first.sum((1, 2)) / b[:3], (-second).sum((0, 1, 2))

    assert list(sums_of(fn, X, W, B)) == [(8, False)]
    assert_same(fn, X, W, B)


def test_a_sum_of_one_part_is_made_before_the_split():
    def fn(x, w):
        first, second = jnp.split(conv(x, w), [3], -1)
        return first.sum((0, 1, 2)), second

    assert list(sums_of(fn, X, W)) == [(8, False)]
    assert_same(fn, X, W)


def by_maximum(y):
    return y / abs(y).max((1, 2), keepdims=True)


def beside_the_bare_sum(y):
    y = abs(y)
    return y.sum((1, 2)).clip(max=1) * (y / 64).sum((1, 2))


def in_a_gradient(y):
    return jax.vjp(lambda b, c: (X + b) * 1e-30 + (X + c) / 1e30, B, B)[1](abs(y))


GUARDED = {
    "product_of_small": (1e-25, lambda y: (by_maximum(y) * by_maximum(y[..., ::-1])).sum((1, 2))),
    "product_of_large": (1e25, lambda y: (by_maximum(y) * by_maximum(abs(y))).sum((1, 2))),
    "one_array": (3e37, lambda y: by_maximum(abs(y)).sum((1, 2))),
    "two_factors": (3e37, lambda y: [(abs(y) * k).sum((1, 2)) for k in (1e-30, 1e-20)]),
    "beside_the_bare_sum": (3e37, beside_the_bare_sum),
    "in_a_gradient": (3e37, in_a_gradient),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_factor_that_keeps_a_sum_in_range_stays_inside_it(name):
    scale, summed = GUARDED[name]

    def fn(x, w):
        return summed(conv(x, w))

    expected = jax.jit(fn)(X * np.float32(scale), W)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(expected))
    assert_close(accelerate(fn)(X * np.float32(scale), W), expected)


@pytest.mark.parametrize("offset", [lambda y: 255.0, lambda y: y.max((1, 2), keepdims=True)])
def test_a_sum_of_bfloat16_less_an_offset_does_not_cancel(offset):
    def fn(x, w):
        y = conv(x, w).astype(jnp.float32)
        return y.mean((1, 2)), (y - offset(y)).sum((1, 2))

    x = jnp.full((1, 511, 511, 8), 255, jnp.bfloat16).at[0, 3, 3].set(254)
    _, total = accelerate(fn)(x, jnp.eye(8, dtype=x.dtype)[None, None])
    np.testing.assert_array_equal(total, -np.ones((1, 8)))


def test_a_sum_still_shows_that_float16_overflowed():
    def fn(x, w):
        y = conv(x, w)
        scaled = (y * 6e4).astype(jnp.float16)
        return jnp.isfinite(scaled.astype(jnp.float32).sum((0, 1, 2))), y.sum((0, 1, 2))

    assert not accelerate(fn)(X, W)[0].any()


@pytest.mark.parametrize("near", [lambda y: y + jnp.sin(y) ** 2 / 1000, lambda y: 1000.25])
def test_a_mean_of_small_differences_is_not_a_difference_of_large_means(near):
    def fn(x, w):
        y = conv(x, w) + 1000
        other = jnp.broadcast_to(near(y), y.shape)
        return [each.mean((0, 1, 2)) for each in (other - y, other, y)]

    args = np.sign(X), np.sign(W) / 64  # so that the layer is exact
    assert_close(accelerate(fn)(*args), jax.jit(fn)(*args))


def test_the_mean_of_a_rounded_sum_is_not_made_from_those_of_its_parts():
    """Beside the squares of the rounded values, it would ruin the variance."""

    def fn(x, w):
        y = conv(x, w)
        parts = [part.astype(jnp.float32).mean((1, 2)) for part in (x, y)]
        z = (x + y).astype(jnp.float32)
        return parts, jnp.square(z).mean((1, 2)) - jnp.square(z.mean((1, 2)))

    assert len(list(sums_of(fn, *bfloat16(X, W)))) == 4
