"""The pooling primitive and its lowering. `rules.py` has its transformations."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax

from pallas_conv._src.compile import lowering
from pallas_conv._src.compile.operation import Operation, new_primitive
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive.pooling import xla
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.spec.pooling import ARGMAX_DTYPE

pool_p = new_primitive("pallas_pool")


def bind(call: PoolCall, *arrays: jax.Array, **changes: Any) -> list[jax.Array]:
    return pool_p.bind(*arrays, call=dataclasses.replace(call, **changes))


@pool_p.def_abstract_eval
def _result_types(first: Any, *rest: Any, call: PoolCall) -> list[Any]:
    result = first.update(shape=call.result_shape, weak_type=False)
    if call.computes == "y_and_argmax":
        return [result, result.update(dtype=ARGMAX_DTYPE)]
    return [result]


def run(
    plan: Plan, platforms: Collection[str], call: PoolCall, *arrays: jax.Array
) -> list[jax.Array]:
    """Computes the primitive's results by a plan."""
    if not plan.kernel:
        return xla.run(call, *arrays)
    pairs = zip((arrays[0], *arrays[2:]), plan.spec.input_types, strict=True)  # without `x`
    results = plan.launch([array.reshape(kind.shape) for array, kind in pairs])
    return [result.reshape(call.result_shape) for result in results]


lowering.register(Operation(pool_p, PoolCall, PoolCall.spec, run))
