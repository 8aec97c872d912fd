"""What a CTA of one warpgroup takes of a multiprocessor, and how long its tiles take there."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_conv._src.blocks.matrix import MATRIX_ROWS
from pallas_conv._src.blocks.shared import Box, Stages
from pallas_conv._src.blocks.sm80 import mma, pieces
from pallas_conv._src.kernels import cost, kernel
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv, round_up

_REGISTERS = 512  # for each thread of one warpgroup, were it alone on the multiprocessor
_MAX_RESIDENT_CTAS = 8
_MAX_BYTES = 98 * 1024  # which every card has. One with more holds more CTAs
_RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each CTA
_STATIC_BYTES = 128  # Mosaic declares one byte of its own
_MMA_MULTIPLY_ADDS = 4 * 16 * 8 * 16  # of an instruction in each warp, in 16 bits
_BANK_BYTES = 128  # that shared memory moves in a cycle


@dataclasses.dataclass(frozen=True)
class Allocation(kernel.Allocation):
    stages: Stages
    resident: int  # CTAs that a multiprocessor holds at one time


class Work(NamedTuple):
    """That of one work tile. Instructions are counted for one thread."""

    tiles: int
    steps: int
    instructions: float  # but for the copies
    products: float = 0  # `mma.sync` instructions
    multiply_adds: int = 0  # on the CUDA cores
    read_bytes: float = 0  # from shared memory, by all threads


def resident_ctas(spec: Spec, smem_bytes: int, registers: int) -> int:
    if smem_bytes > _MAX_BYTES:
        return 0
    room = spec.architecture.smem_bytes + _RESERVED_BYTES
    by_memory = room // (smem_bytes + _STATIC_BYTES + _RESERVED_BYTES)
    return min(_MAX_RESIDENT_CTAS, by_memory, max(2, _REGISTERS // round_up(registers, 8)))


def allocate(
    spec: Spec, stages: Stages, other_bytes: int, registers: int, tiles: int, tiles_per_cta: int = 1
) -> Allocation | None:
    """With no `tiles_per_cta`, there are only as many CTAs as run at one time."""
    resident = resident_ctas(spec, stages.bytes + other_bytes, registers)
    if not (resident and all(map(pieces.can_copy, stages.boxes))):
        return None
    ctas = cdiv(tiles, tiles_per_cta) if tiles_per_cta else min(tiles, resident * spec.device.sms)
    return Allocation(ctas, 1, stages, resident)


def min_cycles(spec: Spec, work: Work) -> float:
    """With every copy hidden and free."""
    tile = cost.smooth_max(
        _arithmetic_cycles(spec, work), spec.coefficients[cost.Sm80].issue * work.instructions
    )
    return _total(
        spec, cdiv(work.tiles, spec.device.sms) * tile, spec.coefficients[cost.Sm80].traffic
    )


def cycles(
    spec: Spec, work: Work, allocation: Allocation, stored: Sequence[Box], run_bytes: int
) -> float:
    """`stored` are the epilogue's boxes. A tile has runs of `run_bytes` in global memory."""
    coef, sms, stages = spec.coefficients[cost.Sm80], spec.device.sms, allocation.stages

    def copied(measure: Callable[[Box], float]) -> float:
        return work.steps * sum(map(measure, stages.boxes)) + sum(map(measure, stored))

    size = copied(lambda box: math.prod(box.block) * box.dtype.itemsize)
    instructions = work.instructions + coef.move * copied(pieces.moves) + coef.step * work.steps
    issue, arithmetic = coef.issue * instructions, _arithmetic_cycles(spec, work)
    shared = coef.shared * (work.read_bytes + size) / _BANK_BYTES
    cache = coef.byte * size + coef.row * copied(lambda box: box.rows)

    # A CTA alone does one thing after another, and waits for what it did not ask for early enough.
    tiles_per_cta, ctas = cdiv(work.tiles, allocation.ctas), cdiv(allocation.ctas, sms)
    alone = coef.lone_arithmetic * arithmetic + coef.lone_issue * issue + coef.lone_shared * shared
    if stages.count == 1:
        alone += work.steps * coef.latency + cache
    else:
        alone = cost.smooth_max(alone, work.steps * coef.latency / (stages.count - 1))
        alone += (coef.latency + cache / work.steps) / tiles_per_cta
    alone += coef.cta / tiles_per_cta + coef.subtile * len(stored)

    together = min(allocation.resident, ctas)
    tile = cost.smooth_max(arithmetic, issue, shared, cache, alone / together)
    rounds = (ctas + coef.tail * (together - 1)) * tiles_per_cta
    return _total(spec, rounds * tile, coef.traffic + coef.short_run / run_bytes)


def _arithmetic_cycles(spec: Spec, work: Work) -> float:
    on_cores = work.multiply_adds * 128 / spec.coefficients.physical.core_multiply_adds
    return work.products * _MMA_MULTIPLY_ADDS / cost.mma_rate(spec) + on_cores


def _total(spec: Spec, compute: float, traffic: float) -> float:
    return (
        cost.smooth_max(compute, traffic * cost.memory_cycles(spec))
        + spec.coefficients[cost.Sm80].start
    )


def partials_cycles(spec: Spec, size: int) -> float:
    """To store a weight gradient's partials, and to add them."""
    return cost.pass_cycles(spec, spec.coefficients[cost.Sm80].partial_traffic * size)


def run_bytes(dtype: np.dtype, channels: int, tile_channels: int, columns: int) -> int:
    """How much of a tile lies in one piece in global memory."""
    return dtype.itemsize * (channels * columns if channels <= tile_channels else tile_channels)


def product(spec: Spec, rows: int, columns: int, depth: float, conflicts: float = 1) -> Work:
    """One tile's `gemm`s. The left operand takes `conflicts` times as long to read as it could."""
    coef, itemsize = spec.coefficients[cost.Sm80], spec.problem.dtype.itemsize
    count, left, right = (
        depth * itemsize / mma.K_BYTES,
        cdiv(rows, MATRIX_ROWS),
        columns // mma.SIDE,
    )
    products = 2 * left * right
    fragment = coef.float32_fragment if spec.problem.traits.is_tf32 else coef.fragment
    return Work(
        tiles=1,
        steps=1,
        instructions=count * (products + fragment * (left + right)),
        products=count * products,
        read_bytes=count * 4 * (conflicts * left + right) * mma.SIDE * mma.K_BYTES,
    )
