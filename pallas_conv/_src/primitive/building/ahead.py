"""Gives a request's module. For the attached GPU, it also starts on the rest of the program."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from pallas_conv._src.planner import choose
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.building import modules, precompile, remembered, workers
from pallas_conv._src.primitive.building.modules import Request
from pallas_conv._src.spec import device as devices
from pallas_conv._src.util import jaxprs, private

_PATIENCE_SECONDS = 20  # with a worker, which needs about one

# For each program that is being lowered: its requests, and those that workers were given.
_started = weakref.WeakKeyDictionary[Any, dict[Request, futures.Future[None] | None]]()


def module(request: Request, module_context: Any) -> bytes:
    gpu = None if request.for_export else devices.attached_as(request.spec.device)
    program = private.program_being_lowered() if gpu else None
    if program is None:
        return _recall_or_build(request)

    if program not in _started:
        _started[program] = _start(program, module_context, request.spec.device, gpu)
    jobs = _started[program]
    if (job := jobs.get(request)) and not job.cancel():
        futures.wait([job], _PATIENCE_SECONDS)
    found = _recall_or_build(request)
    if jobs.keys() != {request}:  # a program's only kernel is compiled as soon by XLA
        _precompile(found, gpu)
    return found


def _recall_or_build(request: Request) -> bytes:
    if (found := remembered.get(request)) is None:
        remembered.put(request, found := modules.build(request))
    return found


def _start(
    program: Any, module_context: Any, target: devices.Device, gpu: Any
) -> dict[Request, futures.Future[None] | None]:
    requests = dict.fromkeys(_requests(program, module_context, target))
    missing = [request for request in requests if remembered.get(request) is None]
    return requests | workers.start(missing, functools.partial(_deliver, gpu))


def _deliver(gpu: Any, request: Request, built: bytes) -> None:
    remembered.put(request, built)
    _precompile(built, gpu)


def _precompile(built: bytes, gpu: Any) -> None:
    if built != modules.ON_XLA:
        with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
            precompile.start(built, gpu)


def _requests(program: Any, module_context: Any, target: devices.Device) -> Iterator[Request]:
    """Over several devices, only a call inside `shard_map` has its kernel's shapes already."""
    bodies = [program]
    if getattr(module_context.axis_context, "num_devices", None) != 1:
        maps = (eqn for eqn in jaxprs.equations(program) if jaxprs.name(eqn) == "shard_map")
        bodies = [body for eqn in maps for body in jaxprs.callees(eqn)]
    equations = (eqn for eqn in jaxprs.equations(*bodies) if eqn.primitive is primitive.conv_p)
    for call, eqn in {eqn.params["call"]: eqn for eqn in equations}.items():
        spec = primitive.spec_of(call, target)
        if not call.interpret and choose.may_take_kernel(spec, call.algorithm):
            avals = (var.aval for var in eqn.invars)
            yield Request.of(call, spec, avals, module_context.lowering_parameters)
