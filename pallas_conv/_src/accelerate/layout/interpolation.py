"""Runs linear or cubic upsampling as one transposed depthwise layer, in place of two products.

    t = dot_general(x, rows)                y = pallas_conv(x, taps of rows × taps of columns)
    y = dot_general(t, columns)       →     y = y × scales at the edges

So it has a prologue and an epilogue like any layer, and nothing is transposed.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_conv._src.accelerate.graph import Node, Value
from pallas_conv._src.accelerate.layout import factors
from pallas_conv._src.accelerate.layout.view import Interpolated, View
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.patterns import interpolation
from pallas_conv._src.accelerate.patterns.interpolation import Filter
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec.dtypes import FLOAT32
from pallas_conv._src.spec.problem import Axis, Problem


def replace(product: Node, view_of: Callable[[Value], View], options: Options) -> View | None:
    """Binds the primitive in the product's place, if that upsamples the pixels of a layer."""
    if not any(view_of(value).leads for value in product.inputs):
        return None
    if (found := interpolation.find(product)) is None:
        return None
    side = found.image
    image, rank = view_of(side.value).transposed(side.kept + side.summed), side.value.ndim
    resized = factors.of_axis(rank - 1, image.shape)
    if not (
        image.leads and image.is_whole and resized in image.axes[1:-1] and len(image.axes) <= 5
    ):
        return None

    position, earlier = image.axes.index(resized), image.interpolated
    can_join = earlier and earlier.is_gradient == found.is_gradient and side.value.use_count == 1
    if not earlier or not can_join or position in earlier.filters:
        earlier = Interpolated(image.array, {}, found.is_gradient)
    both = earlier._replace(filters={**earlier.filters, position: found.filter})

    array = _run(both, options)
    shape = (*image.shape[:-1], array.shape[position])
    layout = [rank - 1 if each == resized else each for each in image.axes]
    result = View.laid_out(array, layout, shape, leads=True, interpolated=both, origin=product)
    return result.transposed((rank - 1, *range(rank - 1))) if found.is_swapped else result


def _run(work: Interpolated, options: Options) -> jax.Array:
    image, dtype = work.array, work.array.dtype
    batch, *sizes, channels = image.shape
    axes, taps, scales = zip(*_for_each_axis(work.filters, sizes), strict=True)
    w = functools.reduce(np.multiply.outer, taps).astype(dtype)
    weights = lax.broadcast_in_dim(w, (*w.shape, 1, channels), range(w.ndim))
    spread = (lax.expand_dims(each, (0, len(sizes) + 1)) for each in jnp.ix_(*scales))
    scale = functools.reduce(lax.mul, spread)

    problem = Problem(batch, axes, channels, channels, channels, dtype, out_dtype=FLOAT32)
    # `jax.image.resize` asks for this precision, so no kernel may round its inputs to TF32.
    precision = (lax.Precision.HIGHEST,) * 2
    call = Call.of(problem, precision, interpret=options.interpret, origin="resize")
    if work.is_gradient:
        dy = (image.astype(FLOAT32) * scale).astype(dtype)
        return primitive.bind(call.computing("x", dtype, out_sharding=None), dy, weights)[0]
    return (primitive.bind(call, image, weights)[0] * scale).astype(dtype)


def _for_each_axis(filters: Mapping[int, Filter], sizes: list[int]) -> list[Filter]:
    one = np.ones(1, np.float32)
    return [filters.get(i) or Filter(Axis(size), one, one) for i, size in enumerate(sizes, start=1)]
