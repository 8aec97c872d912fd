"""Gives a request's module. For the attached GPU, it also starts on the rest of the program."""

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterator
from concurrent import futures
from typing import Any, NamedTuple

from pallas_conv._src.jax_compat import jaxprs, private
from pallas_conv._src.planner import choose
from pallas_conv._src.primitive import foreach, primitive
from pallas_conv._src.primitive.building import modules, precompile, remembered, workers
from pallas_conv._src.primitive.building.modules import ConvRequest, Request
from pallas_conv._src.primitive.pooling.primitive import pool_p
from pallas_conv._src.primitive.pooling.request import PoolRequest
from pallas_conv._src.spec import device as devices

_PATIENCE_SECONDS = 20  # with a worker, which needs about one


class _Started(NamedTuple):
    jobs: dict[Request, futures.Future[None]]  # that workers were given
    not_precompiled: Collection[Request]


_started = weakref.WeakKeyDictionary[Any, _Started]()  # for each program that is being lowered


def module(request: Request, module_context: Any) -> bytes:
    gpu = None if request.for_export else devices.attached_as(request.device)
    program = private.program_being_lowered() if gpu else None
    if program is None:
        return _recall_or_build(request)

    if program not in _started:
        _started[program] = _start(program, module_context, request.device, gpu)
    started = _started[program]
    if (job := started.jobs.get(request)) and not job.cancel():
        futures.wait([job], _PATIENCE_SECONDS)
    found = _recall_or_build(request)
    if request not in started.not_precompiled:
        _precompile(found, gpu)
    return found


def _recall_or_build(request: Request) -> bytes:
    if (found := remembered.get(request)) is None:
        remembered.put(request, found := modules.build(request))
    return found


def _start(program: Any, module_context: Any, target: devices.Device, gpu: Any) -> _Started:
    known = {each: remembered.get(each) for each in _requests(program, module_context, target)}
    if len(known) <= 1:  # a program's only kernel is compiled as soon by XLA
        return _Started({}, not_precompiled=known)
    if missing := [request for request, found in known.items() if found is None]:
        return _Started(workers.start(missing, functools.partial(_deliver, gpu)), ())

    # With no new layer, the whole program is probably in JAX's cache, compiled kernels and all.
    def precompile_all() -> None:
        for found in filter(None, known.values()):
            _precompile(found, gpu)

    remembered.unless_program_is_cached(precompile_all)
    return _Started({}, not_precompiled=known)


def _deliver(gpu: Any, request: Request, built: bytes) -> None:
    remembered.put(request, built)
    _precompile(built, gpu)


def _precompile(built: bytes, gpu: Any) -> None:
    if built != modules.ON_XLA and private.xla_client:
        with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
            precompile.start(built, gpu)


def _requests(program: Any, module_context: Any, target: devices.Device) -> Iterator[Request]:
    """Over several devices, only a call inside `shard_map` has its kernel's shapes already."""
    bodies = [program]
    if getattr(module_context.axis_context, "num_devices", None) != 1:
        maps = (eqn for eqn in jaxprs.equations(program) if jaxprs.name(eqn) == "shard_map")
        bodies = [body for eqn in maps for body in jaxprs.callees(eqn)]
    eqns, parameters = list(jaxprs.equations(*bodies)), module_context.lowering_parameters
    for eqn in eqns:
        is_wanted = eqn.primitive is foreach.foreach_p and not eqn.params["interpret"]
        if is_wanted and foreach.has_kernel(target):
            avals = [var.aval for var in eqn.invars]
            yield foreach.ForeachRequest.of(eqn.params["program"], target, avals, parameters)
    ours = (eqn for eqn in eqns if eqn.primitive in (primitive.conv_p, pool_p))
    for call, eqn in {eqn.params["call"]: eqn for eqn in ours}.items():
        avals = [var.aval for var in eqn.invars]
        if call.interpret:
            continue
        if eqn.primitive is pool_p:
            if call.plan(target).config:
                yield PoolRequest.of(call, target, avals, parameters)
        elif choose.may_take_kernel(spec := primitive.spec_of(call, target), call.algorithm):
            yield ConvRequest.of(call, spec, avals, parameters)
