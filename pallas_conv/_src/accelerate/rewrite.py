"""Runs both passes on a function, and on every function inside it that holds a convolution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, linear_util

from pallas_conv._src.accelerate import chains, layout
from pallas_conv._src.util import jaxprs
from pallas_conv._src.util.pytrees import Split

# Primitives that stay valid when their jaxprs are replaced by others of the same types.
_HOLDERS = {"jit", "scan", "while", "cond", "remat2", "closed_call", "eval_jaxpr"}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}


def call(thunk: Callable[[], Any], interpret: bool) -> Any:
    """The result of `thunk()`, which may be any pytree, computed by the rewritten program."""
    jaxpr, shapes = jax.make_jaxpr(lambda: Split.of(thunk()), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(jaxpr, interpret)).join()


def _evaluate(jaxpr: Any, interpret: bool, *args: Any) -> list[Any]:
    bind = functools.partial(_bind, interpret)
    channels_last = jax.make_jaxpr(lambda: layout.evaluate(jaxpr, args, interpret, bind))()
    return chains.evaluate(channels_last)


def _bind(interpret: bool, eqn: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Runs any equation but a convolution."""
    name, params = eqn.primitive.name, eqn.params
    if not _holds_convolution(eqn):
        return jaxprs.bind(eqn, inputs)
    if name == "shard_map":
        return jax.shard_map(
            lambda *args: tuple(_evaluate(params["jaxpr"], interpret, *args)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)
    if name in _CUSTOM:
        params = eqn.primitive.get_bind_params(params)
        params["subfuns"] = tuple(_rewritten_rule(rule, interpret) for rule in params["subfuns"])
        return eqn.primitive.bind(*inputs, **params)
    if name in _HOLDERS:
        changes = {key: _rewritten(value, interpret) for key, value in params.items()}
        return jaxprs.bind(eqn, inputs, **changes)
    return jaxprs.bind(eqn, inputs)


def _rewritten(parameter: Any, interpret: bool) -> Any:
    if isinstance(parameter, tuple) and any(isinstance(p, core.Jaxpr) for p in parameter):
        return tuple(_rewritten(branch, interpret) for branch in parameter)
    if not isinstance(parameter, core.Jaxpr):
        return parameter
    jaxpr = jax.make_jaxpr(lambda *args: _evaluate(parameter, interpret, *args))(
        *parameter.in_avals
    )
    if jaxpr.consts:  # of a `jit` that was inlined. Only another may hold them
        return jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(jaxpr)))(*parameter.in_avals)
    return jaxpr


def _rewritten_rule(rule: Any, interpret: bool) -> Any:
    """A custom derivative's function or one of its rules, rewritten whenever JAX calls it."""
    if hasattr(rule.f, "call_with_accums"):  # JAX calls this kind of backward rule by its type
        return rule
    return linear_util.wrap_init(
        lambda *args: call(lambda: rule.call_wrapped(*args), interpret), debug_info=rule.debug_info
    )


def _holds_convolution(eqn: Any) -> bool:
    names = jaxprs.primitive_names(*core.jaxprs_in_params(eqn.params))
    return lax.conv_general_dilated_p.name in names
