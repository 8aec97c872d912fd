"""Runs a call's pool after its convolution, as a program with a pool of its own would."""

import jax

from pallas_conv._src.planner import choose
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.elementwise import Pool
from pallas_conv._src.spec.pooling import MAX_TAPS
from pallas_conv._src.spec.problem import Axis


def run(target: Device | None, interpret: bool, pool: Pool, result: jax.Array) -> jax.Array:
    """Pools by the plan for `target`, or without one leaves the planning to the lowering rule."""
    # That primitive's rules import this one's.
    from pallas_conv._src.primitive.pooling import primitive

    if pool.taps > MAX_TAPS or result.shape[-1] == 1:  # which its kernel does not take
        return pool.of(result)
    windows = zip(result.shape, (1, *pool.window, 1), strict=True)
    axes = tuple(Axis(size, taps, stride=taps) for size, taps in windows)
    call = PoolCall(pool.operation, "y", axes, result.dtype, interpret, pool.divisor)
    plan = choose.plan(call.spec(target), "auto", interpret) if target else None
    if plan and plan.kernel:
        return primitive.run(plan, ["cuda"], call, result)[0]
    if plan or pool.operation == "sum":  # of which XLA's own pool would round each partial sum
        return pool.of(result)
    return primitive.bind(call, result)[0]
