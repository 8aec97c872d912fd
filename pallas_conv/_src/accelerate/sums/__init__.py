"""The second pass: algebra on the sums over a layer's pixels, so that kernels can make them all.

No rewrite adds a pass over memory, so none costs time where XLA makes the sums in the end.
None adds a cancellation or an overflow either, unless `fast_math` allows it.
"""

import functools
from typing import Any

from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.accelerate.sums import duplicates, joins, linear, maxima, variances
from pallas_conv._src.accelerate.sums.pixels import PixelSums


def simplify(jaxpr: Any, fast_math: bool = False) -> Any:
    """Returns an equal jaxpr. The convolutions must be channels-last."""
    rewrites = (
        maxima.edits,
        duplicates.edits,
        linear.edits,
        functools.partial(variances.edits, fast_math=fast_math),
        joins.edits,
        duplicates.edits,
    )
    sums = PixelSums(Program(jaxpr))
    for rewrite in rewrites:
        if edits := rewrite(sums):
            jaxpr = sums.flat.edited(edits)
            sums = PixelSums(Program(jaxpr))
    return jaxpr
