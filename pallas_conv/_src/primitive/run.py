"""Runs a call by a plan, on one device."""

import functools
from collections.abc import Collection

import jax
import numpy as np

from pallas_conv._src.kernels.kernel import Inputs, Outputs
from pallas_conv._src.planner import execute
from pallas_conv._src.planner.conv_setup import ConvSetup
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import xla
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec import joined


def run(plan: Plan, platforms: Collection[str], call: Call, *arrays: jax.Array) -> list[jax.Array]:
    """Computes the primitive's results, from arrays in the caller's layout."""
    call, rest = call.with_separate_inputs(arrays, plan.separate_inputs if plan.kernel else None)
    if call.epilogue.stats and (plan.separate_stats or not plan.kernel):
        return call.with_separate_stats(functools.partial(run, plan, platforms), *rest)
    if not plan.kernel:
        return xla.run(call, platforms, *rest)

    inputs = call.inputs(rest)
    lhs_order, rhs_order, result_order = map(call.order, call.roles)
    lhs = jax.tree.map(lambda array: array.transpose(lhs_order), inputs.lhs)
    rhs = jax.tree.map(lambda array: array.transpose(rhs_order), inputs.rhs)
    outputs = run_rewritten(plan, inputs._replace(lhs=lhs, rhs=rhs))
    back = np.argsort(result_order).tolist()
    results = [array.transpose(back) for array in (outputs.result, *outputs.saved)]
    if plan.setup.separate_epilogue:
        return call.finish(results[0], *map(joined.whole, inputs.operands))
    return results if outputs.stats is None else [*results, outputs.stats]


def run_rewritten(plan: Plan, inputs: Inputs) -> Outputs:
    """Runs the kernel inside the plan's outer rewrite."""
    setup: ConvSetup = plan.setup
    outer = setup.outer
    operands = () if setup.separate_epilogue else inputs.operands
    prologue_operands = [() if i is None else inputs.prologue_operands[i] for i in outer.sources]
    rewritten = Inputs(*outer.inputs(inputs.lhs, inputs.rhs), operands, prologue_operands)
    outputs = execute.run(plan, rewritten)
    saved = list(map(outer.result, outputs.saved))
    return outputs._replace(result=outer.result(outputs.result), saved=saved)
