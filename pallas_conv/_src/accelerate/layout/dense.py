"""Turns a Dense layer's `dot_general` into a 1×1 layer, in the layout that its input has.

A model may flatten its pixels for the product. The layer keeps them apart, so that no reshape
stands between it and the work on either side.
"""

import math
from collections.abc import Callable, Sequence

import jax

from pallas_conv._src.accelerate.graph import Node, Value
from pallas_conv._src.accelerate.layout import factors
from pallas_conv._src.accelerate.layout.factors import Axes, Factors
from pallas_conv._src.accelerate.layout.view import View
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.patterns.dense import Dense
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec.problem import Axis, Problem

_PIXEL_RANKS = range(2, 5)  # the batch, and one to three spatial axes


def replace(
    product: Node,
    dense: Dense,
    view_of: Callable[[Value], View],
    usual_pixels: Sequence[int],
    options: Options,
) -> View | None:
    """Binds the primitive in the product's place, unless its input would have to be transposed.

    `usual_pixels` is the shape of the latest layer's result, without its channels.
    """
    first, second, is_dw = dense.first, dense.second, dense.computes == "dw"
    pixel_axes, channel_axes = (first.summed, first.kept) if is_dw else (first.kept, first.summed)
    image, rank = view_of(first.value).transposed((*pixel_axes, *channel_axes)), len(pixel_axes)
    if not image.is_whole or factors.flat(image.axes)[-1].axis < rank:
        return None
    pixels = _pixel_layout(image, rank, usual_pixels)
    x = image.arranged((*pixels, _merged(image.shape, start=rank)))

    other, summed = view_of(second.value).transposed(second.summed + second.kept), len(first.summed)
    features = _merged(other.shape, start=summed)
    shape = [side.value.shape[axis] for side in (first, second) for axis in side.kept]
    leading = len(first.kept)
    if is_dw:
        array = _bind(product, dense, x, other.arranged((*pixels, features)), options)
        result = View.of(array.reshape(shape), origin=product)
    else:
        terms = _merged(other.shape[:summed], start=0)
        w = other.arranged((terms, features) if dense.computes == "y" else (features, terms))
        array = _bind(product, dense, x, w.reshape(*[1] * (x.ndim - 2), *w.shape), options)
        layout = (*pixels, _merged(shape, start=leading))
        result = View.laid_out(array, layout, shape, leads=True, origin=product)
    if dense.is_swapped:
        return result.transposed((*range(leading, len(shape)), *range(leading)))
    return result


def _merged(shape: Sequence[int], start: int) -> Factors:
    """Returns one axis of an array that holds all of a value's axes from `start` on."""
    return tuple(factors.flat(factors.plain(shape)[start:]))


def _pixel_layout(image: View, rank: int, usual: Sequence[int]) -> Axes:
    """Returns the layer's batch and spatial axes, in terms of the image's first `rank` axes."""
    *own, channels = image.axes
    is_channels_last = channels == _merged(image.shape, start=rank) and len(own) in _PIXEL_RANKS
    if is_channels_last and image.leads:
        return tuple(own)
    shape = image.shape[:rank]
    # Tokens take the latest layer's shape, since a residual that is added next will have it too.
    has_usual_pixels = math.prod(usual) == math.prod(shape) and len(usual) in _PIXEL_RANKS
    if has_usual_pixels and (found := factors.reshaped(factors.plain(usual), usual, shape)):
        return found
    if is_channels_last:
        return tuple(own)
    return factors.plain(shape) if rank in _PIXEL_RANKS else ((), _merged(shape, start=0))


def _bind(product: Node, dense: Dense, a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    batch, *sizes, width = a.shape
    channels, features = (width, b.shape[-1]) if dense.computes == "dw" else b.shape[-2:]
    axes, dtypes = tuple(map(Axis, sizes)), (a.dtype, product.output.dtype)
    problem = Problem(batch, axes, channels, features, 1, *dtypes, computes=dense.computes)
    call = Call.of(
        problem, product.params["precision"], interpret=options.interpret, origin="dense"
    )
    return primitive.bind(call, a, b)[0]
