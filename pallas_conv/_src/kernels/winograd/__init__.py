"""Does Winograd's F(2,3) along one axis: an implicit GEMM with two thirds of the products.

The input transform, the four GEMMs and the output transform are one kernel, so transformed
activations never leave the SM. The weights are transformed by a small kernel before it.
"""
