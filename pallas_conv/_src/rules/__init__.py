"""The primitive's rules. Importing them registers them with JAX."""

from pallas_conv._src.rules import batching, derivatives, lowering

__all__ = ["batching", "derivatives", "lowering"]
