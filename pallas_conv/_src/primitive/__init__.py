"""The JAX primitive. Importing its rules registers them."""

from pallas_conv._src.primitive import batching, derivatives, lowering

__all__ = ["batching", "derivatives", "lowering"]
