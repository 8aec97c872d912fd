"""The primitive, and the fused layers around it, under `jax.experimental.jet`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from pallas_conv._src.jax_compat import private
from pallas_conv._src.jax_compat.private import jet
from pallas_conv._src.primitive import derivatives, primitive
from pallas_conv._src.primitive.call import Call


def _taylor(primals: Sequence[jax.Array], series: Sequence[Any], *, call: Call) -> Any:
    """Returns a product's Taylor coefficients, which are the convolution of its factors'."""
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


def resume_jet() -> None:
    """Lets `jet` through the `custom_jvp` function whose first statement this is.

    `jet` runs such a function with no current trace, so its first operation would fail. This one
    restores the trace. It is a primitive, so that it stays in the function's jaxpr under `jit`.
    """
    _resume_p.bind()


class _Resume(core.Primitive):
    multiple_results = True

    def bind(self) -> Any:  # type: ignore[override]
        if core.find_top_trace(()) is None:
            # The `bind` of the enclosing `custom_jvp` undoes this when the function returns.
            core.set_current_trace(private.trace_calling_custom_jvp()).__enter__()
        return super().bind()


_resume_p = _Resume("pallas_resume_jet")
_resume_p.def_impl(list)
_resume_p.def_abstract_eval(list)
mlir.register_lowering(_resume_p, lambda ctx: [])

if private.dead_code:
    private.dead_code.dce_rules[_resume_p] = lambda *args: ([], args[-1])  # keeps the equation
if jet:
    jet.jet_rules[primitive.conv_p] = _taylor
