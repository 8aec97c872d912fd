"""What is timed on a layer: each pass as a user writes it with pallas_conv, and with lax."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

import pallas_conv
from benchmarks.layers import Layer


class Operands(NamedTuple):
    x: jax.Array
    w: jax.Array
    bias: jax.Array
    residual: jax.Array  # and the gradients' `dy`, which has the same shape


type Conv = Callable[..., jax.Array]
type Call = Callable[[Operands], jax.Array]


@dataclasses.dataclass(frozen=True)
class Pass:
    plain: Callable[[Conv, Operands], jax.Array]  # around a bare `conv(x, w)`
    fused: Callable[[Conv, Operands], jax.Array]  # around `pallas_conv.conv`
    reads: tuple[str, ...]  # the operands that must come from device memory
    computes: Literal["y", "dx", "dw"] = "y"


def _forward(conv: Conv, operands: Operands) -> jax.Array:
    return conv(operands.x, operands.w)


def _silu_after(conv: Conv, operands: Operands) -> jax.Array:
    return jax.nn.silu(conv(operands.x, operands.w) + operands.bias + operands.residual)


def _silu_inside(conv: Conv, operands: Operands) -> jax.Array:
    x, w, bias, residual = operands
    return conv(x, w, bias, residual=residual, activation="silu")


def _dx(conv: Conv, operands: Operands) -> jax.Array:
    # Unlike `jax.vjp`, this leaves no forward convolution in the program.
    return jax.linear_transpose(lambda x: conv(x, operands.w), operands.x)(operands.residual)[0]


def _dw(conv: Conv, operands: Operands) -> jax.Array:
    return jax.linear_transpose(lambda w: conv(operands.x, w), operands.w)(operands.residual)[0]


PASSES = {
    "forward": Pass(_forward, _forward, reads=("x", "w")),
    "fused": Pass(_silu_after, _silu_inside, reads=Operands._fields),
    "dx": Pass(_dx, _dx, reads=("residual", "w"), computes="dx"),
    "dw": Pass(_dw, _dw, reads=("x", "residual"), computes="dw"),
}


def our_call(layer: Layer, name: str, algorithm: str, interpret: bool = False) -> Call:
    """The pass `name` on pallas_conv. The algorithm "pallas" forces the kernel for the layer."""
    if algorithm == "pallas":
        depthwise = layer.groups == layer.cin
        algorithm = "direct" if depthwise or layer.problem.exact_float32 else "implicit_gemm"
    choice: dict[str, Any] = {"algorithm": algorithm, "interpret": interpret}

    if max(layer.lhs_dilation) > 1:  # only the drop-in takes this, and it has no epilogue
        drop_in = functools.partial(
            pallas_conv.conv_general_dilated, **_lax_options(layer), **choice
        )
        return functools.partial(PASSES[name].plain, drop_in)
    conv = functools.partial(
        pallas_conv.conv,
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        groups=layer.groups,
        precision=layer.precision,
        **choice,
    )
    return functools.partial(PASSES[name].fused, conv)


def xla_call(layer: Layer, name: str) -> Call:
    conv = functools.partial(jax.lax.conv_general_dilated, **_lax_options(layer))
    return functools.partial(PASSES[name].plain, conv)


def random_operands(layer: Layer, key: jax.Array) -> Operands:
    """Normal values, with the weights scaled so that the convolution's outputs are too."""
    problem = layer.problem
    shapes = (problem.x_shape, problem.w_shape, (layer.cout,), problem.y_shape)
    x, w, bias, residual = map(jax.random.normal, jax.random.split(key, len(shapes)), shapes)
    w /= math.sqrt(math.prod(problem.w_shape[:-1]))
    return Operands(*(jnp.astype(array, layer.dtype) for array in (x, w, bias, residual)))


def operand_shapes(layer: Layer) -> Operands:
    return jax.eval_shape(lambda: random_operands(layer, jax.random.key(0)))


def _lax_options(layer: Layer) -> dict[str, Any]:
    axes = "DHW"[-len(layer.spatial) :]
    return {
        "window_strides": layer.stride,
        "padding": layer.padding,
        "lhs_dilation": layer.lhs_dilation,
        "rhs_dilation": layer.dilation,
        "dimension_numbers": (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        "feature_group_count": layer.groups,
        "precision": layer.precision,
    }
