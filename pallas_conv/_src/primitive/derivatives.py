"""The primitive's derivatives. It is bilinear, so they are the same primitive again."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from pallas_conv._src.jax_compat import jaxprs, mesh_types
from pallas_conv._src.kernels.rewrites import upsampling
from pallas_conv._src.planner import inputs
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call


def tangent(
    convolve: Callable[[Any, Any], Sequence[jax.Array]],
    primals: Sequence[Any],
    tangents: Sequence[jax.Array | None],
) -> jax.Array | None:
    """Returns a bilinear function's tangent. `None` stands for zero, and costs no convolution."""
    (a, b), (da, db) = primals, tangents
    pairs = [(p, q) for p, q in ((da, b), (a, db)) if p is not None and q is not None]
    terms = [convolve(*pair)[0] for pair in pairs]
    return functools.reduce(operator.add, terms) if terms else None


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> Any:
    if call.is_bilinear and not call.own_derivative:
        nonzero = [None if isinstance(t, ad.Zero) else t for t in tangents]
        convolve = functools.partial(primitive.bind, call)
        return convolve(*primals), [tangent(convolve, primals, nonzero)]

    # `fusion` differentiates an epilogue. This is reached only where JAX has dropped that rule.
    if call.own_derivative:
        raise NotImplementedError(
            "jax 0.11 forgets custom derivatives when a loop is differentiated twice, and this "
            "fused activation or prologue has a stop_gradient or a custom_vjp. Apply it outside "
            "conv instead, or use jax 0.12"
        )
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]
    plain = _unfused_in(call, primals, moving)
    return jax.jvp(plain, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call) -> list[jax.Array | None]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(args)
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    if call.is_bilinear:
        results = [_gradient(call, cotangents[0], args, *linear)]
    elif _is_linear_in_weights(call, cotangents[0], args, linear):
        results = [_weight_gradient(call, cotangents[0], args)]
    else:  # `jax.linear_transpose` of a convolution with a linear epilogue
        plain = _unfused_in(call, args, linear)
        results = jax.linear_transpose(plain, *(args[i].aval for i in linear))(cotangents)
    return [dict(zip(linear, results, strict=True)).get(i) for i in range(len(args))]


def _gradient(call: Call, cotangent: jax.Array, args: Sequence[Any], index: int) -> jax.Array:
    """Returns the cotangent of one input. As in lax, it is computed in the result's dtype."""
    aval = args[index].aval
    known = {call.roles[-1]: cotangent, call.roles[1 - index]: args[1 - index]}
    call = call.computing(call.roles[index], cotangent.dtype, mesh_types.explicit_sharding(aval))
    a, b = (jnp.asarray(known[role]) for role in call.roles[:2])
    if upsampling.loses_accuracy(call.problem, b.dtype) and not call.fast_math:
        call = dataclasses.replace(call, algorithm="xla")  # which repeats the pixels instead
    has_wide_weights = call.problem.is_upsampled and call.roles[1] == "w" and b.dtype == jnp.float32
    if not has_wide_weights:
        b = b.astype(cotangent.dtype)
    return primitive.bind(call, a.astype(cotangent.dtype), b)[0].astype(aval.dtype)


def _is_linear_in_weights(
    call: Call, cotangent: jax.Array, args: Sequence[Any], linear: Sequence[int]
) -> bool:
    """Says whether this is the tangent of a layer with a prologue, along its weights."""
    is_forward = call.problem.computes == "y" and call.ends_in_sums and not call.stores_input
    weights = call.inputs(range(len(args))).rhs
    return is_forward and linear == [weights] and cotangent.dtype == call.problem.dtype


def _weight_gradient(call: Call, cotangent: jax.Array, args: Sequence[Any]) -> jax.Array:
    """Computes `dw` with the prologue inside, so the backward pass needs only its input."""
    named = call.inputs(args)
    gradient = call.computing("w", cotangent.dtype, mesh_types.explicit_sharding(named.rhs.aval))
    gradient = dataclasses.replace(gradient, prologues=call.prologues)
    [dw] = primitive.bind(gradient, *inputs.flat(named._replace(rhs=cotangent)))
    return dw.astype(named.rhs.aval.dtype)


def _unfused_in(call: Call, args: Sequence[Any], indices: Sequence[int]) -> Callable[..., Any]:
    """Returns the `unfused` call as a function of only the arguments at these indices."""
    return lambda *moving: unfused(call, *jaxprs.replaced(args, indices, moving))


def unfused(call: Call, *arrays: jax.Array) -> list[jax.Array]:
    """Runs the call as a bare convolution within plain JAX."""
    if call.stores_input:
        return call.with_separate_store(unfused, *arrays)
    call, (a, b, *operands) = call.with_separate_inputs(arrays)
    if call.epilogue.stats:
        return call.with_separate_stats(primitive.bind, a, b, *operands)
    [sums] = primitive.bind(call.bilinear(call.derivative_dtype), a, b)
    return call.finish(sums.astype(call.acc_dtype), *operands)


ad.primitive_jvps[primitive.conv_p] = _jvp
ad.primitive_transposes[primitive.conv_p] = _transpose
