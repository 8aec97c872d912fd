"""A 1×1 convolution of channels-first images, read in place: the weights times each image.

Such a layer is bound by memory, so transposing its arrays would triple its time.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.sm90.window import channel_multiple
from pallas_conv._src.kernels import rewrite, tiling
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Axis, Problem
from pallas_conv._src.standalone.matmul import TILE, matmul

LONE_AXIS = 2
_MIN_TILES = 48  # fewer multiprocessors are slower than transposing for all of them


@dataclasses.dataclass(frozen=True)
class Config:
    """The matrix product has one tile."""


def why_not(problem: Problem) -> str | None:
    pixels = math.prod(problem.x_shape[1:-1])
    if not problem.channels_first:
        return "it is for channels-first layers"
    if problem.groups > 1 or any(axis != Axis(axis.size) for axis in problem.axes):
        return "it takes dense 1×1 layers with no stride or padding"
    if problem.dtype.itemsize != 2 or pixels % channel_multiple(problem.dtype) or pixels < 128:
        return "it takes 16-bit images of at least 128 pixels, a multiple of 8"
    if problem.computes == "dw":  # each image gives a whole float32 gradient, and they are added
        narrow, wide = sorted((problem.channels, problem.features))
        tiles = problem.batch * math.prod(map(pl.cdiv, (narrow, wide), TILE))
        if (
            tiles < _MIN_TILES
            or _partial_bytes(problem) > tiling.SCRATCH_BYTES
            or pixels < 8 * narrow
        ):
            return "it takes a weight gradient only of many large images"
    return None


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    return rewrite.as_forward(problem)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    yield Config()


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    multiply = 1.3 * problem.multiply_adds / (tiling.MULTIPLY_ADDS_PER_CYCLE * cores)
    adding = tiling.pass_cycles(_partial_bytes(problem)) if problem.computes == "dw" else 0
    return (
        tiling.smooth_max(multiply, 1.2 * tiling.memory_cycles(problem, epilogue)) + adding + 5000
    )


def _partial_bytes(problem: Problem) -> int:
    return problem.batch * problem.channels * problem.features * 4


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
    if problem.computes == "dw":
        flipped = problem.channels > problem.features  # the tile's long side suits the wider
        pair = [_matrices(x), _matrices(w)][:: -1 if flipped else 1]
        dw = matmul(*pair, transpose_b=True, out_dtype=jnp.float32, interpret=interpret).sum(0)
        return ((dw.T if flipped else dw).astype(problem.out_dtype).reshape(problem.w_shape),)
    y = matmul(
        w.reshape(w.shape[-2:]),
        _matrices(x),
        transpose_a=not problem.mirrored,
        out_dtype=problem.out_dtype,
        interpret=interpret,
    )
    return (jnp.moveaxis(y.reshape(*y.shape[:2], *problem.y_shape[1:-1]), 1, -1),)


def _matrices(images: jax.Array) -> jax.Array:
    """Each as `channels × pixels`. This transpose undoes the caller's, and XLA drops both."""
    return jnp.moveaxis(images, -1, 1).reshape(len(images), images.shape[-1], -1)
