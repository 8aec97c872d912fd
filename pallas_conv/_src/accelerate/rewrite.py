"""Runs the passes on a function, and on every function inside it that has work for them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from pallas_conv._src.accelerate import chains, layout, parameters, pools, sums
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.primitive.primitive import conv_p
from pallas_conv._src.util.pytrees import Split

# Primitives that stay valid when their jaxprs are replaced by others of the same types.
_HOLDERS = {
    *("jit", "scan", "while", "cond", "remat2"),
    *("closed_call", "eval_jaxpr", "custom_linear_solve"),
}
_REWRITTEN = pools.PRIMITIVES | {lax.conv_general_dilated_p.name}


def call(thunk: Callable[[], Any], options: Options) -> Any:
    """The result of `thunk()`, which may be any pytree, computed by the rewritten program."""
    jaxpr, shapes = jax.make_jaxpr(lambda: Split.of(thunk()), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(jaxpr, options)).join()


def evaluate(jaxpr: Any, options: Options, *args: Any, has_parameters: bool = False) -> list[Any]:
    """The jaxpr's results, computed by the rewritten program.

    With `has_parameters`, the arrays that it closes over are whole buffers that XLA cannot fold.
    """
    bind = functools.partial(_bind, options)
    channels_last = jax.make_jaxpr(lambda: layout.evaluate(jaxpr, args, options, bind))()
    simplified = sums.simplify(channels_last, options.fast_math)
    if has_parameters:
        simplified = parameters.gather(simplified, options.interpret)
    fuse = functools.partial(chains.evaluate, simplified)
    has_pools = not pools.PRIMITIVES.isdisjoint(jaxprs.primitive_names(channels_last))
    results = pools.evaluate(jax.make_jaxpr(fuse)(), options.interpret) if has_pools else fuse()
    return list(map(_as_weak_as, jaxpr.out_avals, results))


def _as_weak_as(aval: Any, value: Any) -> Any:
    """A weak type decides the dtype of later arithmetic, and a fused layer's result has none."""
    if not getattr(aval, "weak_type", False) or jax.typeof(value).weak_type:
        return value
    return lax.convert_element_type_p.bind(
        value, new_dtype=aval.dtype, weak_type=True, sharding=None
    )


def _bind(options: Options, eqn: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Runs any equation but lax's convolution."""
    name, params, rewritten = jaxprs.name(eqn), eqn.params, _REWRITTEN
    if options.fast_math:  # which also holds for the layers that call pallas_conv themselves
        rewritten = rewritten | {conv_p.name}
        if eqn.primitive is conv_p:
            layer = dataclasses.replace(params["call"], fast_math=True)
            eqn = eqn.replace(params=params | {"call": layer})
    if rewritten.isdisjoint(jaxprs.primitive_names(*jaxprs.callees(eqn))):
        return jaxprs.bind(eqn, inputs)
    if name == "shard_map":
        return jax.shard_map(
            lambda *args: tuple(evaluate(params["jaxpr"], options, *args)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)
    if name in jaxprs.CUSTOM_CALLS:
        return jaxprs.bind_with_rules(eqn, inputs, functools.partial(call, options=options))
    if name in _HOLDERS:
        return jaxprs.bind_with_jaxprs(eqn, inputs, functools.partial(_rewritten, options))
    return jaxprs.bind(eqn, inputs)


def _rewritten(options: Options, original: Any) -> Any:
    jaxpr = jax.make_jaxpr(lambda *args: evaluate(original, options, *args))(*original.in_avals)
    if jaxpr.consts:  # of a `jit` that was inlined. Only another may hold them
        return jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(jaxpr)))(*original.in_avals)
    return jaxpr
