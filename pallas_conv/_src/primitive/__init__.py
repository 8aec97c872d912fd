"""The JAX primitives. Importing their rules registers them."""

from pallas_conv._src.primitive import batching, checks, derivatives, lowering, taylor
from pallas_conv._src.primitive.pooling import lowering as pool_lowering
from pallas_conv._src.primitive.pooling import transformations as pool_transformations

__all__ = [
    "batching",
    "checks",
    "derivatives",
    "lowering",
    "pool_lowering",
    "pool_transformations",
    "taylor",
]
