"""Whole models in plain Flax and Equinox, timed with and without `pallas_conv.accelerate`."""
