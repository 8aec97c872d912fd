"""The reference is right: by sums small enough to do by eye, and by agreement with lax."""

import jax
import numpy as np
import pytest

from pallas_conv._src.tools import reference


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [21, 32, 43]),
        ({"padding": [(1, 1)]}, [10, 21, 32, 43, 4]),
        ({"padding": [(-1, 1)]}, [32, 43, 4]),
        ({"padding": [(-5, 3)]}, [0]),
        ({"padding": [(-3, -3)]}, []),
        ({"stride": [2]}, [21, 43]),
        ({"dilation": [2]}, [31, 42]),
        ({"dilation": [4]}, []),
        ({"lhs_dilation": [2]}, [1, 20, 2, 30, 3, 40]),
    ],
)
def test_digits_show_which_inputs_each_output_read(options, expected):
    x = np.array([1, 2, 3, 4]).reshape(1, 4, 1)
    w = np.array([1, 10]).reshape(2, 1, 1)
    y = reference.conv(x, w, **options)
    assert y.shape == (1, len(expected), 1)
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "padding", "dilation", "spacing", "groups"),
    [
        ((2, 9, 6), (3, 2, 9), [2], [(2, 0)], [2], [1], 3),
        ((2, 7, 6, 4), (3, 2, 4, 5), [2, 1], [(1, 2), (0, -1)], [1, 2], [1, 1], 1),
        ((1, 4, 5, 3), (4, 4, 1, 6), [1, 3], [(2, 2), (-1, 3)], [1, 1], [2, 3], 3),
        ((2, 4, 5, 3, 2), (2, 3, 1, 2, 3), [1, 2, 1], [(1, 1)] * 3, [2, 1, 1], [1, 1, 2], 1),
        ((0, 5, 2), (3, 2, 4), [1], [(0, 0)], [1], [1], 1),
        ((2, 2, 2), (3, 2, 4), [2], [(0, 0)], [1], [1], 1),
    ],
)
def test_agrees_with_lax(x_shape, w_shape, stride, padding, dilation, spacing, groups):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=x_shape), rng.normal(size=w_shape)
    axes = "DHW"[: len(stride)]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.lax.conv_general_dilated(
            x, w, stride, padding, spacing, dilation, layout, groups
        )
    y = reference.conv(
        x,
        w,
        stride=stride,
        padding=padding,
        dilation=dilation,
        lhs_dilation=spacing,
        groups=groups,
    )
    np.testing.assert_allclose(y, np.asarray(expected), atol=1e-12, strict=True)
