"""Runs a convolution's kernel on channels-last arrays, and then its NaN fallback if it has one."""

import dataclasses

from pallas_conv._src.kernels.kernel import Inputs, Outputs
from pallas_conv._src.planner import dry_run, search
from pallas_conv._src.planner.plan import Plan, setups

_FALLBACK_COLUMNS = 2  # the fallback's code is unrolled over its columns


def run(plan: Plan, inputs: Inputs) -> Outputs:
    """Takes the inputs of `plan.setup.fused`: the caller does what the plan leaves to XLA."""
    outputs = plan.launch(inputs)
    if outputs.met_nan is None:
        return outputs
    return _nan_fallback(plan).launch(inputs._replace(first_attempt=outputs))


def _nan_fallback(plan: Plan) -> Plan:
    """Returns a plan that is quick to compile and to skip, since it almost never has work to do."""
    able = (each for each in setups(plan.setup.fused) if each.kernel.is_nan_fallback)
    plans = (each for each in search.ranked_among(able) if not each.config.tiles_per_cta)
    return next(dry_run.safely_encoded(map(_narrowed, plans))).replace(interpret=plan.interpret)


def _narrowed(plan: Plan) -> Plan:
    columns = min(plan.config.columns, _FALLBACK_COLUMNS)
    return plan.replace(config=dataclasses.replace(plan.config, columns=columns))
