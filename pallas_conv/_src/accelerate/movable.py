"""Which of a program's equations may move into a kernel."""

from typing import Any

from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.elementwise import tracing


def is_step(eqn: Any) -> bool:
    return tracing.is_elementwise(eqn) and not obstacle(eqn)


def obstacle(eqn: Any) -> str | None:
    """Why an equation cannot be a step, though it may be elementwise."""
    # Inside a layer's `custom_jvp` it would be linearised, and `vmap` cannot batch that.
    if "custom_vjp_call" in (jaxprs.name(eqn), *jaxprs.primitive_names(*jaxprs.callees(eqn))):
        return "it has a custom_vjp"
    return tracing.obstacle(eqn)
