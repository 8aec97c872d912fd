"""Runs a sum, a maximum or a minimum in a layer's layout.

One that covers the pixels takes two stages. The first is over just the array's spatial axes, and
perhaps its batch, as a kernel can do it. The second adds up a group's channels in the small result.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.accelerate.graph import Node
from pallas_conv._src.accelerate.layout import factors
from pallas_conv._src.accelerate.layout.view import Enlargement, View, leader_of
from pallas_conv._src.planner import profit
from pallas_conv._src.util.shapes import long_axes

type Reduce = Callable[[jax.Array, Sequence[int]], jax.Array]

OPERATIONS: dict[str, Reduce] = {
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
}


def run(node: Node, reduce: Reduce, source: View, axes: Collection[int]) -> list[View] | None:
    """Returns the node's result, which is `source` reduced, unless that has no layer's layout."""
    if (view := leader_of([source])) is None:
        return None
    result = _as_one_dx(view, axes) if reduce is lax.reduce_sum else None
    result = result or _in_stages(reduce, view, axes)
    shape, dtype = node.output.shape, node.output.dtype
    kept = [axis for axis in long_axes(view.shape) if axis not in axes]
    result = result.moved(dict(zip(kept, long_axes(shape), strict=True)), shape)
    if result.array.dtype != dtype:  # there was a cast between two stages that are now one
        result = dataclasses.replace(result, array=result.array.astype(dtype), smaller=None)
    return [dataclasses.replace(result, origin=node)]


def _as_one_dx(view: View, axes: Collection[int]) -> View | None:
    """Lets a layer's `dx` sum runs of neighbouring pixels, which is the gradient of upsampling."""
    if (smaller := view.smaller) is None:
        return None
    layout, counts = factors.without(view.axes, axes), []
    for each, left in zip(view.axes, layout, strict=True):
        run = each[len(left) :]
        if each[: len(left)] != left or (run and not left):
            return None
        counts += factors.shape_of([run])
    if layout == view.axes:  # it sums along axes of length 1, such as Equinox's batch
        return View(view.array, layout, view.shape, leads=True, smaller=smaller)
    images, *pixels, channels = counts
    if (images, channels) != (1, 1) or (array := smaller([*map(Enlargement, pixels)])) is None:
        return None

    def further(more: Sequence[Enlargement]) -> jax.Array | None:
        pairs = zip(pixels, more, strict=True)
        return smaller([each._replace(repeats=count * each.repeats) for count, each in pairs])

    return View(array, layout, view.shape, leads=True, smaller=further)


def _in_stages(reduce: Reduce, view: View, axes: Collection[int]) -> View:
    array, first = view.array, _first_stage(view, axes)
    layout = tuple(each for i, each in enumerate(view.axes) if i not in first)
    has_second = any(factor.axis in axes for factor in factors.flat(layout))
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    widens = first and has_second and reduce is lax.reduce_sum and is_narrow
    if widens:  # or the first stage would round, or overflow
        array = array.astype(jnp.float32)
    if first:
        array = reduce(array, first)
    if has_second:
        array, layout = _reduce_factors(reduce, array, layout, axes)
    return View(array.astype(view.array.dtype) if widens else array, layout, view.shape, leads=True)


def _first_stage(view: View, axes: Collection[int]) -> list[int]:
    """Returns the array's axes to reduce first, which are none unless all the pixels are."""
    covered = [all(factor.axis in axes for factor in each) for each in view.axes]
    if not any(view.axes[1:-1]) or not all(covered[1:-1]):
        return []
    batch, *_, channels = view.axes
    first = list(range(0 if batch and covered[0] else 1, len(covered) - 1))
    is_one_stage = all(covered) or not profit.is_worth_summing_apart(view.array.shape[-1])
    if channels and covered[-1] and is_one_stage:
        first.append(len(covered) - 1)
    return first


def _reduce_factors(
    reduce: Reduce, array: jax.Array, layout: factors.Axes, axes: Collection[int]
) -> tuple[jax.Array, factors.Axes]:
    split: list[factors.Factors] = []
    for each in layout:
        split += factors.apart([each]) if any(f.axis in axes for f in each) else [each]
    gone = tuple(i for i, each in enumerate(split) if each and each[0].axis in axes)
    array = reduce(lax.reshape(array, factors.shape_of(split)), gone)
    pairs = zip(layout, factors.without(layout, axes), strict=True)
    layout = tuple(left for each, left in pairs if left or not each)
    return lax.reshape(array, factors.shape_of(layout)), layout
