"""What a caller of `accelerate` asked for."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Options:
    interpret: bool = False
    fast_math: bool = False  # a rewrite may lose accuracy
