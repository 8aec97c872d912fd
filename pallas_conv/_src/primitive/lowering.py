"""Lowers the primitive. What runs it is chosen here, for the platform lowered to."""

import functools
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from pallas_conv._src.planner import choose
from pallas_conv._src.primitive import primitive, sharding, xla
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec import device


def _lower(ctx: Any, *arrays: Any, call: Call) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    plan = primitive.plan_for(call, device.current(platforms[0]))
    if plan.algorithm == "xla" and sharding.xla_splits_well(ctx, call):
        return mlir.lower_fun(functools.partial(xla.run, call, platforms))(ctx, *arrays)
    if not sharding.is_one_shard(ctx):
        if call.epilogue.stats:  # XLA knows how to sum over the shards
            return mlir.lower_fun(functools.partial(call.with_separate_stats, primitive.bind))(
                ctx, *arrays
            )
        return sharding.lower(ctx, call, *arrays)

    # A kernel knows of no mesh, and its indices are int32 whatever its caller's default.
    with sharding.without_mesh(ctx) as ctx, jax.enable_x64(False):
        return mlir.lower_fun(functools.partial(run_kernel, call, plan))(ctx, *arrays)


def run_kernel(
    call: Call, plan: choose.Plan, a: jax.Array, b: jax.Array, *operands: jax.Array
) -> list[jax.Array]:
    """Runs a kernel, which is channels-last, on arrays in the caller's layout."""
    a_order, b_order, result_order = map(call.order, call.roles)
    results = choose.run(plan, a.transpose(a_order), b.transpose(b_order), *operands)
    count, order = len(call.result_dtypes), np.argsort(result_order).tolist()
    return [*(result.transpose(order) for result in results[:count]), *results[count:]]


# Registered twice, so that a module for several platforms gets CUDA's choice in its own branch.
mlir.register_lowering(primitive.conv_p, _lower)
mlir.register_lowering(primitive.conv_p, functools.partial(_lower), platform="cuda")
