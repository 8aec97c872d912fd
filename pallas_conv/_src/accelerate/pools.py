"""The last pass: lax's max and average pooling, and their gradients, become the primitive's.

It comes after `chains`, so that it sees which arrays are stored anyway.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from pallas_conv._src.accelerate import layers, program
from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.primitive.pooling import primitive
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import tracing
from pallas_conv._src.spec.pooling import MAX_TAPS
from pallas_conv._src.spec.problem import Axis

PRIMITIVES = frozenset({"reduce_window_max", "reduce_window_sum", "select_and_scatter_add"})

_FUSIBLE = {"broadcast_in_dim", "concatenate", "pad", "slice", "transpose", "reduce_sum"}


class _Pool(NamedTuple):
    call: PoolCall
    source: Any  # `x` or `dy`
    result: Any
    x: Any  # of a maximum, whose winners it has

    @property
    def winners_key(self) -> tuple[Any, ...]:
        return self.x, self.call.axes


def evaluate(jaxpr: Any, interpret: bool) -> list[Any]:
    """Runs a jaxpr that has no arguments. What a pool takes in is left behind as dead code."""
    flat = Program(jaxpr)
    pools = {id(eqn): pool for eqn in flat.eqns if (pool := _recognise(flat, eqn, interpret))}
    gradients = {p.winners_key for p in pools.values() if p.x and p.call.computes == "dx"}
    values: layers.Values = dict(flat.constants)
    forward: dict[Any, tuple[PoolCall, list[jax.Array]]] = {}  # with the winners

    def run(pool: _Pool) -> jax.Array:
        source, key = values[pool.source], pool.winners_key
        if key not in gradients:
            return primitive.bind(pool.call, source)[0]
        if key not in forward:  # the two share a call, so that they are planned alike
            forward[key] = (
                pool.call,
                primitive.bind(pool.call, values[pool.x], computes="y_and_winners"),
            )
        call, (y, winners) = forward[key]
        if pool.call.computes == "y":
            return y
        return primitive.bind(call, source, values[pool.x], winners, computes="dx")[0]

    for eqn in flat.eqns:
        if pool := pools.get(id(eqn)):
            with program.scope_of(eqn):
                values[pool.result] = run(pool)
        if not any(var in values for var in eqn.outvars):
            layers.step(eqn, values)
    return layers.read(flat.outputs, values)


def _recognise(flat: Program, eqn: Any, interpret: bool) -> _Pool | None:
    if eqn.primitive.name not in PRIMITIVES or not (axes := _axes(eqn)):
        return None
    source, [result] = eqn.invars[0], eqn.outvars
    call = PoolCall("max", "y", axes, result.aval.dtype, interpret)
    if eqn.primitive is lax.reduce_window_sum_p:
        call = dataclasses.replace(call, operation="sum")
        pool = _sum_gradient(flat, call, source, result) or _sum(flat, call, source, result)
    elif eqn.primitive is lax.reduce_window_max_p:
        pool = _Pool(call, source, result, source)
    else:
        pool = _Pool(dataclasses.replace(call, computes="dx"), source, result, eqn.invars[1])
    return _with_neighbours(flat, pool) if _suits_the_kernel(pool) else None


def _axes(eqn: Any) -> tuple[Axis, ...] | None:
    params, avals = eqn.params, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    sizes = eqn.invars[-1].aval.shape
    taps, strides, padding = map(params.get, ("window_dimensions", "window_strides", "padding"))
    numbers = [*sizes, *taps, *strides, *(edge for edges in padding for edge in edges)]
    if (
        any(map(jax.export.is_symbolic_dim, numbers))
        or any(aval.dtype not in FLOATS or aval.weak_type or not aval.size for aval in avals)
        or {*params.get("base_dilation", ()), *params.get("window_dilation", ())} - {1}
        or params.get("select_prim", lax.ge_p) is not lax.ge_p
    ):
        return None
    return tuple(
        Axis(size, int(count), int(stride), low=int(low), high=int(high))
        for size, count, stride, (low, high) in zip(sizes, taps, strides, padding, strict=True)
    )


def _sum(flat: Program, call: PoolCall, x: Any, y: Any) -> _Pool:
    reader, *others = flat.readers[y]
    if not others and (divisor := _divisor(reader)):
        return _Pool(dataclasses.replace(call, divisor=divisor), x, reader.outvars[0], None)
    return _Pool(call, x, y, None)


def _sum_gradient(flat: Program, call: PoolCall, spread: Any, dx: Any) -> _Pool | None:
    """lax spreads `dy` out with zeros, and sums windows of that with a stride of 1."""
    pad = flat.producer(spread, "pad")
    if (
        not pad
        or not flat.is_zero(pad.invars[1])
        or any(a != Axis(a.size, a.taps) for a in call.axes)
    ):
        return None
    dy, config = pad.invars[0], pad.params["padding_config"]
    if any(map(jax.export.is_symbolic_dim, dy.aval.shape)):
        return None
    axes = []
    for back, outputs, (low, _, interior) in zip(call.axes, dy.aval.shape, config, strict=True):
        axis = Axis(back.outputs, back.taps, int(interior) + 1, low=back.taps - 1 - int(low))
        axes.append(dataclasses.replace(axis, high=max(0, axis.exact_high(outputs))))
    call = dataclasses.replace(call, computes="dx", axes=tuple(axes))
    if call.y_shape != dy.aval.shape:
        return None
    if divisor := _divisor(division := flat.producer(dy)):
        return _Pool(dataclasses.replace(call, divisor=divisor), division.invars[0], dx, None)
    return _Pool(call, dy, dx, None)


def _divisor(eqn: Any) -> float | None:
    """The count that this equation divides an array by, if it does."""
    if eqn is None or eqn.primitive is not lax.div_p:
        return None
    count = eqn.invars[1]
    if not isinstance(count, core.Literal) or np.ndim(count.val):
        return None
    return float(count.val) if 1 <= float(count.val) <= MAX_TAPS else None


def _suits_the_kernel(pool: _Pool) -> bool:
    """It pools up to three whole axes, which have channels behind them."""
    if not all(isinstance(atom, core.Var) for atom in filter(None, (pool.source, pool.x))):
        return False
    axes, pooled = pool.call.axes, pool.call.pooled
    split = mesh_types.mesh_axes(pool.source.aval.sharding, len(axes))
    return (
        1 <= len(pooled) <= 3
        and math.prod(axis.size for axis in axes[pooled.stop :]) > 1
        and math.prod(axis.taps for axis in axes) <= MAX_TAPS
        and all(0 <= axis.low < axis.taps and axis.high >= 0 for axis in axes)
        and not any(split[i] for i in pooled)
    )


def _with_neighbours(flat: Program, pool: _Pool) -> _Pool:
    """Notes which arrays XLA would not store, by fusing the pooling with the work beside it."""
    source, result = _is_fused_input(flat, pool.source), _is_fused_result(flat, pool.result)
    x, y = (result, source) if pool.call.computes == "dx" else (source, result)
    return pool._replace(call=dataclasses.replace(pool.call, x_is_fused=x, y_is_fused=y))


def _is_fused_input(flat: Program, var: Any) -> bool:
    if not all(
        _fuses(eqn) or (eqn and eqn.primitive.name in PRIMITIVES) for eqn in flat.readers[var]
    ):
        return False
    if reshape := flat.producer(var, "reshape"):
        return _fuses(flat.producer(reshape.invars[0]))
    return _fuses(flat.producer(var))


def _is_fused_result(flat: Program, var: Any) -> bool:
    waiting = list(flat.readers[var])
    while waiting:
        eqn = waiting.pop()
        if eqn and eqn.primitive is lax.reshape_p:
            waiting += flat.readers[eqn.outvars[0]]
        elif not _fuses(eqn):
            return False
    return True


def _fuses(eqn: Any) -> bool:
    return eqn is not None and (eqn.primitive.name in _FUSIBLE or tracing.is_elementwise(eqn))
