"""Lets `jax.experimental.jet` through the `custom_jvp` function around a fused layer."""

from typing import Any

from jax.extend import core
from jax.interpreters import mlir

from pallas_conv._src.jax_compat import private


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
