"""Chooses what runs a convolution, and runs it."""
