"""Runs a kernel's plan, on channels-last arrays."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_conv._src.kernels.kernel import Inputs, Outputs
from pallas_conv._src.planner import search
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.util.settings import kernel_settings
from pallas_conv._src.util.warnings import warn

_FALLBACK_COLUMNS = 2  # the direct kernel's code is unrolled over its columns


def run(plan: Plan, inputs: Inputs) -> Outputs:
    """Without any stats that the plan leaves to XLA."""
    outputs = _launch(plan, inputs)
    if outputs.met_nan is None:
        return outputs
    return _launch(_nan_fallback(plan), inputs._replace(first_attempt=outputs))


def _launch(plan: Plan, inputs: Inputs) -> Outputs:
    setup = plan.setup
    kernel, spec, rewrite = setup.kernel, setup.spec, setup.rewrite
    allocation = kernel.allocate(spec, plan.config)
    if allocation is None:
        raise ValueError(f"{plan} does not fit {spec.device.name}")
    lhs, rhs = rewrite.inputs(inputs.lhs, inputs.rhs)
    shapes = (operand.shape for operand in spec.epilogue.operands)
    operands = list(map(jnp.reshape, inputs.operands, shapes))
    rewritten = Inputs(lhs, rhs, operands, inputs.first_attempt)
    outputs = kernel.run(spec, plan.config, allocation, rewritten, interpret=plan.interpret)
    saved = list(map(rewrite.result, outputs.saved))
    return outputs._replace(result=rewrite.result(outputs.result), saved=saved)


def _nan_fallback(plan: Plan) -> Plan:
    """It almost never has work to do, so it must be quick to compile and quick to skip."""
    spec = plan.spec
    if plan.separate_stats:
        spec = spec.replace(epilogue=spec.epilogue.without_stats())
    best = next(each for each in search.ranked(spec, ["direct"]) if not each.config.tiles_per_cta)
    columns = min(best.config.columns, _FALLBACK_COLUMNS)
    narrow = dataclasses.replace(best.config, columns=columns)
    return best.replace(config=narrow, interpret=plan.interpret)


def input_types(plan: Plan) -> Sequence[jax.ShapeDtypeStruct]:
    problem, operands = plan.spec.problem, plan.spec.epilogue.operands
    arrays = [jax.ShapeDtypeStruct(shape, problem.dtype) for shape in problem.input_shapes]
    return arrays + [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]


@functools.lru_cache(maxsize=4096)
def can_launch(plan: Plan) -> bool:
    """Whether the driver would take all its TMA descriptors. It would abort the process if not."""
    from pallas_conv._src.blocks.launch import rehearsal  # which needs the kernels to be on
    from pallas_conv._src.blocks.sm90.tma import DescriptorError

    def call(lhs: jax.Array, rhs: jax.Array, *operands: jax.Array) -> None:
        _launch(plan, Inputs(lhs, rhs, operands))

    try:
        with rehearsal(), kernel_settings():
            jax.eval_shape(call, *input_types(plan))
    except DescriptorError as error:
        warn(f"leaving out {plan}: {error}")
        return False
    return True
