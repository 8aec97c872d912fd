"""The building blocks of the kernels. `pallas_conv.blocks` is their public face."""
