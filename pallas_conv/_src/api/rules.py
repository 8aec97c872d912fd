"""What a traced function's derivative may have that its arithmetic lacks."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import linear_util

from pallas_conv._src.jax_compat import jaxprs

_RELU_RULE = jax.nn.relu.jvp  # type: ignore[attr-defined]
_JAX_CORE = ("jax._src", "jax._src.interpreters")


def has_own_derivative(jaxpr: Any) -> bool:
    return not {"stop_gradient", "custom_vjp_call"}.isdisjoint(jaxprs.primitive_names(jaxpr))


def has_forward_rule(jaxpr: Any) -> bool:
    """Says whether a custom derivative's rule may give another value than its function does."""
    calls = (eqn for eqn in jaxprs.equations(jaxpr) if jaxprs.name(eqn) in jaxprs.CUSTOM_CALLS)
    return not all(map(is_relu, calls))


def is_relu(eqn: Any) -> bool:
    """Says whether this calls `jax.nn.relu`, whose slope at zero `jnp.maximum` lacks."""
    is_unary = len(eqn.invars) == len(eqn.outvars) == 1  # `checkify` adds its errors to both
    if not is_unary or jaxprs.name(eqn) != "custom_jvp_call":
        return False
    # A `custom_jvp` around relu has relu's source too, so only the rule tells the two apart.
    has_relus_rule = any(map(_wraps_relus_rule, jaxprs.parameters(eqn).values()))
    return has_relus_rule and _source(eqn) == _relu_source()


def _wraps_relus_rule(value: Any) -> bool:
    """Says whether this is relu's rule, inside the closures that JAX adds at each bind.

    Tracing the rule would tell too, but would cost as much as tracing the rest of a layer.
    """
    if isinstance(value, linear_util.WrappedFun):
        value = value.f
    if value is _RELU_RULE:
        return True
    if not inspect.isfunction(value) or value.__globals__.get("__package__") not in _JAX_CORE:
        return False
    return any(_wraps_relus_rule(cell.cell_contents) for cell in value.__closure__ or ())


@functools.cache
def _relu_source() -> str:
    return _source(jax.make_jaxpr(jax.nn.relu)(0.0).eqns[0])


def _source(custom_jvp_call: Any) -> str:
    """Returns the name, file and line of the function."""
    return jaxprs.callees(custom_jvp_call)[0].debug_info.func_src_info


def recomputed_jvp(
    fn: Callable[..., jax.Array], primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> jax.Array:
    """Returns a tangent whose backward pass repeats `fn`, and so keeps none of its values."""
    # Under `jax_remat3`, a checkpoint's `jvp` cannot be transposed, but its linearisation can.
    _, linear = jax.linearize(jax.checkpoint(fn, prevent_cse=False), *primals)
    return linear(*tangents)
