"""Lowers the primitive. What runs it is chosen here, for the platform lowered to."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from jax.interpreters import mlir

from pallas_conv._src.kernels import registry
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import modules, primitive, sharding
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec import device
from pallas_conv._src.util.warnings import warn

_MAX_ALTERNATIVES = 2  # each takes a second or so to fail, and plans that are alike fail alike


def _lower(ctx: Any, *arrays: Any, call: Call) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    plan = primitive.plan_for(call, device.current(platforms[0]))
    if not plan.kernel and sharding.xla_splits_well(ctx, call):
        return mlir.lower_fun(functools.partial(run, plan, platforms, call))(ctx, *arrays)
    if not sharding.is_one_shard(ctx):
        if call.epilogue.stats:  # XLA knows how to sum over the shards
            separate = functools.partial(call.with_separate_stats, primitive.bind)
            return mlir.lower_fun(separate)(ctx, *arrays)
        return sharding.lower(ctx, call, *arrays)

    # A kernel knows of no mesh, and its indices are int32 whatever its caller's default.
    with sharding.without_mesh(ctx) as alone, jax.enable_x64(False):
        if plan.interpret:
            return mlir.lower_fun(functools.partial(run, plan, platforms, call))(alone, *arrays)
        if module := _first_that_builds(alone, plan, call):
            return modules.call(alone, module, arrays)
    return mlir.lower_fun(functools.partial(run, Plan(plan.spec), platforms, call))(ctx, *arrays)


def _first_that_builds(ctx: Any, chosen: Plan, call: Call) -> bytes | None:
    """The module of the chosen plan, or of one of the next. Failing that, "auto" takes XLA."""
    failure, taken, module = None, None, None
    for plan in _attempts(chosen, call.algorithm):
        try:
            module, taken = modules.build(ctx, plan, call), plan
            break
        except (AttributeError, ImportError) as error:
            if call.algorithm != "auto":
                raise
            registry.turn_off(error)
            return None
        except Exception as error:
            failure = failure or error
    if failure and not taken and call.algorithm != "auto":
        raise failure
    if failure:
        shapes = " and ".join(map(str, call.problem.input_shapes))
        warn(
            f"on {shapes}, {taken or 'XLA'} runs in place of {chosen}, which cannot be built. "
            f"This is a bug in pallas_conv. {type(failure).__name__}: {failure}"
        )
    return module


def _attempts(chosen: Plan, algorithm: str) -> Iterator[Plan]:
    yield chosen
    others = (plan for plan in choose.by_estimate(chosen.spec, algorithm) if plan != chosen)
    yield from itertools.islice(others, _MAX_ALTERNATIVES)


# Registered twice, so that a module for several platforms gets CUDA's choice in its own branch.
mlir.register_lowering(primitive.conv_p, _lower)
mlir.register_lowering(primitive.conv_p, functools.partial(_lower), platform="cuda")
