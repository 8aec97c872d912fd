"""What a traced function's derivative may have that its arithmetic lacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_conv._src.util import jaxprs


def has_own_derivative(jaxpr: Any) -> bool:
    return not {"stop_gradient", "custom_vjp_call"}.isdisjoint(jaxprs.primitive_names(jaxpr))


def has_forward_rule(jaxpr: Any) -> bool:
    """A custom derivative's rule also gives the value, which need not be its function's."""
    calls = (eqn for eqn in jaxprs.equations(jaxpr) if jaxprs.name(eqn) in jaxprs.CUSTOM_CALLS)
    return not all(map(is_relu, calls))


def is_relu(eqn: Any) -> bool:
    """Whether this calls `jax.nn.relu`, whose slope at zero `jnp.maximum` lacks."""
    is_unary = len(eqn.invars) == len(eqn.outvars) == 1  # `checkify` adds its errors to both
    return is_unary and jaxprs.name(eqn) == "custom_jvp_call" and _source(eqn) == _relu_source()


@functools.cache
def _relu_source() -> str:
    return _source(jax.make_jaxpr(jax.nn.relu)(0.0).eqns[0])


def _source(custom_jvp_call: Any) -> str:
    """The name, file and line of the function."""
    return jaxprs.callees(custom_jvp_call)[0].debug_info.func_src_info


def recomputed_jvp(
    fn: Callable[..., jax.Array], primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> jax.Array:
    """The backward pass repeats `fn`, so that it keeps none of its float32 values."""
    # Under `jax_remat3`, a checkpoint's `jvp` cannot be transposed, but its linearisation can.
    _, linear = jax.linearize(jax.checkpoint(fn, prevent_cse=False), *primals)
    return linear(*tangents)
