"""Traces a plan's launch without its body, to check its TMA descriptors before the driver does."""

import functools
from collections.abc import Iterable, Iterator

import jax

from pallas_conv._src.jax_compat.settings import kernel_settings
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.util.warnings import warn


def safely_encoded(plans: Iterable[Plan]) -> Iterator[Plan]:
    """Leaves out the plans with a TMA descriptor that their card's driver would encode wrongly.

    The later plans of such a setup go too: few would differ, and each dry run takes time.
    """
    unsafe = set()
    for plan in plans:
        is_at_risk = plan.spec.device.architecture.misencodes_descriptors
        if is_at_risk and (plan.setup in unsafe or not can_launch(plan)):
            unsafe.add(plan.setup)
        else:
            yield plan


@functools.lru_cache(maxsize=4096)
def can_launch(plan: Plan) -> bool:
    """Says whether the driver would take all of a plan's TMA descriptors, and encode them rightly.

    It would abort the process on one that it does not take.
    """
    from pallas_conv._src.blocks.launch import listed_launches  # which needs the kernels to be on
    from pallas_conv._src.blocks.sm90.tma import DescriptorError
    from pallas_conv._src.blocks.sm90.window import has_small_irregular_descriptor

    try:
        with listed_launches() as launches, kernel_settings():
            jax.eval_shape(lambda inputs: plan.launch(inputs), plan.setup.input_types)
    except DescriptorError as error:
        warn(f"leaving out {plan}: {error}")
        return False
    if plan.spec.device.architecture.misencodes_descriptors:
        return not any(has_small_irregular_descriptor(each.resources) for each in launches)
    return True
