"""Holds what kernels are built from: here what every GPU shares, and in `sm90` Hopper's own."""

from pallas_conv._src.jax_compat import private

if reason := private.why_lost("kernels"):
    raise ImportError(reason)
