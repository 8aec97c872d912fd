"""The pooling primitive. Its other rules are in the modules beside this one."""

import dataclasses
from typing import Any

import jax
from jax.extend import core

from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.spec.pooling import WINNER_DTYPE

pool_p = core.Primitive("pallas_pool")
pool_p.multiple_results = True


def bind(call: PoolCall, *arrays: jax.Array, **changes: Any) -> list[jax.Array]:
    return pool_p.bind(*arrays, call=dataclasses.replace(call, **changes))


_compiled = jax.jit(bind, static_argnums=0)


@pool_p.def_impl
def _run_eagerly(*arrays: jax.Array, call: PoolCall) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(call, *arrays)


@pool_p.def_abstract_eval
def _result_types(first: Any, *rest: Any, call: PoolCall) -> list[Any]:
    result = first.update(shape=call.result_shape, weak_type=False)
    if call.computes == "y_and_winners":
        return [result, result.update(dtype=WINNER_DTYPE)]
    return [result]
