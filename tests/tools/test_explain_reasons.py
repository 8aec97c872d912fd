"""`explain` names what stopped fusion, and lists as fused only what a kernel does."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from transformations import lax_conv

import pallas_conv
from pallas_conv import accelerate, explain


def like(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


X, W = like(16, 32, 32, 64), like(3, 3, 64, 64)
MESH = jax.sharding.Mesh(jax.devices()[:1], "batch")


def conv(x, w, stride=1):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=numbers)


def plans_of(fn, *args):
    return explain(accelerate(fn), *args, device="H100")


def pool(y):
    return lax.reduce_window(y, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


BETWEEN = {
    "a resize": lambda y: jax.image.resize(y, (16, 48, 48, 64), "bilinear"),
    "a pad": lambda y: jnp.pad(y, ((0, 0), (1, 1), (1, 1), (0, 0)), "symmetric"),
    "a pixel shuffle": lambda y: (
        y.reshape(16, 32, 32, 2, 2, 16).transpose(0, 1, 3, 2, 4, 5).reshape(16, 64, 64, 16)
    ),
    "a channel shuffle": lambda y: y.reshape(16, 32, 32, 4, 16).swapaxes(3, 4).reshape(y.shape),
    "a concatenation along the batch": lambda y: jnp.concatenate([jnp.ones_like(y), y]),
    "a slice": lambda y: y[:, 1:, 1:],
    "a pool": pool,
    "a matrix product": lambda y: y @ jnp.ones((16, 32, 64, 64), y.dtype),
    "cumsum": lambda y: lax.cumsum(y, 1),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_lies_between_two_layers_is_named_on_both_sides(name):
    def fn(x, w):
        y = BETWEEN[name](jax.nn.relu(conv(x, w)))
        return conv(y, w[:, :, : y.shape[-1]])

    first, second = plans_of(fn, X, W)
    assert first.reason.endswith(f"; fusion stops where it meets {name}")
    assert second.reason.endswith(f"; input work is not fused, as it comes from {name}")


@pytest.mark.parametrize("name", BETWEEN)
def test_it_is_named_between_two_calls_of_conv_with_their_own_work(name):
    def fn(x, w):
        y = BETWEEN[name](pallas_conv.conv(x, w, activation="relu"))
        return pallas_conv.conv(y, w[:, :, : y.shape[-1]], activation="relu")

    first, second = plans_of(fn, X, W)
    assert first.reason.endswith(f"; fusion stops where it meets {name}")
    assert second.reason.endswith(f"; input work is not fused, as it comes from {name}")
    assert not any("fus" in plan.reason for plan in explain(fn, X, W, device="H100"))


def test_the_copy_for_a_padding_mode_is_a_pad():
    def fn(x, w):
        return pallas_conv.conv(conv(x, w[..., :12]), w[:, :, :12], padding_mode="circular")

    assert plans_of(fn, X, W)[0].reason.endswith("fusion stops where it meets a pad")


def with_own_vjp(layer):
    wrapped = jax.custom_vjp(layer)
    wrapped.defvjp(lambda x, w: (layer(x, w), w), lambda w, dy: (dy, w))
    return wrapped


def in_a_branch(layer):
    return lambda x, w: lax.cond(w.sum() > 0, layer, lambda x, w: x, x, w)


def in_a_loop(layer):
    return lambda x, w: lax.fori_loop(0, 2, lambda _, x: layer(x, w), x)


def relu_layer(x, w):
    return jax.nn.relu(conv(x, w))


BORDERS = {
    "checkpoint": (jax.checkpoint(conv), "a checkpoint"),
    "fused_in_a_checkpoint": (jax.checkpoint(relu_layer), "a checkpoint"),
    "custom_vjp": (with_own_vjp(relu_layer), "a custom_vjp"),
    "branch": (in_a_branch(relu_layer), "a branch"),
    "loop": (in_a_loop(conv), "a loop"),
    "nested": (in_a_loop(jax.checkpoint(relu_layer)), "a checkpoint"),
    "jit": (
        jax.jit(conv, out_shardings=jax.NamedSharding(MESH, jax.P())),
        "a jit with its own shardings or options",
    ),
    "conv": (lambda x, w: pallas_conv.conv(x, w, activation="relu"), "the call of `conv`"),
}


@pytest.mark.parametrize("name", BORDERS)
def test_a_border_is_named_only_if_there_is_work_beyond_it(name):
    layer, border = BORDERS[name]
    [plan] = plans_of(lambda x, w: jnp.tanh(layer(jnp.tanh(x), w)), X, W)
    assert plan.reason.split("; ")[-2:] == [
        f"fusion stops where it leaves {border}",
        f"input work is not fused, as it lies outside {border}",
    ]
    plans = plans_of(lambda x, w: layer(layer(x, w), w).reshape(16, -1), X, W)
    assert not any("fus" in plan.reason for plan in plans), plans


def normalised(y):
    return y * lax.rsqrt((y * y).mean((0, 1, 2)))


ALL_FUSED = {
    "activation": lambda x, w: conv(jax.nn.relu(conv(x, w)), w),
    "two_branches": lambda x, w: conv(x, w) + conv(x, 2 * w),
    "concatenation": lambda x, w: conv(jnp.concatenate([conv(x, w), x], 3), jnp.tile(w, (2, 1))),
    "zero_pad": lambda x, w: conv(jnp.pad(conv(x, w), ((0, 0), (1, 1), (1, 1), (0, 0))), w),
    "norm": lambda x, w: conv(normalised(conv(x, w)), w),
    "flattened": lambda x, w: conv(x, w).reshape(16, -1),
}


@pytest.mark.parametrize("name", ALL_FUSED)
def test_nothing_is_named_where_xla_has_no_work(name):
    plans = plans_of(ALL_FUSED[name], X, W)
    assert not any("fusion stops" in p.reason or "not fused" in p.reason for p in plans), plans


def upsampled(x):
    return x.repeat(2, 1).repeat(2, 2)


def seven_sums(x, w):
    y = conv(x, w)
    return [(y**power).sum((0, 1, 2)) for power in range(1, 8)]


def dense_block(x, w):
    for _ in range(13):
        x = jnp.concatenate([x, conv(x[..., -64:], w)], 3)
    return conv(x, jnp.tile(w, (14, 1)))


def through_a_pool(x, w):
    return jax.vjp(lambda x: conv(pool(x), w), x)[1](x[:, :16, :16])


def through_a_slice(x, w):
    return jax.vjp(lambda x: conv(x[:, 1:], w), x)[1](x[:, 1:])


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (seven_sums, "fusion stops where it would make over 6 sums"),
        (dense_block, "it has over 12 nested concatenations"),
        (lambda x, w: normalised(conv(x, w)), "fusion stops where it needs its own sums"),
        (lambda x, w: conv(x, w).astype("float32").max(), "where it meets a reduction"),
        (lambda x, w: conv(upsampled(x), w), "upsampling into 16 bits takes fast_math"),
        (lambda x, w: conv(upsampled(x), w, 2), "not folded into a layer with a stride"),
        (lambda x, w: [conv(y := jnp.tanh(x), w), y.max()], "other operations read it too"),
        (lambda x, w: conv(jnp.tanh(pool(x)), w), "other input work is not fused, as it"),
        (through_a_pool, "fusion stops where it meets a pool"),
        (through_a_slice, "fusion stops where it meets the gradient of a slice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named(fn, words):
    plans = plans_of(fn, X, W)
    assert words in plans[-1].reason, plans


def test_layers_that_differ_only_in_their_reasons_share_a_kernel():
    plans = plans_of(lambda x, w: [pool(conv(x, w)), conv(x, 2 * w)], X, W)
    assert plans[0].reason != plans[1].reason
    assert "2 layers, 1 distinct kernel" in str(plans)


def block(x, w, bias):
    y = conv(jnp.tanh(x), w) + bias
    return y, y.sum((0, 1, 2))


def test_no_work_is_listed_as_fused_on_xla():
    on_a_kernel, on_xla = (
        str(explain(accelerate(block), X, W, like(64), device=card)) for card in ("H100", "T4")
    )
    assert "bias, 1 sum over the pixels" in on_a_kernel
    assert not any(word in on_xla for word in ("fused", "prologue", "tanh", "bias", "sum"))


def test_nor_is_work_that_a_kernel_leaves_to_xla():
    def merged_groups(x, w, bias):
        y = lax_conv(jnp.tanh(x), w, groups=32) + bias
        return y, y.sum((0, 1, 2))

    plans = plans_of(merged_groups, like(64, 28, 28, 256), like(3, 3, 8, 256), like(256))
    assert "XLA runs the prologue first; XLA sums over the pixels afterwards" in plans[0].reason
    row = str(plans).splitlines()[1].removesuffix(plans[0].reason)
    assert ("bias" in row, "tanh" in row, "sum" in row) == (True, False, False)
