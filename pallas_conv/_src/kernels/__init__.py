"""Holds the kernels. `kernel` says what one is, and `registry` lists them."""
