"""`vmap` over any of the arrays of any pass is one convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformations import (
    DIRECT,
    GEMM,
    XLA,
    assert_close,
    integers,
    lowered,
    normal,
    passes,
    with_gradients,
)

import pallas_conv
from pallas_conv._src.tools import reference

COUNT = 3
SAME = {"padding": [(1, 1)]}


def mapped(shapes, in_axes, make=normal, **options):
    return [
        make(*(shape if axis is None else (*shape[:axis], COUNT, *shape[axis:])), seed=i, **options)
        for i, (shape, axis) in enumerate(zip(shapes, in_axes, strict=True))
    ]


def one_by_one(fn, args, in_axes):
    results = [
        fn(*(a if axis is None else a.take(i, axis) for a, axis in zip(args, in_axes, strict=True)))
        for i in range(COUNT)
    ]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *results)


def all_passes(dy, x, w, **options):
    return reference.conv(x, w, **options), *reference.gradients(x, w, dy, **options)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 1, None), (None, None, 3), (2, 3, 0)])
@pytest.mark.parametrize("layout", [("NWC", "WIO", "NWC"), ("CWN", "OIW", "WCN")], ids="_".join)
def test_every_pass(layout, in_axes, groups):
    def layer(x, w):
        x, w = jnp.einsum(f"NWC->{layout[0]}", x), jnp.einsum(f"WIO->{layout[1]}", w)
        y = pallas_conv.conv_general_dilated(
            x, w, (1,), "SAME", None, None, layout, feature_group_count=groups, **XLA
        )
        return jnp.einsum(f"{layout[2]}->NWC", y)

    args = mapped([(2, 5, 6), (2, 5, 4), (3, 4 // groups, 6)], in_axes)
    run = jax.jit(jax.vmap(with_gradients(layer), in_axes))
    expected = one_by_one(functools.partial(all_passes, **SAME, groups=groups), args, in_axes)
    assert_close(run(*args), expected)
    assert passes(run, *args) == ["dw", "dx", "forward"]


def block(x, w, bias, skip, gain, **options):
    def activation(y):
        return gain * jnp.abs(y)

    return pallas_conv.conv(x, w, bias, residual=skip, activation=activation, groups=2, **options)


def expected_of_block(x, w, bias, skip, gain):
    return gain * np.abs(reference.conv(x, w, **SAME, groups=2) + bias + skip)


gradients_of_block = jax.jit(jax.grad(lambda *args: jnp.sin(block(*args, **XLA)).sum(), range(5)))
BLOCK = [(2, 5, 8), (3, 4, 8), (8,), (2, 5, 8), ()]


@pytest.mark.parametrize(
    "in_axes",
    [
        (0, None, None, 0, None),
        (1, None, 1, None, 0),
        (None, 0, 0, None, None),
        (None, 2, None, 3, 0),
        (0, 0, None, None, 0),
        (None, None, 0, None, 0),
    ],
)
def test_epilogue(in_axes):
    args = mapped(BLOCK, in_axes)
    run = jax.jit(jax.vmap(functools.partial(block, **XLA), in_axes))
    assert_close(run(*args), one_by_one(expected_of_block, args, in_axes))
    assert passes(run, *args) == ["forward"]
    expected = one_by_one(gradients_of_block, args, in_axes)
    assert_close(jax.jit(jax.vmap(gradients_of_block, in_axes))(*args), expected)


def test_gradient_of_nested_vmap():
    x, w, dy = normal(2, 1, 5, 4), normal(3, 3, 4, 4), normal(3, 2, 1, 5, 4)
    layer = functools.partial(pallas_conv.conv, activation=jnp.negative, **XLA)
    run = with_gradients(jax.vmap(jax.vmap(layer, (0, None)), (None, 0)))
    y, dx, dw = one_by_one(lambda dy, w: all_passes(dy[:, 0], x[:, 0], w, **SAME), (dy, w), (0, 0))
    assert_close(run(dy, x, w), (-y[:, :, None], -dx.sum(0)[:, None], -dw))


def test_no_elements():
    layer = jax.vmap(functools.partial(pallas_conv.conv, activation="tanh", **XLA))
    assert layer(normal(0, 2, 5, 4), normal(0, 3, 4, 6)).shape == (0, 2, 5, 6)


def test_mapped_inputs_cost_nothing_but_reshapes():
    x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((4, 2, 8, 8, 64), (3, 3, 64, 64)))

    def layer(x, w, bias):
        return pallas_conv.conv(x, w, bias, residual=x, algorithm="implicit_gemm")

    text = lowered(jax.vmap(layer, (0, None, None)), x, w, normal(64))
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.transpose" not in text
    assert "stablehlo.while" not in text


def test_ensemble_on_a_kernel():
    in_axes = (None, 0, 0, None, 0)
    args = mapped(BLOCK, in_axes, integers)
    y = jax.vmap(functools.partial(block, **GEMM), in_axes)(*args)
    assert_close(y, one_by_one(expected_of_block, args, in_axes), tolerance=0)


def test_gradients_of_each_example_on_a_kernel():
    def loss(dy, x, w):
        return jnp.vdot(dy, pallas_conv.conv(x, w, groups=8, **DIRECT))

    in_axes = (0, 0, None)
    args = mapped([(1, 5, 8), (1, 5, 8), (3, 1, 8)], in_axes)
    run = jax.jit(jax.vmap(jax.grad(loss, 2), in_axes))
    expected = one_by_one(functools.partial(all_passes, **SAME, groups=8), args, in_axes)
    assert_close(run(*args), expected[2])
    assert passes(run, *args) == ["dw"]
