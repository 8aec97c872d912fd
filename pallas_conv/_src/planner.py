"""Chooses what runs a convolution: a kernel and its configuration, or XLA and the reason."""
