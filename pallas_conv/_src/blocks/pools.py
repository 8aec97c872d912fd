"""Pools a kernel's result from its staged tile, which must hold whole windows."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import packed, per_thread
from pallas_conv._src.blocks.loops import Index, divide, minimum, repeat, unravel
from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.blocks.shared import Box, Buffer, read_only
from pallas_conv._src.blocks.sinks import OutputBlocks, Sink, Staged
from pallas_conv._src.spec.dtypes import FLOAT32
from pallas_conv._src.spec.elementwise import Pool
from pallas_conv._src.spec.problem import channel_multiple
from pallas_conv._src.util.integers import cdiv

_POOLED_AXES = (2, 3)  # the rows and the columns. A tile has one plane, so XLA pools those


class Pooler(Sink):
    """Each thread pools 16 bytes of features at a time, into a smaller tile that is stored."""

    parts = ("_window", "_pooled")

    def __init__(self, pool: Pool, dtype: np.dtype, consumers: int, blocks: OutputBlocks) -> None:
        self._pool, self._dtype, self._features = pool, dtype, blocks.shape[-1]
        self._taps = taps = _taps(pool, len(blocks.shape))

        def index_map(*index: Any) -> tuple[Index, ...]:
            axes = zip(blocks.starts(*index), taps, strict=True)
            return tuple(divide(start, count)[0] for start, count in axes)

        block = list(blocks.block)
        for axis in _POOLED_AXES:
            block[axis] = pl.Element(block[axis].block_size // taps[axis])
        shape = tuple(map(operator.floordiv, blocks.shape, taps))
        pooled = blocks._replace(shape=shape, spec=pl.BlockSpec(block, index_map), swizzled=False)
        stored = _stored_dtype(pool, dtype)
        self._window = pooled.window(jax.ShapeDtypeStruct(pooled.aligned(stored), stored))
        self._pooled = Buffer(self._window.box, consumers)

    @staticmethod
    def takes(pool: Pool, block: Sequence[int], shape: Sequence[int]) -> bool:
        """Says whether no window crosses from one such block of the result to the next."""
        taps = _taps(pool, len(block))
        return all(block[i] % taps[i] == 0 or block[i] >= shape[i] for i in _POOLED_AXES)

    @staticmethod
    def smem_bytes(pool: Pool, dtype: np.dtype, block: Sequence[int], consumers: int) -> int:
        pooled = tuple(map(operator.floordiv, block, _taps(pool, len(block))))
        return Box(pooled, (), _stored_dtype(pool, dtype), None).buffer_bytes(consumers)

    def end_subtile(self, index: Sequence[Any], consumer: Index, staged: Staged) -> None:
        tile, box, pooled = read_only(staged.result), staged.result.slot.box, self._window.box
        length = channel_multiple(box.dtype)
        runs = box.block[-1] // length
        taps = [self._taps[axis] for axis in box.order[:-1]]
        pitches = pl.strides_from_shape(box.shape[:-1])
        steps = [sum(map(operator.mul, tap, pitches)) for tap in np.ndindex(*taps)]

        def pool_runs(number: Index) -> None:
            # Any spare threads repeat the last run.
            own = minimum(per_thread.thread() + number * THREADS, pooled.rows * runs - 1)
            row, run = divide(own, runs)
            axes = zip(unravel(row, pooled.shape[:-1]), taps, pitches, strict=True)
            first = sum(position * (count * pitch) for position, count, pitch in axes)
            window = [per_thread.read(tile, first + step, run * length, length) for step in steps]
            per_thread.write(self._pooled[consumer], row, run * length, self._reduced(window))

        repeat(cdiv(pooled.rows * runs, THREADS), pool_runs)
        self._window.store(index, self._pooled[consumer])

    def _reduced(self, window: Sequence[jax.Array]) -> jax.Array:
        if self._pool.operation == "max":
            return functools.reduce(lax.max, window)
        layout = per_thread.layout(window[0].shape[1])
        total = functools.reduce(operator.add, (packed.widened(each, layout) for each in window))
        return total * (1 / self._pool.divisor)

    def result(self, launched: jax.Array) -> jax.Array:
        planes = self._pool.window[0]
        pooled = launched[..., : self._features].reshape(*launched.shape[:4], -1)
        if planes == 1:
            return pooled
        across = dataclasses.replace(self._pool, window=(planes, 1, 1), divisor=1)
        return across.of(pooled).astype(self._dtype)


def _taps(pool: Pool, rank: int) -> list[int]:
    """Returns what a kernel pools along each axis of its result."""
    return [pool.window[axis - 1] if axis in _POOLED_AXES else 1 for axis in range(rank)]


def _stored_dtype(pool: Pool, dtype: np.dtype) -> np.dtype:
    """Keeps a sum that XLA has yet to finish from being rounded twice."""
    return FLOAT32 if pool.operation == "sum" and pool.window[0] > 1 else dtype
