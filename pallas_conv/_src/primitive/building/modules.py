"""Lowers a call in a module of its own, which the program then calls.

So a plan that fails halfway leaves nothing behind in the program, and a module can be kept.
"""

import abc
import dataclasses
import functools
import io
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_conv._src.jax_compat.settings import kernel_settings
from pallas_conv._src.planner import choose, stored
from pallas_conv._src.planner.entries import Choice
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.spec import Spec

ON_XLA = b""  # in place of a module, where the plan has no kernel

# JAX's options, but for those about where it runs and what it logs or caches.
_IRRELEVANT = "platform|backend|client|device|distributed|cache(?!_include)|_log_|logging|dump"
_OPTIONS = sorted(name for name in jax.config.values if not re.search(_IRRELEVANT, name))


type Function = Callable[..., list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Request(abc.ABC):
    """All that a module depends on, apart from the code of this package and of JAX."""

    device: Device
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]  # of the arguments
    for_export: bool
    export_ignore_forward_compatibility: bool
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def _of(cls, device: Device, avals: Iterable[Any], parameters: Any, **fields: Any) -> Self:
        return cls(
            device,
            tuple((aval.shape, np.dtype(aval.dtype)) for aval in avals),
            parameters.for_export,
            parameters.export_ignore_forward_compatibility,
            _out_of_context(_options),
            **fields,
        )

    @abc.abstractmethod
    def function(self) -> Function | None:
        """What runs the planner's choice, unless that is XLA."""


@dataclasses.dataclass(frozen=True)
class ConvRequest(Request):
    call: Call
    spec: Spec
    tuned: tuple[Choice, ...]

    @classmethod
    def of(cls, call: Call, spec: Spec, avals: Iterable[Any], parameters: Any) -> Self:
        call = dataclasses.replace(
            call, out_sharding=None, unfused=None, stopped_by=None, prologue_stopped_by=None
        )
        tuned = stored.tuned(spec)
        return cls._of(spec.device, avals, parameters, call=call, spec=spec, tuned=tuned)

    def plan(self) -> Plan:
        return choose.plan(self.spec, self.call.algorithm, tuned=self.tuned)

    def function(self, plan: Plan | None = None) -> Function | None:
        plan = plan or self.plan()
        return functools.partial(run, plan, ["cuda"], self.call) if plan.kernel else None


def build(request: Request, function: Function | None = None) -> bytes:
    """The module of the planner's choice, or of another `function`."""
    return _out_of_context(lambda: _lower(request, function or request.function()))


def call(ctx: Any, module: bytes, arrays: Sequence[Any]) -> Sequence[Any]:
    """Adds a module to the program that is being lowered, and calls it."""
    program, added = ctx.module_context, ir.Module.parse(module)
    main: Any = ir.SymbolTable(added.operation)["main"]
    result_types = main.type.results
    name = mlir.merge_mlir_modules(program.module, "pallas_conv", added, program.symbol_table)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(arrays)).results


def _lower(request: Request, function: Function | None) -> bytes:
    if function is None:
        return ON_XLA

    def pallas_conv(*arrays: jax.Array) -> list[jax.Array]:
        return function(*arrays)

    parameters = mlir.LoweringParameters(
        for_export=request.for_export,
        export_ignore_forward_compatibility=request.export_ignore_forward_compatibility,
        hoist_constants_as_args=False,
    )
    types = [jax.ShapeDtypeStruct(*each) for each in request.types]
    device = AbstractDevice(request.device.name, request.device.sms, "cuda")
    mesh = AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), kernel_settings(), jax.disable_jit(False):
        traced = jax.jit(pallas_conv, keep_unused=True).trace(*types)
        lowered = traced.lower(lowering_platforms=("cuda",), _private_parameters=parameters)
    module, stream = lowered.compiler_ir(), io.BytesIO()
    # Its source locations would say who asked for it first.
    strip = passmanager.PassManager.parse("builtin.module(strip-debuginfo)", module.context)
    strip.run(module.operation)
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def _options() -> tuple[tuple[str, Any], ...]:
    values = jax.config.values
    return tuple((name, values[name]) for name in _OPTIONS)


def _out_of_context[T](function: Callable[[], T]) -> T:
    """JAX keeps meshes, traces and `with` settings for each thread, so a new one has none."""
    with ThreadPoolExecutor(1) as thread:
        try:
            future = thread.submit(function)
        except RuntimeError:  # Python starts none once the main thread has ended
            return function()
        return future.result()
