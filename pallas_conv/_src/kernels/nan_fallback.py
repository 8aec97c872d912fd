"""Keeps a NaN in its group, on a layer whose groups are merged.

Merged groups have zeros in the weights between them, and zero times NaN is NaN. So such a problem
`spreads_nan`, and its kernel also stores a checksum of each tile. The direct kernel is then
launched on the same outputs, and returns at once unless a checksum is not finite.
"""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_conv._src.blocks.launch import Overwrite, Resource
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.window import align_channels
from pallas_conv._src.kernels import cost
from pallas_conv._src.kernels.kernel import Outputs
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec


class Checksums(Resource):
    """For each work tile, each row of its accumulators added up."""

    parts = ("_sums",)

    def __init__(self, work_tiles: Sequence[int], rows: int) -> None:
        self._sums: Any = jax.ShapeDtypeStruct((*work_tiles, rows), jnp.float32)

    @classmethod
    def of(cls, problem: Problem, work_tiles: Sequence[int], rows: int) -> Self | None:
        return cls(work_tiles, rows) if problem.spreads_nan else None

    def store(self, work_tile: Sequence[Index], acc: jax.Array) -> None:
        """`acc` is in `MATRIX_LAYOUT`, and must hold nothing from beyond the box."""
        self._sums[*work_tile] = acc.sum(axis=1)

    @staticmethod
    def met_nan(checksums: jax.Array) -> jax.Array:
        return ~jnp.isfinite(checksums.sum())


def smem_bytes(problem: Problem) -> int:
    """Pallas sets scratch aside for any reduction."""
    return 2048 if problem.spreads_nan else 0


def cycles(spec: Spec) -> float:
    """To add the checksums, and to launch the fallback."""
    return 2 * cost.pass_cycles(spec, 0) if spec.problem.spreads_nan else 0


def overwriting(first_attempt: Outputs, shape: Sequence[int]) -> Overwrite:
    """Makes a launch whose outputs have this shape the fallback of `first_attempt`."""
    assert first_attempt.met_nan is not None
    outputs = (first_attempt.result, *first_attempt.saved)
    return Overwrite(first_attempt.met_nan, [align_channels(y.reshape(shape)) for y in outputs])
