"""The pooling primitive under JAX's transformations.

Once the argmax is known, every call is linear in its first argument.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from pallas_conv._src.primitive import plain_rules
from pallas_conv._src.primitive.pooling import xla
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.primitive.pooling.primitive import bind, pool_p
from pallas_conv._src.spec.problem import Axis


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: PoolCall) -> Any:
    (first, *rest), tangent = primals, tangents[0]
    if isinstance(tangent, ad.Zero):
        results = bind(call, *primals)
        return results, list(map(_zero_tangent, results))
    if call.operation == "sum" or call.computes in ("dx", "dy"):
        return bind(call, *primals), bind(call, tangent, *rest)
    y, argmax = bind(call, first, computes="y_and_argmax")
    [dy] = bind(call, tangent, first, argmax, computes="dy")
    return ([y], [dy]) if call.computes == "y" else ([y, argmax], [dy, _zero_tangent(argmax)])


def _zero_tangent(array: jax.Array) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _transpose(cotangents: Sequence[Any], _: Any, *rest: Any, call: PoolCall) -> list[Any]:
    [cotangent] = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * (1 + len(rest))
    forward = "y" if call.operation == "sum" else "dy"
    [result] = bind(call, cotangent, *rest, computes=forward if call.computes == "dx" else "dx")
    return [result] + [None] * len(rest)


def _batch(axis_data: Any, args: Sequence[Any], dims: Sequence[Any], *, call: PoolCall) -> Any:
    """Makes the mapped axis one more in front of the pooled ones."""
    size = axis_data.size
    if all(dim is None for dim in dims):
        results = bind(call, *args)
        return results, [None] * len(results)
    if size == 0 or jax.export.is_symbolic_dim(size) or axis_data.explicit_mesh_axis:
        results = jax.vmap(functools.partial(xla.run, call), tuple(dims))(*args)
    else:
        arrays = (batching.bdim_at_front(*pair, size) for pair in zip(args, dims, strict=True))
        results = bind(call, *arrays, axes=(Axis(size), *call.axes))
    return results, [0] * len(results)


ad.primitive_jvps[pool_p] = _jvp
ad.primitive_transposes[pool_p] = _transpose
batching.fancy_primitive_batchers[pool_p] = _batch
plain_rules.register(pool_p, xla.run)
