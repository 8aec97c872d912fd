"""Direct convolution: a tile of outputs in registers, and a window that slides along its rows.

Threads are spread over rows, images and output channels, and each holds a run of columns. In a
depthwise layer an output channel reads the input channel beside it. Any other group size works
too, more slowly: each thread then gathers the channels of its own group, one after another.
"""

from pallas_conv._src.kernels.direct.fprop_sm90 import KERNEL as FPROP_SM90
from pallas_conv._src.kernels.direct.wgrad_sm90 import KERNEL as WGRAD_SM90

__all__ = ["FPROP_SM90", "WGRAD_SM90"]
