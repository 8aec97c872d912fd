"""The blocks that the kernels are built from, for writing kernels of your own.

`copy`, `reorder`, `relayout`, `fill_zero`, `matmul` and the four Winograd stages take whole arrays.
The rest, the `winograd_*_tiles` among them, work inside `launch`.
"""

from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.matrix import MATRIX_LAYOUT, Matrix
from pallas_conv._src.blocks.pointwise import pointwise
from pallas_conv._src.blocks.registers import lane_layout, zeros
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import Buffer, Tile
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.sm90.gemm import accumulator, gemm, gemm_result
from pallas_conv._src.blocks.sm90.pipeline import pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.roles import specialize
from pallas_conv._src.blocks.sm90.window import TmaWindow as Window
from pallas_conv._src.blocks.winograd import (
    winograd_input_tiles,
    winograd_output_tiles,
    winograd_weight_tiles,
)
from pallas_conv._src.standalone.fill import fill_zero
from pallas_conv._src.standalone.matmul import matmul
from pallas_conv._src.standalone.relayout import relayout
from pallas_conv._src.standalone.reorder import copy, reorder
from pallas_conv._src.standalone.winograd import (
    winograd_input,
    winograd_matmul,
    winograd_output,
    winograd_weights,
)

__all__ = [
    "MATRIX_LAYOUT",
    "Buffer",
    "Matrix",
    "Ring",
    "Schedule",
    "Tile",
    "Window",
    "accumulator",
    "copy",
    "fill_zero",
    "gemm",
    "gemm_result",
    "lane_layout",
    "launch",
    "matmul",
    "pipeline",
    "pointwise",
    "relayout",
    "reorder",
    "slide",
    "specialize",
    "winograd_input",
    "winograd_input_tiles",
    "winograd_matmul",
    "winograd_output",
    "winograd_output_tiles",
    "winograd_weight_tiles",
    "winograd_weights",
    "zeros",
]
