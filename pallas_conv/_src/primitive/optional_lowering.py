"""Lowers the primitives for pooling and `foreach`. XLA runs them wherever no kernel can."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.interpreters import mlir

from pallas_conv._src.jax_compat.settings import kernel_settings
from pallas_conv._src.kernels import registry
from pallas_conv._src.primitive import foreach, sharding
from pallas_conv._src.primitive.building import ahead, modules
from pallas_conv._src.primitive.building.modules import Function
from pallas_conv._src.primitive.lowering import target_of
from pallas_conv._src.primitive.pooling import request, xla
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.primitive.pooling.primitive import pool_p
from pallas_conv._src.spec import device
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.util.warnings import warn


def _lower_pool(ctx: Any, *arrays: Any, call: PoolCall) -> Any:
    target = device.interpreted() if call.interpret else target_of(ctx)

    def on_kernel() -> Any:
        if not (plan := call.plan(target)).config:
            return None
        if call.interpret:
            return _interpreted(ctx, functools.partial(request.run, plan, call), arrays)
        return _compiled(ctx, functools.partial(request.PoolRequest.of, call), arrays)

    return _either(ctx, "pooling", on_kernel, functools.partial(xla.run, call), arrays)


def _lower_foreach(ctx: Any, *arrays: Any, program: Elementwise, interpret: bool) -> Any:
    def on_kernel() -> Any:
        if interpret:
            return _interpreted(ctx, functools.partial(foreach.on_kernel, program, True), arrays)
        if not foreach.has_kernel(target_of(ctx)):
            return None
        return _compiled(ctx, functools.partial(foreach.ForeachRequest.of, program), arrays)

    return _either(ctx, "foreach", on_kernel, functools.partial(foreach.on_xla, program), arrays)


def _either(
    ctx: Any, name: str, on_kernel: Callable[[], Any], on_xla: Function, arrays: Sequence[Any]
) -> Any:
    """Arrays that XLA shards are left to it."""
    try:
        if sharding.is_one_shard(ctx) and (results := on_kernel()) is not None:
            return results
    except (AttributeError, ImportError) as error:
        registry.turn_off(error)
    except Exception as error:
        warn(
            f"on {ctx.avals_in[0].shape}, XLA runs in place of the {name} kernel, which cannot be "
            f"built. This is a bug in pallas_conv. {type(error).__name__}: {error}"
        )
    return mlir.lower_fun(on_xla)(ctx, *arrays)


def _interpreted(ctx: Any, function: Function, arrays: Sequence[Any]) -> Any:
    with sharding.without_mesh(ctx) as alone, kernel_settings():
        return mlir.lower_fun(function)(alone, *arrays)


def _compiled(ctx: Any, request_of: Callable[..., modules.Request], arrays: Sequence[Any]) -> Any:
    wanted = request_of(target_of(ctx), ctx.avals_in, ctx.module_context.lowering_parameters)
    return modules.call(ctx, ahead.module(wanted, ctx.module_context), arrays)


# Registered twice, so that a module for several platforms gets CUDA's choice in its own branch.
for _primitive, _lower in ((pool_p, _lower_pool), (foreach.foreach_p, _lower_foreach)):
    mlir.register_lowering(_primitive, _lower)
    mlir.register_lowering(_primitive, functools.partial(_lower), platform="cuda")
