"""What every pass is told, beside its graph."""

import dataclasses
from collections.abc import Hashable


@dataclasses.dataclass(frozen=True)
class Options:
    interpret: bool = False
    fast_math: bool = False  # a rewrite may lose accuracy
    precision: Hashable = None  # for the layers that name none, as lax's equations hold it
    # A float32 value may be stored in the 16 bits that layers round it to. See `precision.py`.
    stores_rounded: bool = False
    # No checkpoint's policy will look for a name. See `identities.py`.
    drops_names: bool = False
    # The arguments are whole buffers that XLA cannot fold, as those of the outermost function are.
    has_parameters: bool = False
