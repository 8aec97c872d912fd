"""Measures several layers side by side, each in a process of its own."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from benchmarks.common import processes
from benchmarks.layers import measure
from benchmarks.layers.cases import Layer
from benchmarks.layers.results import Row


def as_they_finish(
    layers: Sequence[Layer], options: measure.Options, jobs: int
) -> Iterator[list[Row]]:
    """Yields each layer's rows. Those of a process that crashed hold the reason."""
    work = functools.partial(measure.measure, options=options)
    return processes.as_they_finish(work, layers, jobs, functools.partial(_crashed, options))


def _crashed(options: measure.Options, layer: Layer, why: str) -> list[Row]:
    if options.torch:  # which may be to blame
        options = dataclasses.replace(options, torch=False)
        work = functools.partial(measure.measure, options=options)
        rows = processes.apart(work, layer, functools.partial(_crashed, options))
        return [dataclasses.replace(row, torch_failure=why) for row in rows]
    rows = measure.empty_rows(layer, options.passes)
    return [dataclasses.replace(row, failure=why) for row in rows]
