"""Brings a prologue the operands that have one value for each pixel, such as a layer norm's mean.

XLA packs them side by side into the smallest pixels that a copy can move. So one more box, with the
same pixels as the input's, holds them all.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import memref, vector

from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.shared import Box, Layout, StridedView, Tile, inline
from pallas_conv._src.blocks.window import Window, origin
from pallas_conv._src.spec.dtypes import FLOAT32
from pallas_conv._src.spec.problem import channel_multiple

PIXEL_AXES = 4  # image, plane, row and column. Those after them count the channels
WIDTH = channel_multiple(FLOAT32)  # the values of a packed pixel


def box_beside(box: Box) -> Box:
    """Returns the box of packed values whose rows are those of the input's `box`."""
    order = (*(axis for axis in box.order if axis < PIXEL_AXES), PIXEL_AXES)
    packed = Box((*box.block[:PIXEL_AXES], WIDTH), order, FLOAT32, swizzle=None)
    return dataclasses.replace(packed, row_multiple=box.row_multiple)


def window_beside(window: Window, operands: Sequence[jax.Array]) -> Window:
    """Packs the operands, and makes the window that loads the same pixels as the input's."""
    shape, box = (*window.shape[:PIXEL_AXES], 1), box_beside(window.box)
    columns = [jnp.broadcast_to(each.astype(FLOAT32), shape) for each in operands]
    columns += [jnp.zeros(shape, FLOAT32)] * (WIDTH - len(columns))
    lows = window.low[:PIXEL_AXES]

    def index_map(*index: Any) -> tuple[Index, ...]:
        starts = zip(origin(window, index), lows, strict=False)
        return (*(start + low for start, low in starts), 0)

    pixels = (pl.Element(size, (low, 0)) for size, low in zip(box.block, lows, strict=False))
    return Window(
        window.copies,
        jnp.concatenate(columns, axis=-1),
        pl.BlockSpec((*pixels, WIDTH), index_map),
        step=(*window.step[:PIXEL_AXES], 1),
        order=box.order,
        padding=window.padding,
    )


def spread(packed: Tile, number: int, chunk: Matrix, layout: Layout) -> jax.Array:
    """Reads a matrix like the input's `chunk`, with each pixel's value of one operand."""
    slot, (rows, _) = packed.slot, chunk.shape
    if interpreting():
        values = Matrix.of(packed).rows(chunk.first_row, rows)._interpreted()
        return jnp.broadcast_to(values[:, number, None], chunk.shape)

    def load(ref: ir.Value) -> mgpu.FragmentedArray:
        own = layout.to_mgpu()
        kind = own.registers_element_type(ir.F32Type.get())
        rows = (row for row, _ in own.thread_idxs(chunk.shape))
        loaded = [vector.broadcast(kind, memref.load(ref, [row])) for row in rows]
        registers = np.array(loaded, object).reshape(own.registers_shape(chunk.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=own, _is_signed=None)

    view = StridedView(slot.ref, slot.offset + chunk.first_row * WIDTH + number, (rows,), (WIDTH,))
    return inline(load, view, result=plgpu.ShapeDtypeStruct(chunk.shape, FLOAT32, layout))
