"""The JAX primitive. Importing its rules registers them."""

from pallas_conv._src.primitive import batching, checks, derivatives, lowering, taylor

__all__ = ["batching", "checks", "derivatives", "lowering", "taylor"]
