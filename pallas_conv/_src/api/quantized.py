"""The quantised convolution: integer sums, then an epilogue that makes real values of them.

Over the taps that fall inside the input, with zero points `a` and `b`,

    Σ (x − a)(w − b)  =  Σ x w  −  a Σ (w − b)  −  b Σ x.

The kernel computes the first sum from the arrays as they are. The others are epilogue operands.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_conv._src.api import arguments, conv, eager
from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.primitive import long_sums, primitive, taylor
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec import elementwise
from pallas_conv._src.spec.dtypes import FLOAT32, INT32
from pallas_conv._src.spec.problem import Axis, Problem

_QUANTISED = tuple(np.dtype(name) for name in ("int8", "uint8", "int16", "uint16", "int32"))

# A NumPy array if its value is known while tracing, else a JAX array, or None if it has no effect.
type Parameter = Any
type Shape = tuple[int, ...]


def quantized_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    x_scale: ArrayLike,
    w_scale: ArrayLike,
    x_zero_point: ArrayLike = 0,
    w_zero_point: ArrayLike = 0,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | Callable[[jax.Array], jax.Array] | None = None,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    algorithm: str = "auto",
    interpret: bool = False,
) -> jax.Array:
    """Convolves the real values `scale * (q - zero_point)` that 8-bit integers stand for.

    Padding stands for the real value zero. The sums are exact, in int32, and the rest is float32.
    It has no gradient. The arguments that are not listed here are those of `conv`.

    Args:
      x: `(N, *spatial, C)`, int8 or uint8.
      w: `(*taps, C // groups, K)`, int8 or uint8.
      bias: floats in real units, or int32 in the sums' units, which are `x_scale * w_scale`.
      x_scale: a positive number.
      w_scale: a positive number, or `(K,)` of them.
      x_zero_point: an integer.
      w_zero_point: an integer, or `(K,)` of them.
      out_scale: a positive number, or `(K,)` of them. With it, the result is quantised: rounded
        half to even, and saturated. Without it, the result holds real values.
      out_zero_point: an integer, or `(K,)` of them.
      residual: floats in real units.
      activation: it gets and gives real values.
      out_dtype: with `out_scale`, an integer type, by default that of `x`. Without it, a floating
        type, by default float32.

    Returns:
      An array of shape `(N, *output_spatial, K)`.
    """
    arguments.check_algorithm(algorithm, interpret)
    x, w = _bytes("x", x), _bytes("w", w)
    arguments.check_inputs(x, jax.ShapeDtypeStruct(w.shape, x.dtype), groups)
    final_dtype = _out_dtype(out_dtype, x.dtype, quantised=out_scale is not None)

    # These checks read values, which `_convolve` may get only as tracers.
    channels = (*[1] * (x.ndim - 1), w.shape[-1])
    scale = _scale("x_scale", x_scale) * _scale("w_scale", w_scale, channels)
    inverse = None if out_scale is None else 1 / _scale("out_scale", out_scale, channels)
    x_zero = _zero_point("x_zero_point", x_zero_point, x.dtype)
    w_zero = _zero_point("w_zero_point", w_zero_point, w.dtype, channels)
    if inverse is None and not (isinstance(out_zero_point, int) and out_zero_point == 0):
        raise ValueError("out_zero_point needs out_scale: without it the result holds real values")
    out_dtype = INT32 if inverse is None else final_dtype
    out_zero = _zero_point("out_zero_point", out_zero_point, out_dtype, channels)
    arrays = x, w, bias, residual, scale, inverse, x_zero, w_zero, out_zero
    options = stride, padding, dilation, groups, precision, out_sharding, algorithm, interpret
    return _convolve(*arrays, activation, final_dtype, options)


@eager.jit("x", "w", "bias", "residual", "scale", "inverse", "x_zero", "w_zero", "out_zero")
def _convolve(
    x: jax.Array,
    w: jax.Array,
    bias: Any,
    residual: Any,
    scale: Parameter,
    inverse: Parameter,
    x_zero: Parameter,
    w_zero: Parameter,
    out_zero: Parameter,
    activation: Any,
    final_dtype: np.dtype,
    options: tuple[Any, ...],
) -> jax.Array:
    """Convolves with checked scales and zero points. `options` are those of `channels_last`."""
    like_x = mesh_types.stand_in(w, w.shape, x.dtype, mesh_types.explicit_sharding(jax.typeof(w)))
    call = conv.channels_last(x, like_x, *options)
    call = dataclasses.replace(call, acc_dtype=INT32, final_dtype=final_dtype)
    activate = arguments.activation(activation)
    offset, real_terms = _terms(bias, residual, call.problem.y_shape)

    def real_values(sums: jax.Array) -> jax.Array:
        terms = (term.astype(FLOAT32) for term in real_terms)
        return functools.reduce(jnp.add, terms, sums.astype(FLOAT32) * scale)

    def finish(real: jax.Array) -> jax.Array:
        real = arguments.activation_result(activate(real)).astype(FLOAT32)
        if inverse is None:
            return real
        steps, limits = jnp.round(real * inverse), np.iinfo(final_dtype)
        steps = steps if out_zero is None else steps + out_zero.astype(FLOAT32)
        return jnp.clip(steps, float(limits.min), float(limits.max)).astype(INT32)

    is_signed = x.dtype == w.dtype == np.int8 and x_zero is None and w_zero is None
    largest_product = None if is_signed else long_sums.UNSIGNED_PRODUCT
    if long_sums.may_overflow(call, largest_product):

        def piece(call: Call, x: jax.Array, w: jax.Array) -> jax.Array:
            call, x, correct = _without_zero_points(call, x, w, x_zero, w_zero, None)
            return _run(call, x, w, lambda sums: correct(sums).astype(FLOAT32))

        call = dataclasses.replace(call, unfused="the sums are too long for int32")
        in_floats = call.with_problem(out_dtype=FLOAT32)
        sums = long_sums.in_pieces(piece, in_floats, x, w, largest_product)
        sums = sums if offset is None else sums + offset.astype(FLOAT32)
        return finish(real_values(sums)).astype(final_dtype)

    call, x, correct = _without_zero_points(call, x, w, x_zero, w_zero, offset)

    def dequantise(sums: jax.Array) -> jax.Array:
        return real_values(correct(sums))

    try:
        return _run(call.with_problem(out_dtype=final_dtype), x, w, lambda s: finish(dequantise(s)))
    except elementwise.NotFusableError as error:
        call = dataclasses.replace(call.with_problem(out_dtype=FLOAT32), unfused=str(error))
    return finish(_run(call, x, w, dequantise)).astype(final_dtype)


def _without_zero_points(
    call: Call, x: jax.Array, w: jax.Array, x_zero: Parameter, w_zero: Parameter, offset: Parameter
) -> tuple[Call, jax.Array, Callable[[jax.Array], jax.Array]]:
    """Returns a call, its `x`, and what turns its sums into `Σ (x − a)(w − b) + offset`."""
    if x_zero is not None:
        if _padding_is_cheaper(call.problem):
            call, x = _padded(call, x, x_zero)
        shift = -x_zero * _weight_sums(call.problem, w, w_zero)
        offset = shift if offset is None else offset + shift
    window_sums = None if w_zero is None else _window_sums(call.problem, x)

    def correct(sums: jax.Array) -> jax.Array:
        sums = sums if offset is None else sums + offset
        return sums if window_sums is None else sums - window_sums * w_zero

    return call, x, correct


def _run(call: Call, x: jax.Array, w: jax.Array, fn: Callable[..., jax.Array]) -> jax.Array:
    x, w = mesh_types.varying_alike(x, w)
    sums = mesh_types.stand_in(x, call.problem.y_shape, INT32, call.out_sharding)
    program, operands = elementwise.from_jaxpr(elementwise.to_jaxpr(fn, sums))
    return _bind(dataclasses.replace(call, epilogue=program), x, w, *operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bind(call: Call, *arrays: jax.Array) -> jax.Array:
    taylor.resume_jet()
    return primitive.bind(call, *arrays)[0]


@_bind.defjvp
def _no_gradient(*_: Any) -> NoReturn:
    raise TypeError(
        "quantized_conv has no gradient. Train with conv, or pass its floating arguments "
        "through jax.lax.stop_gradient"
    )


def _is_padded(axis: Axis) -> bool:
    return any(jax.export.is_symbolic_dim(edge) or edge > 0 for edge in (axis.low, axis.high))


def _padding_is_cheaper(problem: Problem) -> bool:
    """Says whether a padded copy of `x` is smaller than a correction for each pixel of an image."""
    pixels = math.prod(axis.outputs for axis in problem.axes if _is_padded(axis))
    excess = INT32.itemsize * pixels * problem.features - math.prod(problem.x_shape)
    return any(map(_is_padded, problem.axes)) and (jax.export.is_symbolic_dim(excess) or excess > 0)


def _padded(call: Call, x: jax.Array, zero: Parameter) -> tuple[Call, jax.Array]:
    """Returns the same call without padding, and an `x` that has its zero point around it."""
    x = _pad(call.problem, x, jnp.asarray(zero).astype(x.dtype))
    axes = zip(call.problem.axes, x.shape[1:-1], strict=True)
    unpadded = tuple(dataclasses.replace(axis, size=size, low=0, high=0) for axis, size in axes)
    return call.with_problem(axes=unpadded), x


def _pad(problem: Problem, x: jax.Array, value: jax.Array) -> jax.Array:
    return lax.pad(x, value, [(0, 0, 0), *((a.low, a.high, 0) for a in problem.axes), (0, 0, 0)])


def _weight_sums(problem: Problem, w: jax.Array, zero: Parameter) -> jax.Array:
    """Returns Σ (w − zero) over the taps inside the input. An unpadded axis has size one."""
    sums = (w.astype(INT32) - (np.int32(0) if zero is None else zero)).sum(-2, dtype=INT32)
    for i, axis in enumerate(problem.axes):
        sums = jnp.moveaxis(sums, i, -1)[..., None, :]
        if _is_padded(axis):
            read = np.arange(axis.outputs)[:, None] * axis.stride - axis.low
            read = read + np.arange(axis.taps) * axis.dilation
            sums = jnp.where((read >= 0) & (read < axis.size), sums, 0)
        sums = jnp.moveaxis(sums.sum(-1, dtype=INT32), -1, i)
    return sums[None]


def _window_sums(problem: Problem, x: jax.Array) -> jax.Array:
    """Returns Σ x over what each output reads."""
    grouped = x.reshape(*x.shape[:-1], problem.groups, problem.group_channels)
    sums = _pad(problem, grouped.sum(-1, dtype=INT32), jnp.int32(0))
    taps, strides, dilations = (
        (1, *(getattr(axis, name) for axis in problem.axes), 1)
        for name in ("taps", "stride", "dilation")
    )
    sums = lax.reduce_window(sums, np.int32(0), lax.add, taps, strides, "VALID", None, dilations)
    return sums if problem.groups == 1 else jnp.repeat(sums, problem.group_features, axis=-1)


def _bytes(name: str, value: Any) -> jax.Array:
    array = arguments.array(name, value)
    if array.dtype not in (np.int8, np.uint8):
        raise TypeError(f"{name} must be int8 or uint8; got {array.dtype}. For floats, use conv")
    return array


def _out_dtype(value: Any, x_dtype: np.dtype, quantised: bool) -> np.dtype:
    dtype = arguments.out_dtype(value, x_dtype if quantised else FLOAT32)
    if quantised and dtype not in _QUANTISED:
        names = ", ".join(map(str, _QUANTISED))
        raise TypeError(f"with out_scale, out_dtype must be one of {names}; got {dtype}")
    if not quantised and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"out_dtype must be a floating type unless out_scale is given too; got {dtype}"
        )
    return dtype


def _terms(
    bias: Any, residual: Any, shape: tuple[int, ...]
) -> tuple[jax.Array | None, list[jax.Array]]:
    """Returns what is added to the integer sums, and what to their real values."""
    offset, real = None, []
    for name, value in (("bias", bias), ("residual", residual)):
        if value is None:
            continue
        term = lax.broadcast_to_rank(arguments.addend(name, value, shape, FLOAT32), len(shape))
        if jnp.issubdtype(term.dtype, jnp.floating):
            real.append(term)
        elif name == "bias" and term.dtype == INT32:
            offset = term
        else:
            other = "or int32 in the units of the sums" if name == "bias" else "so dequantise it"
            raise TypeError(f"{name} must be floats in real units, {other}; got {term.dtype}")
    return offset, real


def _scale(name: str, value: Any, channels: Shape | None = None) -> Parameter:
    scale = _parameter(name, value, channels)
    if jnp.issubdtype(scale.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real; got {scale.dtype}")
    scale = scale.astype(FLOAT32)
    if isinstance(scale, np.ndarray) and not np.all((scale > 0) & np.isfinite(scale)):
        raise ValueError(f"{name} must be positive and finite; got {value}")
    return scale


def _zero_point(name: str, value: Any, dtype: np.dtype, channels: Shape | None = None) -> Parameter:
    """Returns a checked zero point, or `None` if it is known to be zero."""
    zero, limits = _parameter(name, value, channels), np.iinfo(dtype)
    if not jnp.issubdtype(zero.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer; got {zero.dtype}")
    if isinstance(zero, np.ndarray) and np.any((zero < limits.min) | (zero > limits.max)):
        raise ValueError(f"{name} must be a {dtype}, {limits.min} to {limits.max}; got {value}")
    return None if isinstance(zero, np.ndarray) and not zero.any() else zero.astype(INT32)


def _parameter(name: str, value: Any, channels: Shape | None) -> Parameter:
    """Returns one number or, if the shape `channels` is given, one for each output channel."""
    if not isinstance(value, jax.Array):
        arguments.check_array(name, value)
        value = np.asarray(value)
    if value.shape in ((), (1,)):
        return value.reshape(())
    if channels is None or value.shape != channels[-1:]:
        other = f", or one for each output channel, shape {channels[-1:]}" if channels else ""
        raise ValueError(f"{name} must be one number{other}; got shape {value.shape}")
    return value.reshape(channels)
