"""The rules for `jet` and `checkify`, which must see each operation that a kernel would hide."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.checkify import float_checks
from jax.extend import core

from pallas_conv._src.jax_compat.private import checkify, jet
from pallas_conv._src.primitive import derivatives
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.primitive import bind, conv_p

type Plain = Callable[..., list[jax.Array]]  # computes a primitive from (call, *arrays)


def register(primitive: core.Primitive, plain: Plain) -> None:
    """Gives a primitive both rules, under which it runs as `plain` does."""
    if jet:
        jet.jet_rules[primitive] = functools.partial(_taylor, plain)
    if checkify:
        checkify.error_checks[primitive] = functools.partial(_check, plain)


def _taylor(plain: Plain, primals: Sequence[jax.Array], series: Any, *, call: Any) -> Any:
    return jet.jet(functools.partial(plain, call), primals, series, factorial_scaled=False)


def _check(plain: Plain, context: Any, error: Any, enabled: Any, *arrays: Any, call: Any) -> Any:
    jaxpr = jax.make_jaxpr(functools.partial(plain, call))(*arrays)
    return checkify.checkify_jaxpr(context, jaxpr, enabled, error, *arrays)


def _conv_taylor(primals: Sequence[jax.Array], series: Any, *, call: Call) -> Any:
    """Returns a product's Taylor coefficients, which are the convolution of its factors'."""
    if not call.is_bilinear:
        return _taylor(derivatives.unfused, primals, series, call=call)
    a, b = ([primal, *terms] for primal, terms in zip(primals, series, strict=True))
    value, *terms = (
        sum(bind(call, a[i], b[order - i])[0] for i in range(order + 1)) for order in range(len(a))
    )
    return [value], [terms]


def _conv_check(context: Any, error: Any, enabled: Any, *arrays: jax.Array, call: Call) -> Any:
    if call.is_bilinear or enabled.isdisjoint(float_checks):
        return checkify.nan_error_check(conv_p, context, error, enabled, *arrays, call=call)
    return _check(derivatives.unfused, context, error, enabled, *arrays, call=call)


if jet:
    jet.jet_rules[conv_p] = _conv_taylor
if checkify:
    checkify.error_checks[conv_p] = _conv_check
