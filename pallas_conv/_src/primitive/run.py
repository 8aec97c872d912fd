"""Runs a call by a plan, on one device."""

import functools
from collections.abc import Collection

import jax
import numpy as np

from pallas_conv._src.kernels.kernel import Inputs
from pallas_conv._src.planner import execute
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import xla
from pallas_conv._src.primitive.call import Call


def run(plan: Plan, platforms: Collection[str], call: Call, *arrays: jax.Array) -> list[jax.Array]:
    """The primitive's results, from arrays in the caller's layout."""
    if call.epilogue.stats and (plan.separate_stats or not plan.kernel):
        return call.with_separate_stats(functools.partial(run, plan, platforms), *arrays)
    if not plan.kernel:
        return xla.run(call, platforms, *arrays)

    lhs, rhs, *operands = arrays
    lhs_order, rhs_order, result_order = map(call.order, call.roles)
    outputs = execute.run(
        plan, Inputs(lhs.transpose(lhs_order), rhs.transpose(rhs_order), operands)
    )
    back = np.argsort(result_order).tolist()
    results = [array.transpose(back) for array in (outputs.result, *outputs.saved)]
    return results if outputs.stats is None else [*results, outputs.stats]
