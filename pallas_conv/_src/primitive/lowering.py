"""Lowers the primitive. What runs it is chosen here, for the platform lowered to."""

import contextlib
import functools
import itertools
from typing import Any

from jax.interpreters import mlir

from pallas_conv._src.jax_compat.settings import kernel_settings
from pallas_conv._src.kernels import registry
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import primitive, sharding, split_pixels
from pallas_conv._src.primitive.building import ahead, modules
from pallas_conv._src.primitive.building.modules import ConvRequest
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec import device
from pallas_conv._src.util.warnings import warn

_MAX_ALTERNATIVES = 2  # each takes a second or so to fail, and plans that are alike fail alike


def target_of(ctx: Any) -> device.Device:
    """Returns the device that an equation is being lowered for."""
    platform = (ctx.platforms or ctx.module_context.platforms)[0]
    if ctx.module_context.lowering_parameters.for_export:
        return device.exported(platform)
    return device.current(platform)


def _lower(ctx: Any, *arrays: Any, call: Call) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    target = device.interpreted() if call.interpret else target_of(ctx)
    spec = primitive.spec_for(call, target)

    def inline(ctx: Any, plan: Plan) -> Any:
        return mlir.lower_fun(functools.partial(run, plan, platforms, call))(ctx, *arrays)

    if not sharding.is_one_shard(ctx):
        if call.algorithm in ("auto", "xla") and (image := split_pixels.find(ctx, call)):
            return split_pixels.lower(ctx, call, spec, image, *arrays)
        plan = choose.plan(spec, call.algorithm, call.interpret)
        if not plan.kernel and sharding.xla_splits_well(ctx, call):
            return inline(ctx, plan)
        if call.input_work:  # XLA knows how to split it
            return mlir.lower_fun(functools.partial(_with_separate_inputs, call))(ctx, *arrays)
        if call.epilogue.stats:  # XLA knows how to sum over the shards
            separate = functools.partial(call.with_separate_stats, primitive.bind)
            return mlir.lower_fun(separate)(ctx, *arrays)
        return sharding.lower(ctx, call, *arrays)

    if call.interpret or not choose.may_take_kernel(spec, call.algorithm):
        plan = choose.plan(spec, call.algorithm, call.interpret)
        if not plan.kernel:
            return inline(ctx, plan)
        with sharding.without_mesh(ctx) as alone, kernel_settings():  # a kernel knows of none
            return inline(alone, plan)

    request = ConvRequest.of(call, spec, ctx.avals_in, ctx.module_context.lowering_parameters)
    try:
        module = ahead.module(request, ctx.module_context)
    except Exception as error:
        module = _instead(request, error)
    if module == modules.ON_XLA:
        return inline(ctx, Plan(spec))
    return modules.call(ctx, module, arrays)


def _with_separate_inputs(call: Call, *arrays: Any) -> Any:
    rest, inputs = call.with_separate_inputs(arrays)
    return primitive.bind(rest, *inputs)


def _instead(request: ConvRequest, error: Exception) -> bytes:
    """The module of one of the next plans. Failing that, "auto" takes XLA."""
    is_auto = request.call.algorithm == "auto"
    if isinstance(error, AttributeError | ImportError):
        if not is_auto:
            raise error
        registry.turn_off(error)
        return modules.ON_XLA

    chosen, taken, module = None, Plan(request.spec), modules.ON_XLA
    with contextlib.suppress(Exception):  # it may be the planning that failed
        chosen = request.plan()
        ranked = choose.by_estimate(request.spec, request.call.algorithm)
        for plan in itertools.islice(
            (each for each in ranked if each != chosen), _MAX_ALTERNATIVES
        ):
            with contextlib.suppress(Exception):
                taken, module = plan, modules.build(request, request.function(plan))
                break
    if not taken.kernel and not is_auto:
        raise error
    shapes = " and ".join(map(str, request.spec.problem.input_shapes))
    warn(
        f"on {shapes}, {taken if taken.kernel else 'XLA'} runs in place of {chosen or 'a kernel'}, "
        f"which cannot be built. This is a bug in pallas_conv. {type(error).__name__}: {error}"
    )
    return module


# Registered twice, so that a module for several platforms gets CUDA's choice in its own branch.
mlir.register_lowering(primitive.conv_p, _lower)
mlir.register_lowering(primitive.conv_p, functools.partial(_lower), platform="cuda")
