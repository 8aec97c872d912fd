"""Views the arrays in global memory as the filter kernels see them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_conv._src.blocks.loops import Index, divide
from pallas_conv._src.blocks.padding import Padding
from pallas_conv._src.blocks.sm80 import views
from pallas_conv._src.blocks.sm80.elements import Masks
from pallas_conv._src.blocks.sm80.views import Shape, View
from pallas_conv._src.blocks.threads import per_thread
from pallas_conv._src.kernels.direct.filters.geometry import axes_of
from pallas_conv._src.spec.problem import Axis, PaddingMode, Problem


def as_stored(problem: Problem, images: jax.Array) -> jax.Array:
    """Returns the images as they lie in memory. XLA cancels this transpose with the caller's."""
    return jnp.moveaxis(images, -1, 1) if problem.channels_first else images


def strides_of(problem: Problem, shape: Shape) -> Shape:
    """Returns the strides of images of this channels-last shape, `as_stored`."""
    if not problem.channels_first:
        return views.row_major(shape)
    image, channel, *pixels = views.row_major((shape[0], shape[-1], *shape[1:-1]))
    return image, *pixels, channel


def y_view(problem: Problem, ref: Any) -> View:
    return View(ref, problem.y_shape, strides_of(problem, problem.y_shape))


def x_view(problem: Problem, ref: Any) -> View:
    """Views `x` with its padding, and with the zeros of an `lhs_dilation`."""
    view = View(ref, problem.x_shape, strides_of(problem, problem.x_shape))
    axes = (*axes_of(problem), Axis(problem.channels))

    def padded(axis: int, coordinate: Index) -> tuple[Index, Masks]:
        own = axes[axis]
        return Padding(problem.padding_mode, own.size, own.low, own.high).source(coordinate), []

    def dilated(axis: int, coordinate: Index) -> tuple[Index, Masks]:
        pixel, gap = divide(per_thread(coordinate), axes[axis].lhs_dilation)
        is_inside = jnp.uint32(pixel) < axes[axis].size  # a negative one has wrapped
        return pixel, [is_inside & (gap == 0)]

    if problem.padding_mode != PaddingMode.ZEROS:
        return view._replace(source=padded)
    if any(axis.lhs_dilation > 1 for axis in axes):
        return view._replace(source=dilated)
    return view


def w_view(problem: Problem, ref: Any) -> View:
    """Views `w` with the axes of a `w_box`. The adjoint's weights are read as they lie."""
    channels, features, groups = problem.group_channels, problem.group_features, problem.groups
    shape = (channels, groups, *(axis.taps for axis in axes_of(problem)), features)
    *taps, row, _ = views.row_major((1, *ref.shape))
    if not problem.mirrored:
        return View(ref, shape, (row, features, *taps, 1))
    last_tap = math.prod(ref.shape) - taps[-1]
    return View(ref, shape, (1, channels, *(-stride for stride in taps), row), last_tap)
