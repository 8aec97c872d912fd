"""Gathers the layers' elementwise work on their parameters into a few launches.

    a = w1.astype(bfloat16)
    b = w2.astype(bfloat16)    →    a, b, … = foreach(astype, w1, w2, …)
    …

XLA converts each layer's weights, and folds each batch norm, in a kernel of its own.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_conv._src.accelerate.graph import Graph, Read, Replacement, Value, replace
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.planner import profit
from pallas_conv._src.primitive import foreach
from pallas_conv._src.spec.elementwise import Elementwise, Operand, Step

_OPERATIONS = {"convert_element_type", "add", "sub", "mul", "div", "neg", "sqrt", "rsqrt"}
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}
_MULTIPLE = 4  # of an array's size, which the kernel reads as vectors
_MAX_INPUTS = 4  # of one job. Each takes registers
_MAX_DEPTH = 16  # of a formula, which the kernel unrolls
_MAX_JOBS = 64  # a kernel's arguments have 4 KiB
_MAX_BYTES = 32 * 2**20  # of one launch's results, which are all in memory at once


class _Job(NamedTuple):
    result: Value
    parameters: Sequence[Value]


def gather_parameters(graph: Graph, options: Options) -> Graph:
    if not options.has_parameters:
        return graph
    jobs = collections.defaultdict[tuple[Elementwise, np.dtype], list[_Job]](list)
    for value in _read_by_layers(graph, _work_on_parameters(graph)):
        formula, parameters = _formula(value)
        if len(parameters) <= _MAX_INPUTS and not _only_widens(formula, parameters[0]):
            jobs[formula, parameters[0].dtype].append(_Job(value, parameters))

    replacements = []
    for (formula, _), alike in jobs.items():
        for launch in _launches(alike):
            inputs = [parameter for job in launch for parameter in job.parameters]
            compute = functools.partial(_foreach, formula, launch, options)
            results = [job.result for job in launch]
            replacements.append(
                Replacement.traced(
                    graph.nodes[0],
                    inputs,
                    compute,
                    outputs=results,
                    context=contextlib.nullcontext(),
                )
            )
    return replace(graph, replacements)


def _foreach(
    formula: Elementwise, jobs: Sequence[_Job], options: Options, read: Read
) -> list[jax.Array]:
    arrays = [read(each).reshape(job.result.shape) for job in jobs for each in job.parameters]
    return foreach.bind(formula, options.interpret, *arrays)


def _work_on_parameters(graph: Graph) -> dict[Value, int]:
    """Returns the values that follow from parameters alone, each with its formula's depth."""
    depths: dict[Value, int] = {}
    for node in graph.nodes:
        if node.name not in _OPERATIONS | _RESHAPES or not _is_plain(node.output):
            continue
        if node.name == "reshape" and node.params["dimensions"]:  # it transposes too
            continue
        if any(value.is_literal and value.shape for value in node.inputs):
            continue
        inputs = node.variables
        is_alike = all(value.size == node.output.size for value in inputs)
        if inputs and is_alike and all(v in depths or _is_parameter(v) for v in inputs):
            depth = 1 + max(depths.get(value, 0) for value in inputs)
            if depth <= _MAX_DEPTH:
                depths[node.output] = depth
    return depths


def _is_parameter(value: Value) -> bool:
    # XLA folds the work on arrays that are known already.
    is_unknown = value.constant is None or isinstance(value.constant, jax.core.Tracer)
    return value.producer is None and is_unknown and _is_plain(value)


def _is_plain(value: Value) -> bool:
    return (
        isinstance(value.aval, jax.core.ShapedArray)
        and value.is_float
        and not value.aval.weak_type
        and value.aval.sharding.mesh.empty
        and value.has_static_shape
        and value.size > 0
        and value.size % _MULTIPLE == 0
    )


def _read_by_layers(graph: Graph, work: dict[Value, int]) -> Iterator[Value]:
    """Yields weights, and vectors that meet an array shaped like a layer's input or result."""
    layers = [node for node in graph.nodes if node.is_layer]
    images = {value.shape for layer in layers for value in (layer.inputs[0], *layer.outputs)}

    def is_read(value: Value, is_vector: bool) -> bool:
        for user in value.users:
            if user.is_layer:
                found = user.call.problem.computes != "dw" and user.inputs[1] is value
            elif len(user.outputs) != 1:
                found = False
            elif user.output in work:
                found = user.name in _RESHAPES and is_read(user.output, is_vector)
            else:
                found = is_vector and user.output.shape in images
            if found:
                return True
        return False

    for value in work:
        if value.made_by(*_OPERATIONS) and is_read(value, is_vector=value.size in value.shape):
            yield value


def _formula(result: Value) -> tuple[Elementwise, list[Value]]:
    """Returns the formula that computes a value, and the parameters that the formula reads.

    It leaves out their sizes, so that jobs can share it.
    """
    parameters: list[Value] = []
    steps: list[Step] = []

    def add(step: Step) -> int:
        steps.append(step)
        return len(steps)

    @functools.cache
    def number_of(value: Value) -> int:
        if value.is_literal:
            return add(Step("constant", (), value.dtype, repr(float(value.array))))
        if (node := value.producer) is None:
            parameters.append(value)
            operand = len(parameters) - 2  # the first is the program's input
            return 0 if operand < 0 else add(Step("operand", (), value.dtype, operand))
        if node.name in _RESHAPES:
            return number_of(node.inputs[0])
        return add(Step(node.name, tuple(map(number_of, node.inputs)), value.dtype))

    number_of(result)
    operands = tuple(Operand((), parameter.dtype) for parameter in parameters[1:])
    return Elementwise(operands, tuple(steps)), parameters


def _only_widens(formula: Elementwise, parameter: Value) -> bool:
    """Returns whether it is a mere widening, which an epilogue does for nothing."""
    *others, last = formula.steps
    return not others and last.dtype.itemsize > parameter.dtype.itemsize


def _launches(jobs: Sequence[_Job]) -> list[list[_Job]]:
    """Groups the jobs in the graph's order, so that each launch's results are soon used."""
    launches: list[list[_Job]] = [[]]
    room = _MAX_BYTES
    for job in jobs:
        size = job.result.size * job.result.dtype.itemsize
        if not profit.is_worth_gathering(size):
            continue
        if size > room or len(launches[-1]) == _MAX_JOBS:
            launches.append([])
            room = _MAX_BYTES
        launches[-1].append(job)
        room -= size
    return [launch for launch in launches if profit.is_worth_a_launch(len(launch))]
