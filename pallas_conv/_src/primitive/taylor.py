"""The primitive under `jax.experimental.jet`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from pallas_conv._src.primitive import derivatives, primitive
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.util.private import jet


def _taylor(primals: Sequence[jax.Array], series: Sequence[Any], *, call: Call) -> Any:
    """A product's Taylor coefficients are the convolution of its factors'."""
    if not call.is_bilinear:
        everything = range(len(primals))
        plain = functools.partial(derivatives.unfused, call, primals, everything)
        return jet.jet(plain, primals, series, factorial_scaled=False)
    a, b = ([primal, *terms] for primal, terms in zip(primals, series, strict=True))
    value, *terms = (
        sum(primitive.bind(call, a[i], b[order - i])[0] for i in range(order + 1))
        for order in range(len(a))
    )
    return [value], [terms]


def _process_custom_jvp_call(trace: Any, *args: Any, **params: Any) -> Any:
    """JAX's own does not enter its trace, and so fails on any `custom_jvp`: a fused layer too."""
    with core.set_current_trace(trace):
        return _without_trace(trace, *args, **params)


if jet:
    jet.jet_rules[primitive.conv_p] = _taylor
    _without_trace = jet.JetTrace.process_custom_jvp_call
    jet.JetTrace.process_custom_jvp_call = _process_custom_jvp_call
