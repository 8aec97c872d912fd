"""Lowers a call in a module of its own, which the program then calls.

So a plan that fails halfway leaves nothing behind in the program, and a module can be kept.
"""

import dataclasses
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_conv._src.compile.operation import AnyCall, operation_of
from pallas_conv._src.jax_compat.settings import kernel_settings, out_of_context
from pallas_conv._src.planner import choose, stored
from pallas_conv._src.planner.entries import Choice
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec.device import Device

ON_XLA = b""  # in place of a module, where the plan has no kernel

# JAX's options, but for those about where it runs and what it logs or caches.
_IRRELEVANT = "platform|backend|client|device|distributed|cache(?!_include)|_log_|logging|dump"
_OPTIONS = sorted(name for name in jax.config.values if not re.search(_IRRELEVANT, name))


@dataclasses.dataclass(frozen=True)
class Request:
    """All that a module depends on, apart from the code of this package and of JAX."""

    call: AnyCall
    device: Device
    tuned: tuple[Choice, ...]
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]  # of the arguments
    for_export: bool
    export_ignore_forward_compatibility: bool
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, call: AnyCall, spec: Any, avals: Iterable[Any], parameters: Any) -> Self:
        return cls(
            operation_of(call).essential(call),
            spec.device,
            stored.tuned(spec),
            tuple((aval.shape, np.dtype(aval.dtype)) for aval in avals),
            parameters.for_export,
            parameters.export_ignore_forward_compatibility,
            out_of_context(_options),
        )

    @property
    def spec(self) -> Any:
        return self.call.spec(self.device)

    def plan(self) -> Plan:
        return choose.plan(self.spec, self.call.algorithm, tuned=self.tuned)


def build(request: Request, plan: Plan | None = None) -> bytes:
    """Returns the module of the planner's choice, or of another `plan`."""
    return out_of_context(lambda: _lower(request, plan or request.plan()))


def call(ctx: Any, module: bytes, arrays: Sequence[Any]) -> Sequence[Any]:
    """Adds a module to the program that is being lowered, and calls it."""
    program, added = ctx.module_context, ir.Module.parse(module)
    main: Any = ir.SymbolTable(added.operation)["main"]
    result_types = main.type.results
    name = mlir.merge_mlir_modules(program.module, "pallas_conv", added, program.symbol_table)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(arrays)).results


def _lower(request: Request, plan: Plan) -> bytes:
    if not plan.kernel:
        return ON_XLA

    def pallas_conv(*arrays: jax.Array) -> list[jax.Array]:
        return operation_of(request.call).run(plan, ["cuda"], request.call, *arrays)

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
