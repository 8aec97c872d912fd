"""Fuses bias, residual and activation into a convolution, and differentiates the whole.

An `Epilogue` has lost the activation's own derivative rules, so the derivative is taken of the
caller's function, at a pre-activation that the forward kernel stores beside its result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from pallas_conv._src.api import arguments
from pallas_conv._src.primitive import derivatives, primitive
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec import epilogue
from pallas_conv._src.spec.epilogue.program import FLOATS
from pallas_conv._src.spec.epilogue.roundings import without_roundings
from pallas_conv._src.util import jaxprs, mesh_types

type Arrays = Sequence[jax.Array]


def run(
    call: Call,
    x: jax.Array,
    w: jax.Array,
    terms: Arrays,
    activate: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Runs `activate(convolution + terms)`, with as much as can be in the call's epilogue."""
    call, rank = call.on_mesh_of(terms), len(call.problem.y_shape)
    terms = [
        mesh_types.sharded_like(call.out_sharding, lax.broadcast_to_rank(term, rank))
        for term in terms
    ]
    if call.acc_dtype != jnp.float32:  # only XLA can run it, and XLA does its own fusing
        bilinear = call.with_problem(out_dtype=call.acc_dtype)
        total = _add(primitive.bind(bilinear, x, w)[0], terms)
    else:
        try:
            return fuse(call.with_problem(out_dtype=call.final_dtype), x, w, terms, activate)
        except epilogue.NotFusableError as error:
            call = dataclasses.replace(call, unfused=str(error))
        total = fuse(call.with_problem(out_dtype=call.acc_dtype), x, w, terms, lambda z: z)
    return arguments.activation_result(activate(total)).astype(call.final_dtype)


def fuse(
    call: Call, x: jax.Array, w: jax.Array, terms: Arrays, activate: Callable[..., jax.Array]
) -> jax.Array:
    """As `run`, in one kernel with float32 sums. It raises `NotFusableError` if it cannot."""
    x, *_ = mesh_types.varying_alike(x, w, *terms)
    traced = epilogue.to_jaxpr(activate, _sums(call, x))
    if (wider := mesh_types.varying_alike(x, *traced.consts)[0]) is not x:
        # The activation's own arrays vary over more mesh axes, so its argument will too.
        x, traced = wider, epilogue.to_jaxpr(activate, _sums(call, wider))

    # What the activation closes over becomes its argument, or it would get no gradient.
    activation = traced.replace(constvars=[], invars=[*traced.constvars, *traced.invars])
    call = dataclasses.replace(call, own_derivative=_has_own_derivative(activation))
    return _layer(call, activation, False, x, w, terms, list(traced.consts))[0]


def fuse_with_stats(
    call: Call,
    x: jax.Array,
    w: jax.Array,
    activate: Callable[[jax.Array], jax.Array],
    terms: Callable[[jax.Array], Arrays],
) -> list[jax.Array]:
    """The result, and the sum over its pixels of each of `terms(result)`, in one array.

    The caller supplies the derivative. JAX may forget it, so it must be that of the arithmetic.
    """
    x, w = mesh_types.varying_alike(x, w)
    traced = [jax.make_jaxpr(fn)(_sums(call, x)) for fn in (activate, terms)]
    if any(map(_has_own_derivative, traced)):
        raise epilogue.NotFusableError("it has a stop_gradient or a custom_vjp")
    result_is_narrow = call.problem.out_dtype == call.final_dtype
    program, operands = epilogue.tracing.with_stats(
        *_program(call, traced[0], is_observed=call.result_is_observed),
        *_program(call, traced[1], input_is_rounded=result_is_narrow),
    )
    return primitive.bind(dataclasses.replace(call, epilogue=program), x, w, *operands)


def _has_own_derivative(jaxpr: Any) -> bool:
    return not {"stop_gradient", "custom_vjp_call"}.isdisjoint(jaxprs.primitive_names(jaxpr))


def _program(
    call: Call, jaxpr: Any, *, input_is_rounded: bool = False, is_observed: bool = False
) -> tuple[epilogue.Epilogue, Arrays]:
    program, operands = epilogue.from_jaxpr(jaxpr)
    if call.excess_precision:
        program = without_roundings(program, call.final_dtype, input_is_rounded, is_observed)
    return program, operands


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _layer(
    call: Call,
    activation: Any,
    saves: bool,
    x: jax.Array,
    w: jax.Array,
    terms: Arrays,
    closed_over: Arrays,
) -> list[jax.Array]:
    """One kernel. It gives the result, and the pre-activation too if it `saves`."""

    def finish(sums: jax.Array) -> list[jax.Array]:
        z = _add(sums, terms)
        saved = [z.astype(call.derivative_dtype)] if saves else []
        return [*core.jaxpr_as_fun(activation)(*closed_over, z), *saved]

    traced = jax.make_jaxpr(finish)(_sums(call, x))
    program, operands = _program(call, traced, is_observed=call.result_is_observed)
    return primitive.bind(dataclasses.replace(call, epilogue=program), x, w, *operands)


@functools.partial(_layer.defjvp, symbolic_zeros=True)
def _layer_jvp(call: Call, activation: Any, saves: bool, primals: Any, tangents: Any) -> Any:
    x, w, terms, closed_over = primals
    dx, dw, d_terms, d_closed_over = jax.tree.map(
        lambda t: None if isinstance(t, SymbolicZero) else t, tangents
    )
    if _has_forward_rule(activation):
        moving = [tangent is not None for tangent in d_closed_over]
        moving.append(any(tangent is not None for tangent in (dx, dw, *d_terms)))
        as_differentiated = _value_under_derivative(activation, moving)
    else:
        as_differentiated = activation
    # The sign of a ReLU's result tells its slope, so what leads up to it may need nothing saved.
    ends_in_relu = _ends_in_relu(activation) and call.problem.out_dtype in FLOATS
    rest = _without_last(activation) if ends_in_relu else activation
    is_identity = rest.outvars == rest.invars[-1:]
    try:
        y, *saved = _layer(call, as_differentiated, saves or not is_identity, *primals)
    except epilogue.NotFusableError as error:  # a rule does what its function does not
        unfused = dataclasses.replace(
            call.with_problem(out_dtype=call.acc_dtype), unfused=str(error)
        )
        z = fuse(unfused, x, w, terms, lambda z: z)
        [y] = core.jaxpr_as_fun(as_differentiated)(*closed_over, z)
        y, saved = y.astype(call.problem.out_dtype), [z.astype(call.derivative_dtype)]

    d_sums = derivatives.tangent(call.bilinear(call.derivative_dtype), (x, w), (dx, dw))
    dz = None
    if parts := [part for part in (d_sums, *d_terms) if part is not None]:
        dz = _add(parts[0].astype(call.acc_dtype), parts[1:])
        dz = jnp.broadcast_to(dz, y.shape, out_sharding=call.out_sharding)
        _, dz = mesh_types.varying_alike(y, dz)

    dy = dz if is_identity else _tangent(rest, [*closed_over, *saved], [*d_closed_over, dz])
    if ends_in_relu and dy is not None:
        on = y > 0
        dy = _recomputed_jvp(lambda dy: jnp.where(on, dy, 0), [jnp.zeros_like(dy)], [dy])
    results = [y, *saved] if saves else [y]
    return results, [_as_tangent(call, *pair) for pair in zip(results, (dy, dz), strict=False)]


def _tangent(
    activation: Any, primals: Arrays, tangents: Sequence[jax.Array | None]
) -> jax.Array | None:
    """The tangent of the activation's result. `None` stands for zero."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    if not moving or not jnp.issubdtype(activation.out_avals[0].dtype, jnp.floating):
        return None

    def activate(*moved: jax.Array) -> jax.Array:
        *closed_over, z = jaxprs.replaced(primals, moving, moved)
        return core.jaxpr_as_fun(activation)(*closed_over, z.astype(jnp.float32))[0]

    directions = [jnp.astype(tangent, primals[i].dtype) for i, tangent in moving.items()]
    return _recomputed_jvp(activate, [primals[i] for i in moving], directions)


def _recomputed_jvp(fn: Callable[..., jax.Array], primals: Arrays, tangents: Arrays) -> jax.Array:
    """The backward pass repeats `fn`, so that it keeps none of its float32 values."""
    # Under `jax_remat3`, a checkpoint's `jvp` cannot be transposed, but its linearisation can.
    _, linear = jax.linearize(jax.checkpoint(fn, prevent_cse=False), *primals)
    return linear(*tangents)


def _has_forward_rule(activation: Any) -> bool:
    """A custom derivative's rule also gives the value, which need not be its function's."""
    calls = (eqn for eqn in jaxprs.equations(activation) if jaxprs.name(eqn) in jaxprs.CUSTOM_CALLS)
    return not all(map(is_relu, calls))


def _value_under_derivative(activation: Any, moving: Sequence[bool]) -> Any:
    """The jaxpr of what the activation returns when its `moving` arguments are differentiated."""
    indices = [i for i, moves in enumerate(moving) if moves]

    def value(*args: jax.Array) -> jax.Array:
        def activate(*moved: jax.Array) -> jax.Array:
            return core.jaxpr_as_fun(activation)(*jaxprs.replaced(args, indices, moved))[0]

        return jax.vjp(activate, *(args[i] for i in indices))[0]

    return jax.make_jaxpr(value)(*activation.in_avals)


def _as_tangent(call: Call, primal: jax.Array, tangent: jax.Array | None) -> Any:
    if tangent is None or not jnp.issubdtype(primal.dtype, jnp.floating):
        return SymbolicZero(jax.typeof(primal).to_tangent_aval())
    _, tangent = mesh_types.varying_alike(primal, tangent.astype(primal.dtype))
    return mesh_types.sharded_like(call.out_sharding, tangent)


def _add(sums: jax.Array, terms: Arrays) -> jax.Array:
    for term in terms:
        sums += term.astype(sums.dtype)
    return sums


def _sums(call: Call, x: jax.Array) -> jax.ShapeDtypeStruct:
    return mesh_types.stand_in(x, call.problem.result_shape, call.acc_dtype, call.out_sharding)


def _ends_in_relu(jaxpr: Any) -> bool:
    return bool(jaxpr.eqns) and jaxpr.eqns[-1].outvars == jaxpr.outvars and is_relu(jaxpr.eqns[-1])


def is_relu(eqn: Any) -> bool:
    """Whether this calls `jax.nn.relu`, whose slope at zero `jnp.maximum` lacks."""
    is_unary = len(eqn.invars) == len(eqn.outvars) == 1  # `checkify` adds its errors to both
    return is_unary and jaxprs.name(eqn) == "custom_jvp_call" and _source(eqn) == _relu_source()


@functools.cache
def _relu_source() -> str:
    return _source(jax.make_jaxpr(jax.nn.relu)(0.0).eqns[0])


def _source(custom_jvp_call: Any) -> str:
    """The name, file and line of the function."""
    return jaxprs.callees(custom_jvp_call)[0].debug_info.func_src_info


def _without_last(jaxpr: Any) -> Any:
    return jaxpr.replace(eqns=jaxpr.eqns[:-1], outvars=jaxpr.eqns[-1].invars)
