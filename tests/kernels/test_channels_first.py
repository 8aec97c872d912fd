"""Pointwise channels-first layers are read in place."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_conv
from pallas_conv._src.kernels.implicit_gemm.channels_first_sm90 import kernel as channels_first_sm90

IN_PLACE = "it runs on tensor cores"


def layer(x, w, interpret=True):
    return pallas_conv.conv_general_dilated(
        x, w, (1, 1), "VALID", algorithm="implicit_gemm", interpret=interpret
    )


@pytest.mark.ragged
@pytest.mark.parametrize(
    "sizes", [(2, 20, 12, 12, 136), pytest.param((9, 200, 28, 28, 264), marks=pytest.mark.gpu)]
)
@pytest.mark.hopper
def test_values_and_input_gradient(sizes):
    batch, channels, height, width, features = sizes
    integers = functools.partial(harness.integers, np.random.default_rng(0), dtype=jnp.bfloat16)
    x, w = integers((batch, channels, height, width)), integers((features, channels, 1, 1))
    dy = integers((batch, features, height, width))

    def both(x, w, dy, interpret=True):
        y, pull_back = jax.vjp(lambda x: layer(x, w, interpret), x)
        return y, *pull_back(dy)

    assert [plan.reason for plan in pallas_conv.explain(both, x, w, dy)] == [IN_PLACE] * 2
    y, dx = harness.run(both, x, w, dy)
    matrix = np.float64(w[:, :, 0, 0])
    harness.assert_exact(y, np.einsum("kc,nchw->nkhw", matrix, np.float64(x)), x.dtype)
    harness.assert_exact(dx, np.einsum("kc,nkhw->nchw", matrix, np.float64(dy)), x.dtype)


@pytest.mark.ragged
@pytest.mark.parametrize(
    "sizes", [(2, 12, 8, 17, 10), pytest.param((50, 72, 28, 28, 264), marks=pytest.mark.gpu)]
)
@pytest.mark.hopper
def test_weight_gradient(sizes, monkeypatch):
    monkeypatch.setattr(channels_first_sm90, "_MIN_TILES", 2)
    batch, channels, height, width, features = sizes
    integers = functools.partial(harness.integers, np.random.default_rng(0), dtype=jnp.bfloat16)
    x, dy = (integers((batch, count, height, width)) for count in (channels, features))

    def gradient(x, dy, interpret=True):
        w = jax.ShapeDtypeStruct((features, channels, 1, 1), x.dtype)
        return jax.linear_transpose(lambda w: layer(x, w, interpret), w)(dy)[0][:, :, 0, 0]

    assert [plan.reason for plan in pallas_conv.explain(gradient, x, dy)] == [IN_PLACE]
    expected = np.tensordot(np.float64(dy), np.float64(x), [(0, 2, 3)] * 2)
    harness.assert_exact(harness.run(gradient, x, dy), expected, x.dtype)


def test_explain_tells_of_the_transposes_around_any_other_layer():
    x, w = jnp.ones((2, 16, 14, 14), jnp.bfloat16), jnp.ones((8, 16, 1, 1), jnp.bfloat16)
    (plan,) = pallas_conv.explain(layer, x, w)
    assert plan.reason == f"{IN_PLACE}; the arrays are transposed around it"
