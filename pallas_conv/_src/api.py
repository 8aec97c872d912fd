"""The public convolutions. Each turns its caller's spelling into one `Call`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_conv._src import arguments, epilogue, primitive
from pallas_conv._src.call import Call
from pallas_conv._src.problem import Axis, Problem


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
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
    """`activation(x ⋆ w + bias + residual)`, computed in float32 and rounded once.

    Args:
      x: `(N, *spatial, C)`, with one to three spatial axes.
      w: `(*taps, C // groups, K)`, in the dtype of `x`.
      bias: `(K,)`, or any shape that broadcasts to the output's.
      stride: an int, or one for each spatial axis.
      padding: "SAME", "SAME_LOWER", "VALID" or (with one axis) "CAUSAL"; an int; or, for each
        axis, an int or a `(low, high)` pair. Negative padding crops.
      dilation: the spacing of the taps: an int, or one for each spatial axis.
      groups: how many independent groups the channels form. `groups=C` is depthwise.
      residual: an array that broadcasts to the output's shape.
      activation: the name of an elementwise function in `jax.nn`, or a JAX function, which may
        close over arrays. One that cannot be fused runs after the kernel, and `explain` says so.
      precision: as in `jax.lax`. On a GPU, float32 products are TF32 unless it is "highest".
      out_dtype: the result's dtype; by default that of `x`.
      out_sharding: as in `jax.lax.conv_general_dilated`.
      algorithm: "auto" takes the fastest of the kernels and XLA. "implicit_gemm", "direct",
        "winograd" and "xla" each run, or raise a `ValueError` that says why they cannot.
      interpret: run the kernels in Pallas's interpreter, which is slow but needs no GPU.

    Returns:
      An array of shape `(N, *output_spatial, K)`.
    """
    arguments.check_algorithm(algorithm, interpret)
    x, w = arguments.array("x", x), arguments.array("w", w)
    arguments.check_inputs(x, w, groups)
    arguments.check_precision(precision)
    arguments.check_out_sharding(out_sharding)
    activate = arguments.activation(activation)
    final_dtype = arguments.out_dtype(out_dtype, x.dtype)
    rank = x.ndim - 2
    dilation = arguments.steps("dilation", dilation, rank)
    spatial = "DHW"[-rank:]

    call, shape = _ask_lax(
        x,
        w,
        algorithm,
        interpret,
        window_strides=arguments.steps("stride", stride, rank),
        padding=arguments.padding(padding, w.shape[:-2], dilation),
        rhs_dilation=dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=operator.index(groups),
        precision=precision,
        out_sharding=out_sharding,
    )
    if bias is None and residual is None and activation is None and final_dtype == x.dtype:
        return primitive.bind(call, x, w)

    sum_dtype = _sum_dtype(x.dtype, final_dtype)
    call = dataclasses.replace(call, sum_dtype=sum_dtype, final_dtype=final_dtype)
    terms = [
        arguments.addend(name, term, shape, sum_dtype)
        for name, term in (("bias", bias), ("residual", residual))
        if term is not None
    ]
    return _fuse(call, x, w, shape, terms, activate)


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    algorithm: str = "auto",
    interpret: bool = False,
) -> jax.Array:
    """A drop-in for `jax.lax.conv_general_dilated`: the same arguments, results and errors.

    `algorithm` and `interpret` are as in `conv`. The kernels are channels-last, so with any other
    `dimension_numbers` the arrays are transposed around them.
    """
    arguments.check_algorithm(algorithm, interpret)
    call, _ = _ask_lax(
        lhs,
        rhs,
        algorithm,
        interpret,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    return primitive.bind(call, lhs, rhs)


def _fuse(
    call: Call,
    x: jax.Array,
    w: jax.Array,
    shape: tuple[int, ...],
    terms: list[jax.Array],
    activate: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Runs `activate(convolution + terms)`, with as much as can be in the call's epilogue."""

    def add(y: jax.Array) -> jax.Array:
        for term in terms:
            y += lax.broadcast_to_rank(term.astype(y.dtype), y.ndim)
        return y

    def convolve(dtype: np.dtype, *operands: jax.Array, **changes: Any) -> jax.Array:
        problem = dataclasses.replace(call.problem, out_dtype=dtype)
        changed = dataclasses.replace(call, problem=problem, **changes)
        return primitive.bind(changed, x, w, *operands)

    def finish(y: jax.Array) -> jax.Array:
        return arguments.activation_result(activate(y)).astype(call.final_dtype)

    if call.sum_dtype != jnp.float32:  # only XLA can run it, and XLA does its own fusing
        return finish(add(convolve(call.sum_dtype)))
    try:
        program, operands = epilogue.trace(lambda y: activate(add(y)), shape)
    except epilogue.NotFusableError as error:
        reason = str(error)
    else:
        return convolve(call.final_dtype, *operands, epilogue=program)
    program, operands = epilogue.trace(add, shape)
    return finish(convolve(call.sum_dtype, *operands, epilogue=program, unfused=reason))


def _sum_dtype(dtype: np.dtype, out_dtype: np.dtype) -> np.dtype:
    """32 bits of the input's kind, or 64 if the input or the output has them."""
    for kind, narrow, wide in (
        (jnp.floating, np.float32, np.float64),
        (jnp.signedinteger, np.int32, np.int64),
        (jnp.unsignedinteger, np.uint32, np.uint64),
        (jnp.complexfloating, np.complex64, np.complex128),
    ):
        if jnp.issubdtype(dtype, kind):
            return np.dtype(wide if wide in (dtype, out_dtype) else narrow)
    raise AssertionError(dtype)


def _ask_lax(
    x: jax.Array, w: jax.Array, algorithm: str, interpret: bool, **options: Any
) -> tuple[Call, tuple[int, ...]]:
    """A plain convolution and its result's shape, as lax reads these options.

    Tracing lax's function gives its defaults, its canonical forms and its very exceptions.
    """
    jaxpr = jax.make_jaxpr(functools.partial(lax.conv_general_dilated, **options))(x, w)
    [eqn] = [eqn for eqn in jaxpr.eqns if eqn.primitive is lax.conv_general_dilated_p]
    return describe(eqn, algorithm, bool(interpret)), jaxpr.out_avals[0].shape


def describe(eqn: Any, algorithm: str, interpret: bool) -> Call:
    """The call that computes the same as an equation of lax's convolution."""
    params = eqn.params
    x, w, y = (var.aval for var in (*eqn.invars, *eqn.outvars))
    layout = lax.ConvDimensionNumbers(*map(tuple, params["dimension_numbers"]))
    batch, channels, *sizes = (x.shape[i] for i in layout.lhs_spec)
    features, _, *taps = (w.shape[i] for i in layout.rhs_spec)

    # lax leaves these mistakes for its lowering to find, which a kernel would never reach.
    spacings = []
    for name in ("window_strides", "rhs_dilation", "lhs_dilation"):
        spacings.append(params[name] or (1,) * len(sizes))
        if len(spacings[-1]) != len(sizes) or any(step < 1 for step in spacings[-1]):
            raise ValueError(
                f"{name} must hold a positive int for each of the {len(sizes)} spatial axes; "
                f"got {params[name]}"
            )

    axes = tuple(
        Axis(*map(_dimension, (size, count, stride, dilation, low, high, lhs_dilation)))
        for size, count, (low, high), stride, dilation, lhs_dilation in zip(
            sizes, taps, params["padding"], *spacings, strict=True
        )
    )
    problem = Problem(
        batch=batch,
        axes=axes,
        channels=channels,
        features=features,
        groups=_dimension(params["feature_group_count"]),
        dtype=x.dtype,
        out_dtype=y.dtype,
        exact_float32=x.dtype == jnp.float32 and _rules_out_tf32(params["precision"]),
    )
    return Call(
        problem=problem,
        layout=layout,
        batch_groups=_dimension(params["batch_group_count"]),
        precision=params["precision"],
        sum_dtype=y.dtype,
        final_dtype=y.dtype,
        out_sharding=params["out_sharding"],
        algorithm=algorithm,
        interpret=interpret,
    )


def _dimension(size: Any) -> Any:
    """A Python int in place of a NumPy one. Symbolic sizes stay as they are."""
    return size if jax.export.is_symbolic_dim(size) else operator.index(size)


def _rules_out_tf32(precision: Any) -> bool:
    if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        return lax.Precision.HIGHEST in precision
    # Full float32 is at least as accurate as any other dot algorithm for float32 inputs.
    presets = lax.DotAlgorithmPreset
    return precision not in (None, presets.DEFAULT, presets.TF32_TF32_F32)
