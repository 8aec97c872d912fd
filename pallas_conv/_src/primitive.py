"""The JAX primitive. What runs it is chosen at lowering, for the platform lowered to."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.interpreters.xla import apply_primitive

from pallas_conv._src import device, planner, xla
from pallas_conv._src.call import Call

conv_p = core.Primitive("pallas_conv")
conv_p.def_impl(functools.partial(apply_primitive, conv_p))  # compiles once for each `Call`


def bind(call: Call, x: jax.Array, w: jax.Array, *operands: jax.Array) -> jax.Array:
    """Applies the primitive, once it is known that the algorithm asked for can run the call."""
    choose(call, device.H100)
    return conv_p.bind(*_varying_alike(x, w, *operands), call=call)


def choose(call: Call, target: device.Device, partitioned: bool = False) -> planner.Plan:
    """The plan for a call on `target`. `partitioned` means that XLA splits it over devices."""
    names_kernel = call.algorithm not in ("auto", "xla")
    if call.interpret or (names_kernel and target == device.UNKNOWN_GPU):
        target = device.H100

    def plan(algorithm: str) -> planner.Plan:
        return planner.plan(call.problem, call.epilogue, algorithm, target, call.interpret)

    if call.batch_groups > 1:
        obstacle = "no kernel takes a batch_group_count"
    elif partitioned:
        obstacle = "it is spread over several devices, where kernels run only inside jax.shard_map"
    elif names_kernel and not target.hopper:
        obstacle = (
            f"the kernels need a Hopper GPU, and this is lowered for {target.name}. "
            "Pass interpret=True to run them anywhere, or algorithm='auto'"
        )
    else:
        return plan(call.algorithm)
    if names_kernel:
        raise ValueError(f"algorithm={call.algorithm!r} cannot run this convolution: {obstacle}")
    return dataclasses.replace(plan("xla"), reason=obstacle)


def is_partitioned(mesh: Any) -> bool:
    """Whether a mesh has several devices along axes that `jax.shard_map` has not taken over."""
    return math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes) > 1


def _varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Inside `jax.shard_map`, a primitive's arguments must vary over the same mesh axes."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        array if own == union else lax.pcast(array, tuple(union - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]


@conv_p.def_abstract_eval
def _result_type(x: Any, w: Any, *operands: Any, call: Call) -> Any:
    y, _ = lax.conv_general_dilated_p.abstract_eval(x, w, **call.lax_params())
    return y.update(dtype=call.problem.out_dtype, weak_type=y.weak_type and not call.epilogue.steps)


def _lower(ctx: Any, *arrays: Any, call: Call) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        partitioned = is_partitioned(jax.sharding.get_abstract_mesh())
    else:
        partitioned = context.num_devices > 1

    plan = choose(call, device.current(platforms[0]), partitioned)
    lower = functools.partial(mlir.lower_fun, multiple_results=False)
    if plan.algorithm == "xla":
        return lower(functools.partial(xla.run, call, platforms))(ctx, *arrays)
    with jax.enable_x64(False):  # a kernel's indices are int32, whatever its caller's default
        return lower(functools.partial(_run_kernel, call, plan))(ctx, *arrays)


def _run_kernel(
    call: Call, plan: planner.Plan, x: jax.Array, w: jax.Array, *operands: jax.Array
) -> jax.Array:
    """Runs a kernel, which is channels-last, on arrays in the caller's layout."""
    x_axes, (features, channels, *taps), y_axes = call.layout
    x = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
    w = w.transpose(*taps, channels, features)
    (y,) = planner.run(plan, x, w, *operands)
    return y.transpose(np.argsort([y_axes[0], *y_axes[2:], y_axes[1]]).tolist())


# Registered twice, so that a module for several platforms gets CUDA's choice in its own branch.
mlir.register_lowering(conv_p, _lower)
mlir.register_lowering(conv_p, functools.partial(_lower), platform="cuda")
