"""Runs one program on many arrays of any sizes, in one launch.

Each array is a matrix. A CTA is one warpgroup with a strip of one job's columns, which it walks
down in chunks: once for each sum, and once more for the results. A job without sums has one row,
so its strips are single chunks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_conv._src.blocks import chunks, packed, pointwise
from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, ceil_divide, nested, repeat
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.kernels.cost import Common
from pallas_conv._src.kernels.kernel import Allocation, Kernel
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import Step
from pallas_conv._src.spec.foreach import SUM, ForeachSpec, Job
from pallas_conv._src.util.integers import cdiv

_COLUMNS_OF_SUMS = 16  # a wider strip would take too many chunks, one after the other

type Refs = Sequence[Any]  # one for each job


@dataclasses.dataclass(frozen=True)
class Config:
    """The kernel has nothing to decide."""


def allocate(spec: ForeachSpec, config: Config) -> Allocation:
    return Allocation(ctas=_first_strips(spec.jobs)[-1], warpgroups=1)


def cycles(spec: ForeachSpec, config: Config, allocation: Allocation) -> float:
    """Estimates the time as that of a copy. Only `explain` reads it, as no plan competes."""
    coefficients = spec.device.coefficients
    return coefficients[Common].pass_start + spec.bytes / coefficients.physical.memory_bytes


def run(
    spec: ForeachSpec,
    config: Config,
    allocation: Allocation,
    arrays: Sequence[Sequence[jax.Array]],
    *,
    interpret: bool,
) -> list[jax.Array]:
    """Returns one job's results after another's."""
    # The tallest strips take longest, so they start first.
    order = sorted(range(len(arrays)), key=lambda number: -spec.jobs[number].matrix[0])
    jobs = [spec.jobs[number] for number in order]

    def kernel(inputs: Sequence[Refs], outputs: Sequence[Refs], scratch: Any) -> None:
        schedule = Schedule((allocation.ctas,))
        repeat(schedule.count, lambda i: _Strip(jobs, schedule[i][0], inputs).run(outputs, scratch))

    inputs = [[each.ravel() for each in arrays[number]] for number in order]
    outputs = [[each.update(shape=(each.size,)) for each in job.results] for job in jobs]
    scratch = chunks.SCRATCH if jobs[0].sum_count else None
    resources = list(zip(*inputs, strict=True)), list(zip(*outputs, strict=True)), scratch
    ctas = 1 if interpret else allocation.ctas  # there, a store rewrites its whole array
    request = Launch(resources, ctas, allocation.warpgroups, capability="8.0")
    results = launch_with(kernel, request, "foreach", interpret)
    return [
        result.reshape(each.shape)
        for number, job in enumerate(spec.jobs)
        for result, each in zip(results[order.index(number) :: len(jobs)], job.results, strict=True)
    ]


class _Strip:
    """This is one CTA's columns. Past an edge it repeats the last row, or the last vector."""

    def __init__(self, jobs: Sequence[Job], number: Index, inputs: Sequence[Refs]) -> None:
        self._jobs, self._inputs = jobs, inputs
        self._width = _width(jobs)
        self._height = chunks.SIZE // self._width

        firsts = _first_strips(jobs)[:-1]
        self._which = sum((jnp.int32(number >= first) for first in firsts[1:]), jnp.int32(0))
        rows, columns = zip(*(job.matrix for job in jobs), strict=True)
        self._rows, self._columns = self._own(rows, jnp.int32), self._own(columns, jnp.int32)

        within = chunks.columns(self._width)
        column = (number - self._own(firsts, jnp.int32)) * self._width + within
        last_vector = self._columns - chunks.VECTOR + (within & (chunks.VECTOR - 1))
        self._column = lax.min(column, last_vector)
        self._known = self._constants()  # tiles, by the index of the step that they stand for

    def run(self, outputs: Sequence[Refs], scratch: Any) -> None:
        job, count = self._jobs[0], ceil_divide(self._rows, self._height)
        for index, step in enumerate(job.program.steps):
            if step.operation == SUM:
                add = functools.partial(self._add_terms, index)
                terms = nested([count], add, chunks.filled(jnp.float32(0)))
                total = chunks.column_sums(terms, self._width, scratch)
                self._known[index] = total.astype(step.dtype)

        def store(chunk: Index) -> None:
            values = self._compute(chunk, len(job.program.steps), job.program.saved)
            for refs, each, value in zip(outputs, job.results, values, strict=True):
                chunks.store(refs, self._which, self._offsets(chunk, each), value)

        repeat(count, store)

    def _add_terms(self, index: int, chunk: Sequence[Index], total: jax.Array) -> jax.Array:
        [terms] = self._compute(chunk[0], index, self._jobs[0].program.steps[index].inputs)
        terms = packed.widened(terms, chunks.LAYOUT)
        return total + packed.zeroed_unless(self._row(*chunk) < self._rows, terms, chunks.LAYOUT)

    def _compute(self, chunk: Index, steps: int, wanted: tuple[int, ...]) -> list[jax.Array]:
        """Returns the wanted values of the program's first steps. Unused loads compile away."""
        job = self._jobs[0]
        tiles = [
            chunks.load(refs, self._which, self._offsets(chunk, each))
            for refs, each in zip(self._inputs, job.inputs, strict=True)
        ]
        own = list(job.program.steps[:steps])
        for index, tile in self._known.items():
            if index < steps:
                own[index] = Step("operand", (), tile.dtype, len(tiles) - 1)
                tiles.append(tile)
        program = dataclasses.replace(job.program, steps=tuple(own), saved=wanted)
        return pointwise.apply(program, chunks.LAYOUT, *tiles)[1:]

    def _row(self, chunk: Index) -> jax.Array:
        return chunk * self._height + (chunks.positions() >> (self._width.bit_length() - 1))

    def _offsets(self, chunk: Index, array: jax.ShapeDtypeStruct) -> jax.Array:
        """Returns a chunk's offsets in a vector or in a matrix, as the first job's `array` is."""
        if array.size == self._jobs[0].matrix[1]:
            return self._column
        return lax.min(self._row(chunk), self._rows - 1) * self._columns + self._column

    def _constants(self) -> dict[int, jax.Array]:
        """Returns the constants that differ between the jobs, such as their numbers of rows."""
        found = {}
        for index, steps in enumerate(zip(*(job.program.steps for job in self._jobs), strict=True)):
            if len(set(steps)) > 1:
                dtype = steps[0].dtype
                wide = jnp.float32 if dtype in FLOATS else jnp.int32
                own = self._own([float(step.detail) for step in steps], wide)
                found[index] = chunks.filled(own).astype(dtype)
        return found

    def _own(self, numbers: Sequence[float], dtype: Any) -> jax.Array:
        """Returns this strip's number, given each job's."""
        own = jnp.asarray(np.array(numbers[0]).astype(dtype))
        for which, (before, number) in enumerate(itertools.pairwise(numbers), 1):
            if repr(number) != repr(before):
                own = lax.select(self._which >= which, np.array(number).astype(dtype), own)
        return own


def _width(jobs: Sequence[Job]) -> int:
    return _COLUMNS_OF_SUMS if jobs[0].sum_count else chunks.SIZE


def _first_strips(jobs: Sequence[Job]) -> list[int]:
    """Returns the number of each job's first strip, and then the number of strips."""
    width = _width(jobs)
    return list(itertools.accumulate((cdiv(job.matrix[1], width) for job in jobs), initial=0))


KERNEL = Kernel[ForeachSpec, Config, Allocation](
    name="direct.foreach.sm80",
    summary="one launch does the work on all the arrays",
    spec_type=ForeachSpec,
    candidates=lambda spec: [Config()],
    allocate=allocate,
    cycles=cycles,
    run=run,
)
