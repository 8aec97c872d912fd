"""What every pass is told, beside its graph."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Options:
    interpret: bool = False
    fast_math: bool = False  # a rewrite may lose accuracy
    # The arguments are whole buffers that XLA cannot fold, as those of the outermost function are.
    has_parameters: bool = False
