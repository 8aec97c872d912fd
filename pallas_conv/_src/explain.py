"""Tells what would run each convolution of a function, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend import core

from pallas_conv._src import api, primitive
from pallas_conv._src import device as devices
from pallas_conv._src.call import Call
from pallas_conv._src.problem import Problem


@dataclasses.dataclass(frozen=True)
class ExplainedPlan:
    algorithm: str
    reason: str
    _problem: Problem = dataclasses.field(repr=False)


class Explanation(tuple[ExplainedPlan, ...]):
    """One plan for each convolution, in the order of the program. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no convolutions"
        rows = [("#", "x", "w", "options", "algorithm", "reason")]
        rows += [(str(i), *_cells(p._problem), p.algorithm, p.reason) for i, p in enumerate(self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, device: str | None = None) -> Explanation:
    """The plan for each convolution in `fn(*args)`, found by tracing it: nothing runs.

    Args:
      fn: a JAX function. Convolutions inside `jit`, `scan`, `cond` and the like are found too.
      *args: its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
      device: a device to plan for, such as "H100", instead of the one attached.

    Returns:
      A printable sequence of plans, each with an `algorithm` and a `reason`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, as in explain(f, x, w); got {type(fn).__name__}")
    target = None if device is None else devices.named(device)
    jaxpr = jax.make_jaxpr(fn)(*args)
    spread = any(map(_is_spread, jax.tree.leaves((args, jaxpr.consts))))
    return Explanation(_plans(jaxpr, target, spread))


def _plans(jaxpr: Any, target: devices.Device | None, spread: bool) -> Iterator[ExplainedPlan]:
    spread = spread or any(map(_spreads, jaxpr.eqns))
    for eqn in jaxpr.eqns:
        if eqn.primitive is primitive.conv_p:
            with eqn.ctx.manager:  # for the mesh, and any abstract device, that it was traced under
                mesh = jax.sharding.get_abstract_mesh()
                partitioned = spread if mesh.empty else primitive.is_partitioned(mesh)
                plan = _plan(eqn.params["call"], target or devices.current(), partitioned)
            yield plan
        elif eqn.primitive is lax.conv_general_dilated_p:
            problem = api.describe(eqn, "xla", interpret=False).problem
            yield ExplainedPlan("xla", "it calls jax.lax, not pallas_conv", problem)
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _plans(inner, target, spread)


def _plan(call: Call, target: devices.Device, partitioned: bool) -> ExplainedPlan:
    plan = primitive.choose(call, target, partitioned)
    reason = plan.reason
    if call.unfused:
        reason += f"; the activation is not fused, and runs after the kernel: {call.unfused}"
    return ExplainedPlan(plan.algorithm, reason, call.problem)


def _spreads(eqn: Any) -> bool:
    """Whether an equation, such as a `jit` or a sharding constraint, names several devices."""
    return any(map(_is_spread, jax.tree.leaves(dict(eqn.params))))


def _is_spread(value: Any) -> bool:
    """Whether an array or a sharding lies on several devices."""
    if isinstance(value, jax.core.Tracer):
        return False
    sharding = getattr(value, "sharding", value)
    return isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices > 1


def _cells(problem: Problem) -> tuple[str, str, str]:
    """The input, the weights, and the options that differ from their defaults."""
    options = [
        f"{name} {_by(values)}"
        for name in ("stride", "dilation", "lhs_dilation")
        if set(values := [getattr(axis, name) for axis in problem.axes]) - {1}
    ]
    if problem.groups != 1:
        options.append(f"groups {problem.groups}")
    return f"{problem.dtype} {_by(problem.x_shape)}", _by(problem.w_shape), ", ".join(options)


def _by(sizes: Any) -> str:
    return "×".join(map(str, sizes))
