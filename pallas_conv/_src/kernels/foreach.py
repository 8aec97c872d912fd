"""One elementwise program on many arrays of any sizes, in one launch.

A CTA is one warpgroup with one chunk, which never passes through shared memory.
"""

from collections.abc import Sequence
from typing import Any

import jax

from pallas_conv._src.blocks import chunks, pointwise
from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, repeat
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.spec.elementwise import Elementwise


def run(
    program: Elementwise, jobs: Sequence[Sequence[jax.Array]], interpret: bool
) -> list[jax.Array]:
    """A result for each job, which is the program's input and then its operands, of one shape."""
    sizes, dtype = [job[0].size for job in jobs], program.steps[-1].dtype
    count = chunks.first_chunks(sizes)[-1]

    def kernel(inputs: Sequence[Sequence[Any]], outputs: Sequence[Any]) -> None:
        schedule = Schedule((count,))

        def work(number: Index) -> None:
            [chunk] = schedule[number]
            values = [chunks.load(refs, chunk) for refs in inputs]
            [result] = pointwise.apply(program, chunks.LAYOUT, *values)
            chunks.store(outputs, chunk, result)

        repeat(schedule.count, work)

    inputs = [[array.ravel() for array in arrays] for arrays in zip(*jobs, strict=True)]
    outputs = [jax.ShapeDtypeStruct((size,), dtype) for size in sizes]
    request = Launch((inputs, outputs), count, warpgroups=1, capability="8.0")
    results = launch_with(kernel, request, "foreach", interpret)
    return [result.reshape(job[0].shape) for result, job in zip(results, jobs, strict=True)]
