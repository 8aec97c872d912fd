"""Lowers the pooling primitive. Arrays that XLA shards are left to it."""

import functools
from typing import Any

from jax.interpreters import mlir

from pallas_conv._src.kernels import registry
from pallas_conv._src.primitive import sharding
from pallas_conv._src.primitive.building import ahead, modules
from pallas_conv._src.primitive.pooling import request, xla
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.primitive.pooling.primitive import pool_p
from pallas_conv._src.spec import device
from pallas_conv._src.util.settings import kernel_settings
from pallas_conv._src.util.warnings import warn


def _lower(ctx: Any, *arrays: Any, call: PoolCall) -> Any:
    target = device.current((ctx.platforms or ctx.module_context.platforms)[0])
    try:
        if sharding.is_one_shard(ctx) and call.plan(target).config:
            return _on_kernel(ctx, call, target, *arrays)
    except (AttributeError, ImportError) as error:
        registry.turn_off(error)
    except Exception as error:
        warn(
            f"on {call.x_shape}, XLA runs in place of the pooling kernel, which cannot be built. "
            f"This is a bug in pallas_conv. {type(error).__name__}: {error}"
        )
    return mlir.lower_fun(functools.partial(xla.run, call))(ctx, *arrays)


def _on_kernel(ctx: Any, call: PoolCall, target: device.Device, *arrays: Any) -> Any:
    if call.interpret:
        run = functools.partial(request.run, call.plan(target), call)
        with sharding.without_mesh(ctx) as alone, kernel_settings():
            return mlir.lower_fun(run)(alone, *arrays)
    parameters = ctx.module_context.lowering_parameters
    wanted = request.PoolRequest.of(call, target, ctx.avals_in, parameters)
    return modules.call(ctx, ahead.module(wanted, ctx.module_context), arrays)


# Registered twice, so that a module for several platforms gets CUDA's choice in its own branch.
mlir.register_lowering(pool_p, _lower)
mlir.register_lowering(pool_p, functools.partial(_lower), platform="cuda")
