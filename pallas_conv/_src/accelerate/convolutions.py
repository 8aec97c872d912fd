"""Turns one equation of lax's convolution into a channels-last call of the primitive.

`jax.grad` writes both gradients as forward convolutions. Read that way, a weight gradient has a
filter as large as the image. Each reading is always exact, so a wrong guess costs only time.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_conv._src.accelerate import factors, program
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.view import View
from pallas_conv._src.api import equations
from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.kernels.rewrites import padding, upsampling
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec.problem import Axis, PaddingMode


@dataclasses.dataclass(frozen=True)
class _Weights:
    """A layer's weights, and how to bring them into the primitive's layout."""

    view: View
    arrange: Callable[[View], Any]

    @property
    def precision(self) -> np.dtype:
        """The dtype that they were last converted from, or else their own."""
        return jax.typeof(self.view.uncast().array).dtype

    def given_to(self, call: Call) -> Any:
        """Returns the array. Upsampling folds into float32 weights before they are rounded."""
        folds_first = call.problem.is_upsampled and self.precision == jnp.float32
        return self.arrange(self.view.uncast() if folds_first else self.view)


def can_replace(eqn: Any) -> bool:
    x, w = (atom.aval for atom in eqn.invars)
    return x.dtype == w.dtype and (eqn.params["batch_group_count"] == 1 or _may_be_gradient(eqn))


def image_order(eqn: Any) -> tuple[int, ...]:
    """The axes of the equation's first input, in the order of channels-last."""
    first, second, *pixels = map(int, eqn.params["dimension_numbers"].lhs_spec)
    return (second, *pixels, first) if _is_weight_gradient(eqn) else (first, *pixels, second)


def replace(
    eqn: Any, lhs: View, rhs: View, unflipped: tuple[View, Sequence[int]] | None, options: Options
) -> View:
    """The equation's result. If `rhs` is a flip, `unflipped` has its input and its axes."""
    call = equations.describe(eqn, "auto", options.interpret)
    call = dataclasses.replace(call, fast_math=options.fast_math)
    lhs_spec, rhs_spec, out_spec = call.layout
    order = call.order("y")
    if _is_weight_gradient(eqn):
        order = (*out_spec[2:], *out_spec[:2])
        call, a, b = _weight_gradient(call, eqn, lhs, rhs)
    elif unflipped and _is_input_gradient(eqn, unflipped[1]):
        call, a, weights = _input_gradient(call, lhs, unflipped[0])
        b = weights.given_to(call)
    else:
        weights = _Weights(rhs, lambda view: view.arranged(call.order("w")))
        call, a = _image(call, lhs, image_order(eqn), weights.precision)
        b = weights.given_to(call)

    rank = len(lhs_spec)
    image, filters = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    if sharding := call.out_sharding:
        axes = mesh_types.mesh_axes(sharding, len(rhs_spec))
        partitions = mesh_types.spec([axes[axis] for axis in order]).partitions
        sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
    layout = lax.ConvDimensionNumbers(image, filters, image)
    call = dataclasses.replace(call, layout=layout, out_sharding=sharding)
    [result] = primitive.bind(call, a, b)
    computes = call.problem.computes
    summed = functools.partial(_summed_dx, eqn, call, a, weights) if computes == "dx" else None
    return View.of(result, order, leads=computes != "dw", summed=summed, context=eqn.ctx)


def _summed_dx(eqn: Any, call: Call, dy: Any, weights: _Weights, counts: Sequence[int]) -> Any:
    if (upsampled := _with_upsampling(call, counts, weights.precision)) is None:
        return None
    with program.scope_of(eqn):
        return primitive.bind(upsampled, dy, weights.given_to(upsampled))[0]


def _may_be_gradient(eqn: Any) -> bool:
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    return jnp.issubdtype(avals[0].dtype, jnp.floating) and all(
        0 not in aval.shape and not any(jax.export.is_symbolic_dim(aval.shape[i]) for i in spec[2:])
        for aval, spec in zip(avals, eqn.params["dimension_numbers"], strict=True)
    )


def _is_weight_gradient(eqn: Any) -> bool:
    """It sums over the images, so what it calls its channels come before its batch."""
    batch, channels = eqn.params["dimension_numbers"].lhs_spec[:2]
    return (batch > channels or eqn.params["batch_group_count"] > 1) and _may_be_gradient(eqn)


def _is_input_gradient(eqn: Any, flipped_axes: Sequence[int]) -> bool:
    """It flips the taps, and swaps the channels of weights that lay as HWIO or OIHW."""
    features, channels, *taps = eqn.params["dimension_numbers"].rhs_spec
    swapped = channels == 0 or (features, channels) == (len(taps), len(taps) + 1)
    return swapped and sorted(flipped_axes) == sorted(taps) and _may_be_gradient(eqn)


def _weight_gradient(call: Call, eqn: Any, lhs: View, rhs: View) -> tuple[Call, Any, Any]:
    (channels, *_), (features, dy_images, *outputs), _ = call.layout
    axes = [
        _with_outputs(
            dataclasses.replace(a, taps=a.outputs, stride=a.dilation, dilation=a.stride), a.taps
        )
        for a in call.problem.axes
    ]
    count = eqn.params["feature_group_count"]  # of gradients that `vmap` has joined
    call = call.with_problem(
        computes="dw",
        axes=tuple(axes),
        batch=rhs.shape[dy_images],
        channels=lhs.shape[channels] * count,
    )
    call, x = _image(call, lhs, image_order(eqn), call.problem.dtype)
    if count != 1:
        x = jnp.moveaxis(x.reshape(count, -1, *x.shape[1:]), 0, -2).reshape(call.problem.x_shape)
    return call, x, rhs.arranged((dy_images, *outputs, features))


def _input_gradient(call: Call, lhs: View, weights: View) -> tuple[Call, Any, _Weights]:
    problem, (channels, features, *taps) = call.problem, call.layout.rhs_spec
    axes = [_with_outputs(axis.adjoint(), axis.size) for axis in problem.axes]
    dy = lhs.arranged(call.order("x"))
    call = call.with_problem(
        computes="dx", axes=tuple(axes), channels=problem.features, features=problem.channels
    )

    def arrange(view: View) -> Any:
        w = view.arranged((*taps, channels, features))
        if problem.groups == 1:
            return w
        # lax moved the groups to the other axis, and XLA cancels the two moves.
        w = w.reshape(*w.shape[:-2], problem.groups, -1, w.shape[-1]).swapaxes(-3, -2)
        return w.reshape(call.problem.w_shape)

    return call, dy, _Weights(weights, arrange)


def _with_outputs(axis: Axis, count: int) -> Axis:
    """Sets the high padding. It crops only where it must."""
    exact = axis.exact_high(count)
    return dataclasses.replace(axis, high=max(exact, min(0, exact + axis.stride - 1)))


def _image(call: Call, x: View, order: Sequence[int], weights: np.dtype) -> tuple[Call, Any]:
    """`x` with its axes in this order, from before any upsampling or pad that the call can do."""
    repeats = [count if axis in order[1:-1] else 1 for axis, count in enumerate(x.repeats)]
    if upsampled := _with_upsampling(call, [repeats[axis] for axis in order[1:-1]], weights):
        return upsampled, x.unrepeated(repeats).arranged(order)
    return _without_pad(call, x, order)


def _with_upsampling(call: Call, counts: Sequence[int], weights: np.dtype) -> Call | None:
    """The call on an `x` whose pixels are yet to be repeated, if they fold into its weights."""
    axes = tuple(
        dataclasses.replace(axis, size=axis.size // count, upsampling=count)
        for axis, count in zip(call.problem.axes, counts, strict=True)
    )
    if any(axis.upsampling > 1 and axis.stride > 1 for axis in axes):  # its `dw` would be slower
        return None
    call = call.with_problem(axes=axes)
    if upsampling.loses_accuracy(call.problem, weights) and not call.fast_math:
        return None
    return call if call.problem.is_upsampled and not upsampling.why_not(call.problem) else None


def _without_pad(call: Call, x: View, order: Sequence[int]) -> tuple[Call, Any]:
    """What was put around the pixels becomes padding."""
    if x.unpadded is None or any(axis.lhs_dilation != 1 for axis in call.problem.axes):
        return call, x.arranged(order)
    array, edges, mode = x.unpadded
    if mode != PaddingMode.ZEROS and not _takes_padding_mode(call):
        return call, x.arranged(order)
    pixels = {factors.of_axis(axis, x.shape): axis for axis in order[1:-1]}
    padded = {each: pair for each, pair in zip(x.axes, edges, strict=True) if any(pair)}
    if not padded.keys() <= pixels.keys():
        return call, x.arranged(order)

    added = {pixels[each]: pair for each, pair in padded.items()}
    shape, axes = list(x.shape), []
    for index, axis in zip(order[1:-1], call.problem.axes, strict=True):
        low, high = added.get(index, (0, 0))
        shape[index] -= low + high
        low, high = axis.low + low, axis.high + high
        axes.append(dataclasses.replace(axis, size=shape[index], low=low, high=high))
    inner = View.laid_out(array, [pixels[a] if a in padded else a for a in x.axes], shape)
    return call.with_problem(axes=tuple(axes), padding_mode=mode), inner.arranged(order)


def _takes_padding_mode(call: Call) -> bool:
    """A problem has one mode, so it must pad with no zeros of its own."""
    if not padding.may_need_no_copy(call.problem) or call.out_sharding:
        return False
    return not any(axis.is_padded for axis in call.problem.axes)
