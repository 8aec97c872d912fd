"""A 1×1 convolution of channels-first images, read in place: the weights times each image.

Such a layer is bound by memory, so transposing its arrays would triple its time.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from pallas_conv._src.arrays.matmul import matmul
from pallas_conv._src.blocks.window import channel_multiple
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.kernels import rewrite, tiling
from pallas_conv._src.problem import Axis, Problem

LONE_AXIS = 2


@dataclasses.dataclass(frozen=True)
class Config:
    """The matrix product has one tile."""


def why_not(problem: Problem) -> str | None:
    pixels = math.prod(problem.x_shape[1:-1])
    if not problem.channels_first or problem.computes == "dw":
        return "it is for the activations of channels-first layers"
    if problem.groups > 1 or any(axis != Axis(axis.size) for axis in problem.axes):
        return "it takes dense 1×1 layers with no stride or padding"
    if problem.dtype.itemsize != 2 or pixels % channel_multiple(problem.dtype) or pixels < 128:
        return "it takes 16-bit images of at least 128 pixels, a multiple of 8"
    return None


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    return rewrite.as_forward(problem)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    yield Config()


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    multiply = 1.3 * problem.multiply_adds / (tiling.MULTIPLY_ADDS_PER_CYCLE * cores)
    return tiling.soft_max(multiply, 1.2 * tiling.memory_cycles(problem, epilogue)) + 5000


def run(
    problem: Problem,
    epilogue: Epilogue,
    config: Config,
    x: jax.Array,
    w: jax.Array,
    operands: Sequence[jax.Array],
    *,
    cores: int,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    # These transposes undo the caller's, and XLA drops both.
    images = jnp.moveaxis(x, -1, 1).reshape(problem.batch, problem.channels, -1)
    y = matmul(
        w.reshape(w.shape[-2:]),
        images,
        transpose_a=not problem.mirrored,
        out_dtype=problem.out_dtype,
        interpret=interpret,
    )
    return (jnp.moveaxis(y.reshape(*y.shape[:2], *problem.y_shape[1:-1]), 1, -1),)
