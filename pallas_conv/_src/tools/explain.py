"""Tells what would run each convolution of a function, and why."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import lax
from jax.interpreters import partial_eval

from pallas_conv._src.accelerate.jit import tracing
from pallas_conv._src.api import equations
from pallas_conv._src.compile.operation import call_in, plan_for
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import primitive, split_pixels
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.pooling.primitive import pool_p
from pallas_conv._src.spec import device as devices
from pallas_conv._src.spec.elementwise.summary import summary
from pallas_conv._src.spec.problem import PaddingMode, Problem

_COLUMNS = ("#", "layer", "pass", "x", "w", "options", "algorithm", "prologue", "fused", "reason")
_POOL_COLUMNS = ("pool", "layer", "pass", "x", "window", "stride", "algorithm", "reason")
_CONVS = (primitive.conv_p, lax.conv_general_dilated_p)
_SCOPES = 2  # the innermost, such as Flax's names for a block and its layer


@dataclasses.dataclass(frozen=True)
class ExplainedPlan:
    algorithm: str
    reason: str
    _problem: Problem = dataclasses.field(repr=False)
    _layer: str = dataclasses.field(repr=False)
    _fused: str = dataclasses.field(default="", repr=False)
    _plan: Plan | None = dataclasses.field(default=None, repr=False, compare=False)
    _prologue: str = dataclasses.field(default="", repr=False)


class Explanation(tuple[ExplainedPlan, ...]):
    """One plan for each convolution, in the order of the program. It prints as a table."""

    _pools: Sequence[tuple[str, ...]] = ()  # the rows of a second table

    def __repr__(self) -> str:
        pools = ["", *_table(_POOL_COLUMNS, self._pools)] if self._pools else []
        if not self:
            return "\n".join(["no convolutions", *pools])
        rows = [
            (str(i), p._layer, *cells(p._problem), p.algorithm, p._prologue, p._fused, p.reason)
            for i, p in enumerate(self)
        ]
        return "\n".join([*_table(_COLUMNS, rows), self._counts(), *pools])

    def _counts(self) -> str:
        """Counts the layers, and the distinct kernels, each of which takes time to compile."""
        on_kernels = [each._plan for each in self if each.algorithm != "xla"]
        layers = _counted(len(self), "layer")
        kernels = _counted(len(set(on_kernels)), "distinct kernel")
        return f"{layers}, {kernels}, {len(self) - len(on_kernels)} left on XLA"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    columns = [
        [cell.ljust(max(map(len, column))) for cell in column]
        for column in zip(heading, *rows, strict=True)
        if any(column[1:])
    ]
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def explain(fn: Callable[..., Any], *args: Any, device: Any = None, **kwargs: Any) -> Explanation:
    """Returns the plan for each convolution in `fn(*args, **kwargs)`, which is traced and not run.

    Args:
      fn: a JAX function. Convolutions inside `jit`, `scan`, `cond` and the like are found too.
      *args: its arguments. A `jax.ShapeDtypeStruct` can stand for an array. Anything that is
        not an array reaches `fn` as it is.
      device: a device to plan for, instead of the one attached: a card's name such as "H100",
        JAX's `device_kind` for it, or a `jax.Device`.
      **kwargs: the keyword arguments of `fn`.

    Returns:
      A printable sequence of plans, each with an `algorithm` and a `reason`. The pools that
      `accelerate` took are printed after them.
    """
    target = None if device is None else devices.named(device)
    return explanation(operations(fn, args, kwargs), target)


def explanation(found: list[tuple[Any, str]], target: devices.Device | None = None) -> Explanation:
    result = Explanation(_explain(*each, target) for each in found if each[0].primitive in _CONVS)
    result._pools = [_pool_cells(*each, target) for each in found if each[0].primitive is pool_p]
    return result


def convolutions(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[tuple[Any, str]]:
    """Returns the equation of each convolution in `fn(*args)`, and its layer's name."""
    return [each for each in operations(fn, args, kwargs) if each[0].primitive in _CONVS]


def operations(fn: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[Any, str]]:
    """Returns the equations of our operations and of lax's convolutions, with their layers."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, as in explain(f, x, w); got {type(fn).__name__}")
    jaxpr = tracing.jaxpr_of(fn, args, kwargs)
    # A gradient leaves convolutions behind whose results nothing reads, and `jit` drops them.
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return list(_walk(live, ()))


def _walk(jaxpr: Any, outer: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    for eqn in jaxpr.eqns:
        stack = eqn.source_info.name_stack.stack
        scopes = (*outer, *(entry.name for entry in stack if type(entry).__name__ == "Scope"))
        if call_in(eqn) or eqn.primitive is lax.conv_general_dilated_p:
            yield eqn, "/".join(scopes[-_SCOPES:])
        for inner in jaxprs.callees(eqn):
            yield from _walk(inner, scopes)


def _plan(eqn: Any, target: devices.Device | None) -> Plan:
    with eqn.ctx.manager:  # for any abstract device that it was traced under
        return plan_for(call_in(eqn), target or devices.explained())


def _explain(eqn: Any, layer: str, target: devices.Device | None) -> ExplainedPlan:
    if eqn.primitive is lax.conv_general_dilated_p:
        problem = equations.describe(eqn, "xla", interpret=False).problem
        return ExplainedPlan("xla", "it calls jax.lax, not pallas_conv", problem, layer)
    call, avals = eqn.params["call"], [var.aval for var in eqn.invars]
    plan = _plan(eqn, target)
    if call.algorithm == "auto" and split_pixels.find_in_types(call, avals, eqn.outvars[0].aval):
        plan = Plan(plan.spec, reason="its pixels are sharded, and XLA exchanges only the borders")
    return _explained(call, plan, layer)


def _explained(call: Call, plan: Plan, layer: str) -> ExplainedPlan:
    reason = plan.reason
    if call.unfused:
        reason += f"; the activation is not fused, and runs after the kernel: {call.unfused}"
    if call.stopped_by:
        reason += f"; fusion stops where {call.stopped_by}"
    if call.prologue_stopped_by:
        work = "other work" if any(call.prologues) else "the work"
        reason += f"; {work} on its input is not fused, as {call.prologue_stopped_by}"
    fused = summary(call.epilogue)
    if call.excess_precision and call.epilogue.saved:
        fused += f", {len(call.result_dtypes)} results"
    return ExplainedPlan(plan.algorithm, reason, call.problem, layer, fused, plan, prologues(call))


def prologues(call: Call) -> str:
    """Describes the prologues, as in "2 joined, shift, silu". For `dw` it names the input."""
    texts = []
    for name, prologue in zip(("x", "dy"), call.prologues, strict=True):
        words = [summary(prologue.program)]
        if count := len(prologue.parts):
            words.insert(0, f"{count} joined" if count > 1 else "slice")
        if text := ", ".join(filter(None, words)):
            texts.append(f"{name}: {text}" if call.problem.computes == "dw" else text)
    return "; ".join(texts)


def cells(problem: Problem) -> tuple[str, ...]:
    """Returns the pass, then its forward convolution's input, weights and unusual options."""
    options = [
        f"{name} {_by(values)}"
        for name in ("upsampling", "stride", "dilation", "lhs_dilation")
        if set(values := [getattr(axis, name) for axis in problem.axes]) - {1}
    ]
    if problem.groups != 1:
        options.append(f"groups {problem.groups}")
    if problem.padding_mode != PaddingMode.ZEROS:
        options.append(f"{problem.padding_mode} padding")
    name = "forward" if problem.computes == "y" else problem.computes
    x = f"{problem.dtype} {_by(problem.x_shape)}"
    return name, x, _by(problem.w_shape), ", ".join(options)


def _pool_cells(eqn: Any, layer: str, target: devices.Device | None) -> tuple[str, ...]:
    call, plan = eqn.params["call"], _plan(eqn, target)
    axes = [call.axes[i] for i in call.pooled]
    return (
        call.operation if call.divisor == 1 else "average",
        layer,
        {"dx": "dx", "dy": "tangent"}.get(call.computes, "forward"),
        f"{call.dtype} {_by(call.x_shape)}",
        _by(axis.taps for axis in axes),
        _by(axis.stride for axis in axes),
        plan.algorithm,
        plan.reason,
    )


def _by(sizes: Any) -> str:
    return "×".join(map(str, sizes))
