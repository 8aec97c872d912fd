"""Fast, fused convolutions for JAX, written in Pallas."""

from pallas_conv import blocks
from pallas_conv._src.accelerate import accelerate
from pallas_conv._src.api import conv, conv_general_dilated, conv_transpose
from pallas_conv._src.autotune import autotune
from pallas_conv._src.explain import explain
from pallas_conv._src.quantized import quantized_conv

__all__ = [
    "accelerate",
    "autotune",
    "blocks",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "explain",
    "quantized_conv",
]
