"""Implicit GEMM: a convolution as a matrix product on tensor cores, with no patches in memory.

docs/kernels.md has the mapping to M, N and K, and pictures of the halo and of the ping-pong.
"""

from pallas_conv._src.kernels.implicit_gemm.channels_first_sm90 import KERNEL as CHANNELS_FIRST_SM90
from pallas_conv._src.kernels.implicit_gemm.fprop_sm80 import KERNEL as FPROP_SM80
from pallas_conv._src.kernels.implicit_gemm.fprop_sm90 import KERNEL as FPROP_SM90
from pallas_conv._src.kernels.implicit_gemm.wgrad_adjoint_sm90 import KERNEL as WGRAD_ADJOINT_SM90
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm80 import KERNEL as WGRAD_SM80
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90 import KERNEL as WGRAD_SM90

__all__ = [
    "CHANNELS_FIRST_SM90",
    "FPROP_SM80",
    "FPROP_SM90",
    "WGRAD_ADJOINT_SM90",
    "WGRAD_SM80",
    "WGRAD_SM90",
]
