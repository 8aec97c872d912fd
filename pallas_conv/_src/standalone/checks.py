"""The argument check that the copies share."""

import numpy as np

from pallas_conv._src.spec.elementwise.program import NUMBERS


def check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype not in NUMBERS:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or int32; got {dtype}")
