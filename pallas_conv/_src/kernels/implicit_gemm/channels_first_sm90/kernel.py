"""Runs a 1×1 convolution of channels-first images in place, as the weights times each image.

Such a layer is bound by memory, so transposing its arrays would triple its time.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from pallas_conv._src.kernels import kernel, tiling
from pallas_conv._src.kernels.implicit_gemm.channels_first_sm90 import cost
from pallas_conv._src.kernels.kernel import Allocation, ConvKernel, Inputs, Outputs
from pallas_conv._src.kernels.rewrites.adjoint import as_forward
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.problem import Axis, channel_multiple
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.standalone import matmul
from pallas_conv._src.util.integers import cdiv

_MIN_TILES = 48  # fewer SMs are slower than transposing for all of them


@dataclasses.dataclass(frozen=True)
class Config:
    """The matrix product has one tile, so there is nothing to decide."""


def why_not(spec: Spec) -> str | None:
    problem = spec.problem
    pixels = math.prod(problem.x_shape[1:-1])
    if not problem.channels_first or spec.epilogue != Elementwise():
        return "it is for channels-first layers with no epilogue"
    if problem.groups > 1 or any(axis != Axis(axis.size) for axis in problem.axes):
        return "it takes dense 1×1 layers with no stride or padding"
    if not problem.traits.is_paired or pixels % channel_multiple(problem.dtype) or pixels < 128:
        return "it takes 16-bit images of at least 128 pixels, a multiple of 8"
    if problem.computes == "dw":  # each image gives a whole float32 gradient, and they are added
        narrow, wide = sorted((problem.channels, problem.features))
        tiles = problem.batch * math.prod(map(cdiv, (narrow, wide), matmul.TILE))
        are_partials_small = cost.partial_bytes(problem) <= tiling.SCRATCH_BYTES
        if tiles < _MIN_TILES or pixels < 8 * narrow or not are_partials_small:
            return "it takes a weight gradient only of many large images"
    return None


def run(
    spec: Spec, config: Config, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    problem = spec.problem
    multiply = functools.partial(matmul.multiply, ctas=allocation.ctas, interpret=interpret)
    if problem.computes == "dw":
        x, dy = _matrices(inputs.lhs), _matrices(inputs.rhs)
        flipped = problem.channels > problem.features  # the tile's long side suits the wider
        a, b = (dy, x) if flipped else (x, dy)
        each = multiply(a, b, c=None, transposes=(False, True), out_dtype=jnp.float32)
        dw = each.sum(0).T if flipped else each.sum(0)
        return Outputs(dw.astype(problem.out_dtype).reshape(problem.w_shape))
    w, x = inputs.rhs.reshape(inputs.rhs.shape[-2:]), _matrices(inputs.lhs)
    transposes = not problem.mirrored, False
    y = multiply(w, x, c=None, transposes=transposes, out_dtype=problem.out_dtype)
    return Outputs(jnp.moveaxis(y.reshape(*y.shape[:2], *problem.y_shape[1:-1]), 1, -1))


def _matrices(images: jax.Array) -> jax.Array:
    """Views each image as `channels × pixels`. This undoes the caller's transpose at no cost."""
    return jnp.moveaxis(images, -1, 1).reshape(len(images), images.shape[-1], -1)


KERNEL: ConvKernel[Config, Allocation] = ConvKernel(
    name="implicit_gemm.channels_first.sm90",
    summary="it runs on tensor cores",
    passes=kernel.FORWARD_AND_DX | kernel.DW,
    why_not=why_not,
    rewrite=lambda spec: as_forward(spec.problem),
    candidates=lambda spec: [Config()],
    allocate=lambda spec, config: Allocation(spec.device.sms, matmul.WARPGROUPS),
    min_cycles=cost.cycles,
    cycles=cost.cycles,
    run=run,
    reads_channels_first=True,
)
