"""Convolves by implicit GEMM: a matrix product on tensor cores, with no patches in memory.

docs/kernels.md has the mapping to M, N and K, and pictures of the halo and of the ping-pong.
"""
