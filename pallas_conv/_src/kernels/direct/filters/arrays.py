"""The arrays in global memory, as the filter kernels see them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.sm80 import views
from pallas_conv._src.blocks.sm80.views import Shape, View
from pallas_conv._src.kernels.direct.filters.geometry import axes_of
from pallas_conv._src.spec.problem import (
    PaddingMode,
    Problem,
)
from pallas_conv._src.util.integers import round_up


def as_stored(problem: Problem, images: jax.Array) -> jax.Array:
    """This transpose undoes the caller's, and XLA drops both."""
    return jnp.moveaxis(images, -1, 1) if problem.channels_first else images


def strides_of(problem: Problem, shape: Shape) -> Shape:
    """Those of images of this channels-last shape, `as_stored`."""
    if not problem.channels_first:
        return views.row_major(shape)
    image, channel, *pixels = views.row_major((shape[0], shape[-1], *shape[1:-1]))
    return image, *pixels, channel


def y_view(problem: Problem, ref: Any) -> View:
    return View(ref, problem.y_shape, strides_of(problem, problem.y_shape))


def x_view(problem: Problem, ref: Any) -> View:
    """With its padding."""
    view = View(ref, problem.x_shape, strides_of(problem, problem.x_shape))
    mode = problem.padding_mode
    if mode == PaddingMode.ZEROS:
        return view

    def source(axis: int, coordinate: Index) -> Index:
        size = view.shape[axis]
        if mode == PaddingMode.EDGE or size == 1 or axis not in (1, 2, 3):
            return jnp.clip(coordinate, 0, size - 1)
        if mode == PaddingMode.CIRCULAR:
            low = max(0, problem.axes[axis - 1].low)
            return divide(coordinate + round_up(low, size), size)[1]
        _, phase = divide(jnp.abs(coordinate), 2 * (size - 1))
        return jnp.minimum(phase, 2 * (size - 1) - phase)

    return view._replace(source=source)


def w_view(problem: Problem, ref: Any) -> View:
    """With the axes of `fprop.w_box`. Those of the adjoint are read as they lie."""
    channels, features, groups = problem.group_channels, problem.group_features, problem.groups
    shape = (channels, groups, *(axis.taps for axis in axes_of(problem)), features)
    *taps, row, _ = views.row_major((1, *ref.shape))
    if not problem.mirrored:
        return View(ref, shape, (row, features, *taps, 1))
    last_tap = math.prod(ref.shape) - taps[-1]
    return View(ref, shape, (1, channels, *(-stride for stride in taps), row), last_tap)
