"""The convolution kernels. `kernel` says what one is, and `registry` lists them."""
