"""`jet` and `checkify` for a primitive that falls back to plain JAX under both."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from pallas_conv._src.jax_compat.private import checkify, jet


def register(primitive: core.Primitive, plain: Callable[..., list[jax.Array]]) -> None:
    """Gives a primitive both rules, by which it is `plain(call, *arrays)`."""

    def taylor(primals: Any, series: Any, call: Any) -> Any:
        return jet.jet(functools.partial(plain, call), primals, series, factorial_scaled=False)

    def check(context: Any, error: Any, enabled: Any, *arrays: jax.Array, call: Any) -> Any:
        jaxpr = jax.make_jaxpr(functools.partial(plain, call))(*arrays)
        return checkify.checkify_jaxpr(context, jaxpr, enabled, error, *arrays)

    if jet:
        jet.jet_rules[primitive] = taylor
    if checkify:
        checkify.error_checks[primitive] = check
