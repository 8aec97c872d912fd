"""The package's warnings, which one filter can silence or raise."""

import warnings


def warn(message: str) -> None:
    warnings.warn(f"pallas_conv: {message}", RuntimeWarning, stacklevel=2)
