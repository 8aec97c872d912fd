"""Tells apart the images of a tile, whose pixels take turns: pixel `p` is of image `p % images`."""

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.matrix import ACC_LAYOUT
from pallas_conv._src.blocks.shared import Layout, StridedView, Tile, inline, signedness

# These divide a run of 8 pixels, so every run of a tile has the same images in the same places.
COUNTS = (1, 2, 4, 8)


def spread(vectors: Tile, shape: tuple[int, ...], layout: Layout, pixel_axis: int) -> jax.Array:
    """Reads a matrix that gives each pixel its own image's vector, from `images × channels`.

    Any axes between those two have length 1.
    """
    images, *_, channels = vectors.shape
    runs = shape[pixel_axis] // images
    if interpreting():
        rows = jnp.tile(vectors.read(layout).reshape(images, channels), (runs, 1))
        return rows.T if pixel_axis else rows

    view = vectors._strided_view()
    sizes, strides, transfer = (runs, 1, images, channels), (0, 0, view.strides[0], 1), layout
    if pixel_axis:  # a thread's neighbours are then not neighbours in memory
        sizes, strides = (1, runs, channels, images), (0, 0, 1, view.strides[0])
        transfer = ACC_LAYOUT

    def load(ref: ir.Value) -> mgpu.FragmentedArray:
        options = {"is_signed": signedness(vectors.dtype), "layout": transfer.to_mgpu()}
        return mgpu.FragmentedArray.load_tiled(ref, swizzle=16, optimized=False, **options)

    result = plgpu.ShapeDtypeStruct(shape, vectors.dtype, transfer)
    repeated = StridedView(view.ref, view.offset, sizes, strides)
    return plgpu.layout_cast(inline(load, repeated, result=result), layout)


def of_each_pixel(
    images: int, shape: tuple[int, ...], layout: Layout, pixel_axis: int
) -> jax.Array:
    """Returns a matrix with the number of each pixel's image."""
    return plgpu.broadcasted_iota(jnp.int32, shape, pixel_axis, layout=layout) & (images - 1)
