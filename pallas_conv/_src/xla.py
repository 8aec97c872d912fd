"""Runs a call on XLA's own convolution."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.call import Call
from pallas_conv._src.problem import Axis, span

_CUDNN_OPERATIONS = ("operand", "constant", "convert_element_type", "add", "max")


def run(
    call: Call, platforms: Collection[str], x: jax.Array, w: jax.Array, *operands: jax.Array
) -> jax.Array:
    """The call's result, computed in the way that suits the platforms that it is lowered for."""
    if "cpu" in platforms:
        call, x = _without_negative_padding(call, x)
    epilogue_dtype = call.sum_dtype
    if "cuda" in platforms and _is_16_bit_layer(call):
        # Asked for float32 sums, XLA widens the inputs and halves the tensor cores' speed.
        call = dataclasses.replace(call, sum_dtype=call.problem.dtype)
        if _cudnn_fuses(call):
            call, epilogue_dtype = _with_narrow_epilogue(call), call.problem.dtype

    y = lax.conv_general_dilated_p.bind(x, w, **call.lax_params())
    if call.epilogue.steps or y.dtype != call.problem.out_dtype:
        operands = tuple(_sharded_like(y, operand) for operand in operands)
        y = call.epilogue(y.astype(epilogue_dtype), *operands).astype(call.problem.out_dtype)
    return y


def _is_16_bit_layer(call: Call) -> bool:
    dtype = call.problem.dtype
    return dtype == call.final_dtype and dtype in (jnp.bfloat16, jnp.float16)


def _cudnn_fuses(call: Call) -> bool:
    """Whether the epilogue is no more than 16-bit bias, residual and ReLU, on a dense layer."""
    steps, dtype = call.epilogue.steps, call.problem.dtype
    return (
        call.problem.groups == 1
        and call.unfused is None
        and all(s.operation in _CUDNN_OPERATIONS for s in steps)
        and all(s.dtype in (dtype, jnp.float32) for s in steps)
        and all(s.detail == "0.0" for s in steps if s.operation == "constant")
        and sum(s.operation == "add" for s in steps) <= 2
        and all(operand.dtype == dtype for operand in call.epilogue.operands)
    )


def _with_narrow_epilogue(call: Call) -> Call:
    """XLA hands cuDNN only an epilogue written in the input's dtype. cuDNN runs it in float32."""
    steps = tuple(dataclasses.replace(s, dtype=call.problem.dtype) for s in call.epilogue.steps)
    return dataclasses.replace(call, epilogue=dataclasses.replace(call.epilogue, steps=steps))


def _without_negative_padding(call: Call, x: jax.Array) -> tuple[Call, jax.Array]:
    """Crops `x` instead: XLA's CPU convolution can read outside it (openxla/xla#48713)."""
    axes = []
    for dimension, axis in zip(call.layout.lhs_spec[2:], call.problem.axes, strict=True):
        static = all(isinstance(n, int) for n in (axis.size, axis.low, axis.high))
        if static and min(axis.low, axis.high) < 0:
            first, axis = _crop(axis)
            x = lax.slice_in_dim(x, first, first + axis.size, axis=dimension)
        axes.append(axis)
    problem = dataclasses.replace(call.problem, axes=tuple(axes))
    return dataclasses.replace(call, problem=problem), x


def _crop(axis: Axis) -> tuple[int, Axis]:
    """The first input that survives the padding, and the same axis over the survivors alone."""
    step = axis.lhs_dilation
    before, after = (max(0, -(pad // step)) for pad in (axis.low, axis.high))
    size = axis.size - before - after
    if size <= 0:
        zeros = span(axis.size, step) + axis.low + axis.high
        return 0, dataclasses.replace(axis, size=0, low=zeros, high=0)
    low, high = axis.low + before * step, axis.high + after * step
    return before, dataclasses.replace(axis, size=size, low=low, high=high)


def _sharded_like(y: jax.Array, operand: jax.Array) -> jax.Array:
    """With explicit mesh axes, the convolution decides the result's sharding, not an operand."""
    sharding = jax.typeof(y).sharding
    if not sharding.mesh.explicit_axes:
        return operand
    spec = (None if n == 1 else axis for n, axis in zip(operand.shape, sharding.spec, strict=True))
    return jax.reshard(operand, sharding.update(spec=jax.P(*spec)))
