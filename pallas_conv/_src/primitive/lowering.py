"""Registers the convolution as an operation, and says how one on sharded arrays is lowered."""

import dataclasses
import functools
from typing import Any

from jax.interpreters import mlir

from pallas_conv._src.compile import lowering
from pallas_conv._src.compile.operation import Operation
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import primitive, shard_layout, sharding, split_pixels
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.run import run
from pallas_conv._src.primitive.workload import ConvWorkload
from pallas_conv._src.spec.spec import Spec


def _lower_sharded(ctx: Any, call: Call, spec: Spec, *arrays: Any) -> Any:
    if call.origin != "convolution":  # XLA can split such work along any of its axes
        return lowering.inline(ctx, Plan(spec), call, *arrays)
    may_take_xla, is_fused = call.algorithm in ("auto", "xla"), shard_layout.splits_only_batch(call)
    images = sharding.images(ctx, call) if may_take_xla or is_fused else []
    if may_take_xla and (image := split_pixels.find(call, images)):
        return split_pixels.lower(ctx, call, spec, image, *arrays)
    plan = choose.plan(spec, call.algorithm, call.interpret)
    if not plan.kernel and sharding.xla_splits_well(ctx, call):
        return lowering.inline(ctx, plan, call, *arrays)
    if is_fused and not sharding.has_only_sharded_batch(call, images):  # XLA splits that work
        return mlir.lower_fun(functools.partial(primitive.bind_apart, call))(ctx, *arrays)
    return sharding.lower(ctx, call, *arrays)


def _essential(call: Call) -> Call:
    return dataclasses.replace(
        call, out_sharding=None, unfused=None, stopped_by=None, prologue_stopped_by=None
    )


lowering.register(Operation(primitive.conv_p, Call, run, _essential, _lower_sharded, ConvWorkload))
