"""The second pass: algebra on the sums over a layer's pixels, so that kernels can make them all.

Each rewrite leaves fewer passes over memory, so it also pays where XLA makes the sums in the end.
"""

from typing import Any

from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.accelerate.sums import duplicates, joins, linear, maxima, variances
from pallas_conv._src.accelerate.sums.pixels import PixelSums

_REWRITES = (variances, maxima, duplicates, linear, joins, duplicates)


def simplify(jaxpr: Any) -> Any:
    """An equal jaxpr. The convolutions must be channels-last."""
    sums = PixelSums(Program(jaxpr))
    for rewrite in _REWRITES:
        if edits := rewrite.edits(sums):
            jaxpr = sums.flat.edited(edits)
            sums = PixelSums(Program(jaxpr))
    return jaxpr
