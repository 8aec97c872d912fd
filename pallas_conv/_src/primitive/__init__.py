"""The JAX primitives. Importing their rules registers them."""

from pallas_conv._src.primitive import (
    batching,
    checks,
    derivatives,
    lowering,
    optional_lowering,
    taylor,
)
from pallas_conv._src.primitive.pooling import transformations as pool_transformations

__all__ = [
    "batching",
    "checks",
    "derivatives",
    "lowering",
    "optional_lowering",
    "pool_transformations",
    "taylor",
]
