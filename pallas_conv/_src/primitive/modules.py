"""Lowers a kernel's plan in a module of its own, which the program then calls.

So a plan that fails halfway leaves nothing behind in the program.
"""

import dataclasses
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.run import run


def build(ctx: Any, plan: Plan, call: Call) -> bytes:
    """The module, for the arrays and the kind of lowering that `ctx` has."""
    # JAX keeps its meshes and traces for each thread, and a kernel must see none of the caller's.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_build, ctx, plan, call).result()


def _build(ctx: Any, plan: Plan, call: Call) -> bytes:
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_in]
    parameters = dataclasses.replace(
        ctx.module_context.lowering_parameters, hoist_constants_as_args=False
    )

    def pallas_conv(*arrays: jax.Array) -> list[jax.Array]:
        return run(plan, ["cuda"], call, *arrays)

    device = AbstractDevice(plan.spec.device.name, plan.spec.device.cores, "cuda")
    mesh = AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), jax.enable_x64(False):
        traced = jax.jit(pallas_conv, keep_unused=True).trace(*types)
        lowered = traced.lower(lowering_platforms=("cuda",), _private_parameters=parameters)
    stream = io.BytesIO()
    lowered.compiler_ir().operation.write_bytecode(stream)
    return stream.getvalue()


def call(ctx: Any, module: bytes, arrays: Sequence[Any]) -> Sequence[Any]:
    """Adds a module to the program that is being lowered, and calls it."""
    program, added = ctx.module_context, ir.Module.parse(module)
    main: Any = ir.SymbolTable(added.operation)["main"]
    result_types = main.type.results
    name = mlir.merge_mlir_modules(program.module, "pallas_conv", added, program.symbol_table)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(arrays)).results
