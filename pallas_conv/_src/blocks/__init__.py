"""What kernels are built from. This folder has what every GPU shares, and `sm90` Hopper's own."""

from pallas_conv._src.util import private

if private.missing:
    raise ImportError(f"this release of JAX lacks {'; '.join(private.missing)}")
