"""Convolves directly, with a tile of outputs in registers and a window that slides along it.

Threads are spread over rows, images and output channels, and each holds a run of columns. In a
depthwise layer an output channel reads the input channel beside it. Any other group size works
too, more slowly: each thread then gathers the channels of its own group, one after another.
"""
