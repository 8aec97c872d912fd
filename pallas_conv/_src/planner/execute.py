"""Runs a kernel's plan, on channels-last arrays."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import jax

from pallas_conv._src.jax_compat.settings import kernel_settings
from pallas_conv._src.kernels.kernel import Inputs, Outputs
from pallas_conv._src.planner import search
from pallas_conv._src.planner.inputs import types
from pallas_conv._src.planner.plan import Plan, setups
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.util.warnings import warn

_FALLBACK_COLUMNS = 2  # the direct kernel's code is unrolled over its columns


def run(plan: Plan, inputs: Inputs) -> Outputs:
    """Without what the plan leaves to XLA: the inputs are those of its `setup.fused`."""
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
    prologue_operands = [
        () if source is None else _reshaped(inputs.prologue_operands[source], prologue.program)
        for source, prologue in zip(rewrite.sources, spec.prologues, strict=True)
    ]
    operands = _reshaped(inputs.operands, spec.epilogue)
    rewritten = Inputs(lhs, rhs, operands, prologue_operands, inputs.first_attempt)
    outputs = kernel.run(spec, plan.config, allocation, rewritten, interpret=plan.interpret)
    saved = list(map(rewrite.result, outputs.saved))
    return outputs._replace(result=rewrite.result(outputs.result), saved=saved)


def _reshaped(operands: Sequence[Source], program: Elementwise) -> list[Source]:
    pairs = zip(operands, program.operands, strict=True)
    return [operand.reshape(kind.shape) for operand, kind in pairs]


def _nan_fallback(plan: Plan) -> Plan:
    """It almost never has work to do, so it must be quick to compile and quick to skip."""
    ways = (way for way in setups(plan.setup.fused) if way.kernel.is_nan_fallback)
    plans = (each for each in search.ranked_among(ways) if not each.config.tiles_per_cta)
    return next(safely_encoded(map(_narrowed, plans))).replace(interpret=plan.interpret)


def _narrowed(plan: Plan) -> Plan:
    columns = min(plan.config.columns, _FALLBACK_COLUMNS)
    return plan.replace(config=dataclasses.replace(plan.config, columns=columns))


def safely_encoded(plans: Iterable[Plan]) -> Iterator[Plan]:
    """Leaves out the plans with a TMA descriptor that their card's driver would encode wrongly.

    The later plans of such a setup go too: few would differ, and each takes time to rehearse.
    """
    unsafe = set()
    for plan in plans:
        is_at_risk = plan.spec.architecture.misencodes_descriptors
        if is_at_risk and (plan.setup in unsafe or not can_launch(plan)):
            unsafe.add(plan.setup)
        else:
            yield plan


@functools.lru_cache(maxsize=4096)
def can_launch(plan: Plan) -> bool:
    """Whether the driver would take all its TMA descriptors, and encode them rightly.

    It would abort the process on one that it does not take.
    """
    from pallas_conv._src.blocks.launch import rehearsal  # which needs the kernels to be on
    from pallas_conv._src.blocks.sm90.tma import DescriptorError
    from pallas_conv._src.blocks.sm90.window import has_small_irregular_descriptor

    try:
        with rehearsal() as launches, kernel_settings():
            jax.eval_shape(functools.partial(_launch, plan), types(plan.setup.fused))
    except DescriptorError as error:
        warn(f"leaving out {plan}: {error}")
        return False
    if plan.spec.architecture.misencodes_descriptors:
        return not any(has_small_irregular_descriptor(each.resources) for each in launches)
    return True
