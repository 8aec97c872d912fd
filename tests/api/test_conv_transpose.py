"""The drop-in for `lax.conv_transpose`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations import GEMM, XLA, assert_close, integers, normal, with_gradients

import pallas_conv
from pallas_conv._src.tools import reference

X, W = normal(2, 4, 5, 3), normal(3, 2, 3, 3)


def test_takes_every_argument_that_lax_takes():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(module.conv_transpose).parameters.values()]
        for module in (pallas_conv, lax)
    )
    assert ours == [*theirs, ("algorithm", "auto"), ("interpret", False)]


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "SAME"},
        {"padding": "VALID", "rhs_dilation": (2, 1), "transpose_kernel": True},
        {"padding": [(1, 2), (0, 1)]},
        {"padding": [(1, 0), (0, 1)], "use_consistent_padding": True},
        {
            "padding": "SAME",
            "dimension_numbers": ("NHWC", "OHIW", "NCHW"),
            "transpose_kernel": True,
        },
    ],
    ids=lambda options: list(options)[-1],
)
def test_agrees_with_lax(options):
    ours = functools.partial(pallas_conv.conv_transpose, strides=(2, 3), **options, **XLA)
    theirs = functools.partial(lax.conv_transpose, strides=(2, 3), precision="highest", **options)
    dy = normal(*jax.eval_shape(theirs, X, W).shape)
    assert_close(with_gradients(ours)(dy, X, W), with_gradients(theirs)(dy, X, W))


@pytest.mark.parametrize(
    "changes", [{"padding": "same"}, {"rhs": W.astype(np.float16)}, {"rhs": W[:, :, :2]}]
)
def test_raises_what_lax_raises(changes):
    arguments = {"lhs": X, "rhs": W, "strides": (2, 2), "padding": "SAME"} | changes
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.conv_transpose(**arguments)
    with pytest.raises(expected.type):
        pallas_conv.conv_transpose(**arguments)


@pytest.mark.slow
def test_kernels_give_the_transpose_of_a_strided_convolution():
    dy, x, w = (integers(*s, dtype=jnp.bfloat16) for s in ((1, 8, 8), (1, 4, 16), (4, 8, 16)))

    def layer(x, w):
        return pallas_conv.conv_transpose(x, w, (2,), "SAME", transpose_kernel=True, **GEMM)

    forward = {"stride": [2], "padding": [(1, 1)]}
    y, dw = reference.gradients(dy, w, x, **forward)
    expected = y, reference.conv(dy, w, **forward), dw
    assert_close(with_gradients(layer)(dy, x, w), expected, tolerance=0)
