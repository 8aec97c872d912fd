"""The blocks that the kernels are built from, for writing kernels of your own.

`copy`, `reorder`, `fill_zero` and `matmul` take whole arrays. The rest work inside `launch`.
"""

from pallas_conv._src.arrays.fill import fill_zero
from pallas_conv._src.arrays.matmul import matmul
from pallas_conv._src.arrays.reorder import copy, reorder
from pallas_conv._src.blocks.gemm import MATRIX_LAYOUT, Matrix, accumulator, gemm, gemm_result
from pallas_conv._src.blocks.launch import launch
from pallas_conv._src.blocks.pipeline import pipeline
from pallas_conv._src.blocks.pointwise import pointwise
from pallas_conv._src.blocks.registers import lane_layout, zeros
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import Buffer, Tile
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.window import Window

__all__ = [
    "MATRIX_LAYOUT",
    "Buffer",
    "Matrix",
    "Ring",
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
    "reorder",
    "slide",
    "zeros",
]
