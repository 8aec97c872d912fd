"""What kernels are built from. This folder has what every GPU shares, and `sm90` Hopper's own."""

from pallas_conv._src.jax_compat import private

if reason := private.why_lost("kernels"):
    raise ImportError(reason)
