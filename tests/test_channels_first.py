"""Pointwise channels-first layers are read in place."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_conv

IN_PLACE = "it runs on tensor cores"


def layer(x, w, interpret=True):
    return pallas_conv.conv_general_dilated(
        x, w, (1, 1), "VALID", algorithm="implicit_gemm", interpret=interpret
    )


@pytest.mark.ragged
@pytest.mark.parametrize(
    "sizes", [(2, 20, 12, 12, 136), pytest.param((9, 200, 28, 28, 264), marks=pytest.mark.gpu)]
)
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


def test_explain_tells_of_the_transposes_around_any_other_layer():
    x, w = jnp.ones((2, 16, 14, 14), jnp.bfloat16), jnp.ones((8, 16, 1, 1), jnp.bfloat16)
    (plan,) = pallas_conv.explain(layer, x, w)
    assert plan.reason == f"{IN_PLACE}; the arrays are transposed around it"
