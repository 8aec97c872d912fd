"""Gathers the layers' work on their parameters into a few launches.

    a = (w1 - w1.mean((0, 1, 2))).astype(bfloat16)
    b = (w2 - w2.mean((0, 1, 2))).astype(bfloat16)    →    a, b, … = foreach(formula, w1, w2, …)
    …

XLA converts each layer's weights, and folds each batch norm, in a kernel of its own. To standardise
one layer's weights it takes four, and five more for the gradient.
"""

import collections
import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax

from pallas_conv._src.accelerate.graph import Graph, Node, Read, Replacement, replace
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.parameters import elementwise, formulas, norms
from pallas_conv._src.accelerate.parameters.formulas import Formula
from pallas_conv._src.planner import profit
from pallas_conv._src.primitive import foreach

_MAX_JOBS = 64  # each lengthens the kernel's search for its own
_MAX_ARRAYS = 448  # a kernel's arguments have 4 KiB
_MAX_BYTES = 32 * 2**20  # of one launch's results, which are all in memory at once


def gather_parameters(graph: Graph, options: Options) -> Graph:
    if not options.has_parameters:
        return graph
    constants = formulas.constants_of(graph)
    forward = [*elementwise.find(graph, constants), *norms.forward(graph, constants)]
    replacements = [_launch(each, graph.nodes[0], options) for each in _launches(forward)]
    for each in _launches(norms.backward(graph, constants), waits_for_inputs=True):
        replacements.append(_launch(each, graph.nodes[max(map(_end, each))], options))
    return replace(graph, replacements)


def _launch(alike: Sequence[Formula], at: Node, options: Options) -> Replacement:
    inputs = [(each.frame, value) for each in alike for value in each.inputs]
    results = [(each.frame, value) for each in alike for value in each.results]

    def compute(read: Read) -> list[jax.Array]:
        arrays = (frame.to_job(value, read(value)) for frame, value in inputs)
        found = foreach.bind([each.job for each in alike], options.interpret, *arrays)
        return [frame.from_job(v, array) for (frame, v), array in zip(results, found, strict=True)]

    return Replacement.traced(
        at,
        (value for _, value in inputs),
        compute,
        outputs=[value for _, value in results],
        context=contextlib.nullcontext(),
    )


def _launches(found: Iterable[Formula], waits_for_inputs: bool = False) -> Iterator[list[Formula]]:
    """Groups the formulas in the graph's order, so that each launch's results are soon used.

    If a launch waits for its last formula's inputs, nothing may need a result before then.
    """
    kinds = collections.defaultdict[Hashable, list[list[Formula]]](lambda: [[]])
    for formula in found:
        launches = kinds[formula.job.kind]
        joined = [*launches[-1], formula]
        is_late = waits_for_inputs and min(map(_first_use, joined)) < max(map(_end, joined))
        if is_late or not _fits(joined):
            launches.append([])
        launches[-1].append(formula)
    for launches in kinds.values():
        yield from (each for each in launches if profit.is_worth_a_launch([f.job for f in each]))


def _fits(launch: Sequence[Formula]) -> bool:
    size = sum(value.size * value.dtype.itemsize for each in launch for value in each.results)
    arrays = sum(len(each.job.arrays) for each in launch)
    return len(launch) <= _MAX_JOBS and arrays <= _MAX_ARRAYS and size <= _MAX_BYTES


def _end(formula: Formula) -> int:
    """Returns the position of the formula's last node."""
    return max(value.position for value in formula.results)


def _first_use(formula: Formula) -> float:
    """Returns the position of the first node that reads a result, after the formula's own."""
    end = _end(formula)
    users = (user.position for value in formula.results for user in value.users)
    return min((position for position in users if position > end), default=math.inf)
