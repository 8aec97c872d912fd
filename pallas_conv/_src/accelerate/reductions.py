"""Runs a sum, a maximum or a minimum in a convolution's layout.

One that covers the pixels takes two stages. The first is over just the array's spatial axes, and
perhaps its batch, as a kernel can do it. The second adds up a group's channels in the small result.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_conv._src.accelerate import factors
from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.accelerate.view import View

OPERATIONS = {
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
}
_MIN_CHANNELS = 8  # with fewer, XLA is faster on one sum over a whole image
_MAX_STEPS = 16  # of stages, casts and reshapes that merge into one reduction


def merged(flat: Program, eqn: Any, steps: int = _MAX_STEPS) -> tuple[Any, set[int]]:
    """What the equation reduces, and along which axes, taking in earlier stages of the same.

    Under `vmap`, a bias's gradient is a sum over the batch, and then another over the pixels.
    """
    [atom], axes = eqn.invars, set(map(int, eqn.params["axes"]))
    source = atom
    while steps and (earlier := flat.producer(source)) and len(flat.readers[source]) == 1:
        steps -= 1
        if earlier.primitive is eqn.primitive and earlier.params.get("out_sharding") is None:
            inner, inner_axes = merged(flat, earlier, steps)
            kept = [axis for axis in _long(inner.aval.shape) if axis not in inner_axes]
            places = dict(zip(_long(atom.aval.shape), kept, strict=True))
            return inner, inner_axes | {places[axis] for axis in axes if axis in places}
        if not (_only_changes_unit_axes(earlier) or _only_rounds(earlier)):
            break
        [source] = earlier.invars
    return atom, axes


def reduce(operation: Any, view: View, axes: Collection[int], shape: Sequence[int]) -> View:
    """The view reduced along these axes, as a value of this shape."""
    result = _as_one_dx(view, axes) if operation is lax.reduce_sum else None
    result = result or _in_stages(operation, view, axes)
    kept = [axis for axis in _long(view.shape) if axis not in axes]
    return result.moved(dict(zip(kept, _long(shape), strict=True)), shape)


def _as_one_dx(view: View, axes: Collection[int]) -> View | None:
    """The gradient of upsampling sums runs of neighbouring pixels, which the layer's `dx` can."""
    if (summed := view.summed) is None:
        return None
    layout, counts = factors.without(view.axes, axes), []
    for each, left in zip(view.axes, layout, strict=True):
        run = each[len(left) :]
        if each[: len(left)] != left or (run and not left):
            return None
        counts += factors.shape_of([run])
    images, *pixels, channels = counts
    if (images, channels) != (1, 1) or (array := summed(pixels)) is None:
        return None

    def further(more: Sequence[int]) -> Any:
        return summed([a * b for a, b in zip(pixels, more, strict=True)])

    return View(array, layout, view.shape, leads=True, summed=further)


def _in_stages(operation: Any, view: View, axes: Collection[int]) -> View:
    array, first = view.array, _pixel_axes(view, axes)
    layout = tuple(each for i, each in enumerate(view.axes) if i not in first)
    has_second = any(factor.axis in axes for factor in factors.flat(layout))
    widens = first and has_second and operation is lax.reduce_sum and _is_narrow(array.dtype)
    if widens:  # or the first stage would round, or overflow
        array = array.astype(jnp.float32)
    if first:
        array = operation(array, first)
    if has_second:
        array, layout = _reduce_factors(operation, array, layout, axes)
    return View(array.astype(view.array.dtype) if widens else array, layout, view.shape, leads=True)


def _pixel_axes(view: View, axes: Collection[int]) -> list[int]:
    """The array's axes for the first stage. There are none unless all the pixels are reduced."""
    covered = [all(factor.axis in axes for factor in each) for each in view.axes]
    if not any(view.axes[1:-1]) or not all(covered[1:-1]):
        return []
    batch, *_, channels = view.axes
    first = list(range(0 if batch and covered[0] else 1, len(covered) - 1))
    if channels and covered[-1] and (all(covered) or _is_few(view.array.shape[-1])):
        first.append(len(covered) - 1)
    return first


def _reduce_factors(
    operation: Any, array: Any, layout: factors.Axes, axes: Collection[int]
) -> tuple[Any, factors.Axes]:
    split: list[factors.Factors] = []
    for each in layout:
        split += factors.apart([each]) if any(f.axis in axes for f in each) else [each]
    gone = tuple(i for i, each in enumerate(split) if each and each[0].axis in axes)
    array = operation(lax.reshape(array, factors.shape_of(split)), gone)
    pairs = zip(layout, factors.without(layout, axes), strict=True)
    layout = tuple(left for each, left in pairs if left or not each)
    return lax.reshape(array, factors.shape_of(layout)), layout


def _only_changes_unit_axes(eqn: Any) -> bool:
    if eqn.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim") or len(eqn.invars) > 1:
        return False
    if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None:
        return False
    return factors.differ_by_unit_axes(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape)


def _only_rounds(eqn: Any) -> bool:
    if eqn.primitive is not lax.convert_element_type_p:
        return False
    return eqn.invars[0].aval.dtype == jnp.float32 and _is_narrow(eqn.outvars[0].aval.dtype)


def _long(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _is_few(channels: Any) -> bool:
    return not isinstance(channels, int) or channels < _MIN_CHANNELS
