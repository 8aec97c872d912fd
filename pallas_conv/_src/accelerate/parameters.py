"""Gathers the layers' elementwise work on their parameters into a few launches.

XLA converts each layer's weights, and folds each batch norm, in a kernel of its own.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from pallas_conv._src.accelerate.program import Formula, Program, variables
from pallas_conv._src.primitive import foreach, primitive
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import Elementwise, Operand, Step

_OPERATIONS = {"convert_element_type", "add", "sub", "mul", "div", "neg", "sqrt", "rsqrt"}
_VIEWS = {"reshape", "squeeze", "broadcast_in_dim"}
_MULTIPLE = 4  # of an array's size, which the kernel reads as vectors
_MAX_INPUTS = 4  # of one job. Each takes registers
_MAX_DEPTH = 16  # of a formula, which the kernel unrolls
_MIN_JOBS = 4  # or the kernel is not worth compiling
_MAX_JOBS = 64  # a kernel's arguments have 4 KiB
_MAX_BYTES = 32 * 2**20  # of one launch's results, which are all in memory at once


class _Job(NamedTuple):
    result: Any
    arrays: list[Any]


def gather(jaxpr: Any, interpret: bool) -> Any:
    """An equal jaxpr. It has no arguments, so the parameters are among its constants."""
    flat = Program(jaxpr)
    work = _work_on_parameters(flat)
    jobs = collections.defaultdict[tuple[Elementwise, np.dtype], list[_Job]](list)
    for var in _read_by_layers(flat, work):
        program, sources = _program(work, var)
        if len(sources) <= _MAX_INPUTS and not _only_widens(program, sources):
            arrays = [flat.constants[source] for source in sources]
            jobs[program, sources[0].aval.dtype].append(_Job(var, arrays))

    edits = {}
    for (program, _), alike in jobs.items():
        for launch in _launches(alike):
            arrays = [each.reshape(job.result.aval.shape) for job in launch for each in job.arrays]
            for job, value in zip(launch, foreach.bind(program, interpret, *arrays), strict=True):
                edits[job.result] = Formula([], functools.partial(lambda v, _: v, value))
    return flat.edited(edits) if edits else jaxpr


def _work_on_parameters(flat: Program) -> dict[Any, Any]:
    """The equation of each value that follows from parameters alone. A parameter has None."""
    # XLA folds the work on arrays that are known already.
    traced = (var for var, value in flat.constants.items() if isinstance(value, jax.core.Tracer))
    work: dict[Any, Any] = dict.fromkeys(var for var in traced if _is_plain(var.aval))
    depths = dict.fromkeys(work, 0)
    for eqn in flat.eqns:
        sources: list[Any] = variables(eqn.invars)
        if eqn.primitive.name not in _OPERATIONS | _VIEWS:
            continue
        if eqn.primitive.name == "reshape" and eqn.params["dimensions"]:  # it transposes too
            continue
        [var] = eqn.outvars
        is_alike = _is_plain(var.aval) and all(
            source in work and source.aval.size == var.aval.size for source in sources
        )
        scalars = (atom for atom in eqn.invars if isinstance(atom, core.Literal))
        if sources and is_alike and not any(np.shape(each.val) for each in scalars):
            depths[var] = 1 + max(depths[source] for source in sources)
            if depths[var] <= _MAX_DEPTH:
                work[var] = eqn
    return work


def _is_plain(aval: Any) -> bool:
    return (
        isinstance(aval, jax.core.ShapedArray)
        and aval.dtype in FLOATS
        and not aval.weak_type
        and aval.sharding.mesh.empty
        and not jax.export.is_symbolic_dim(aval.size)
        and aval.size > 0
        and aval.size % _MULTIPLE == 0
    )


def _read_by_layers(flat: Program, work: dict[Any, Any]) -> Iterator[Any]:
    """Weights, and vectors that meet an array shaped like a layer's input or result."""
    layers = [eqn for eqn in flat.eqns if eqn.primitive is primitive.conv_p]
    images = {atom.aval.shape for eqn in layers for atom in (eqn.invars[0], *eqn.outvars)}

    def is_read(var: Any, is_vector: bool) -> bool:
        for reader in filter(None, flat.readers[var]):
            if reader.primitive is primitive.conv_p:
                found = reader.params["call"].problem.computes != "dw" and reader.invars[1] is var
            elif len(reader.outvars) != 1:
                found = False
            elif (result := reader.outvars[0]) in work:
                found = reader.primitive.name in _VIEWS and is_read(result, is_vector)
            else:
                found = is_vector and getattr(result.aval, "shape", None) in images
            if found:
                return True
        return False

    for var, eqn in work.items():
        is_computed = eqn and eqn.primitive.name in _OPERATIONS
        if is_computed and is_read(var, is_vector=var.aval.size in var.aval.shape):
            yield var


def _program(work: dict[Any, Any], result: Any) -> tuple[Elementwise, list[Any]]:
    """And the parameters that it reads. It leaves out their sizes, so that jobs can share it."""
    sources: list[Any] = []
    steps: list[Step] = []

    def add(step: Step) -> int:
        steps.append(step)
        return len(steps)

    @functools.cache
    def place(var: Any) -> int:
        if (eqn := work[var]) is None:
            sources.append(var)
            is_first = len(sources) == 1
            return 0 if is_first else add(Step("operand", (), var.aval.dtype, len(sources) - 2))
        if eqn.primitive.name in _VIEWS:
            return place(eqn.invars[0])
        inputs = tuple(
            place(atom)
            if isinstance(atom, core.Var)
            else add(Step("constant", (), atom.aval.dtype, repr(float(atom.val))))
            for atom in eqn.invars
        )
        return add(Step(eqn.primitive.name, inputs, var.aval.dtype))

    place(result)
    operands = tuple(Operand((), source.aval.dtype) for source in sources[1:])
    return Elementwise(operands, tuple(steps)), sources


def _only_widens(program: Elementwise, sources: Sequence[Any]) -> bool:
    """An epilogue does that for nothing."""
    [*others, last] = program.steps
    return not others and last.dtype.itemsize > sources[0].aval.dtype.itemsize


def _launches(jobs: Sequence[_Job]) -> Iterator[list[_Job]]:
    """In the program's order, so that each launch's results are soon used."""
    launches: list[list[_Job]] = [[]]
    room = _MAX_BYTES
    for job in jobs:
        size = job.result.aval.size * job.result.aval.dtype.itemsize
        if size > _MAX_BYTES // _MIN_JOBS:  # it takes much longer than its launch
            continue
        if size > room or len(launches[-1]) == _MAX_JOBS:
            launches.append([])
            room = _MAX_BYTES
        launches[-1].append(job)
        room -= size
    return (launch for launch in launches if len(launch) >= _MIN_JOBS)
