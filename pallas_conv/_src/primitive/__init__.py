"""The JAX primitives. Importing their rules registers them."""

from pallas_conv._src.primitive import batching, checks, derivatives, foreach, lowering, taylor
from pallas_conv._src.primitive.pooling import rules as pool_rules

__all__ = ["batching", "checks", "derivatives", "foreach", "lowering", "pool_rules", "taylor"]
