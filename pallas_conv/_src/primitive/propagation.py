"""Finds out how XLA would shard each convolution's images, were the program written with lax.

With automatic mesh axes no type says so, and XLA decides only after lowering. So the program is
lowered a second time, without kernels and with a probe on each image, and Shardy, which is XLA's
own propagation, runs on that copy.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from pallas_conv._src.compile import lowering
from pallas_conv._src.compile.operation import OPERATIONS, AnyCall
from pallas_conv._src.jax_compat import mesh_types, private
from pallas_conv._src.jax_compat.mesh_types import MeshAxes
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import program_shardings
from pallas_conv._src.primitive.call import Call, Role
from pallas_conv._src.spec import device

_PROBE = "pallas_conv.probe"


class Image(NamedTuple):
    """An `x` or a `y` of a call, or the gradient of one, and what splits each dimension."""

    role: Role
    axes: list[MeshAxes]


def images_among[T](call: Call, arguments: Sequence[T], result: T) -> list[tuple[Role, T]]:
    """Picks the images, with their roles, from the primitive's arguments and its first result."""
    numbers = call.inputs(range(len(arguments)))
    lhs, rhs = ([arguments[i] for i in jax.tree.leaves(each)] for each in numbers[:2])
    arrays = zip(call.roles, (lhs, rhs, [result]), strict=True)
    return [(role, part) for role, parts in arrays if role != "w" for part in parts]


def typed_images(call: Call, arguments: Sequence[Any], result: Any) -> list[Image]:
    """Returns the images as their types describe them, which show only the explicit mesh axes."""
    typed = images_among(call, arguments, result)
    return [Image(role, mesh_types.split_axes(aval)) for role, aval in typed]


def sharded_images(module_context: Any, call: Call) -> list[Image]:
    """Returns the sharded images of every use of `call`. JAX lowers equal uses only once."""
    if module_context.shape_poly_state.dim_vars:  # Shardy needs static shapes
        return []
    cache = module_context.cached_primitive_lowerings  # which lasts as long as this lowering
    if _PROBE not in cache:
        cache[_PROBE] = _propagate()
    return cache[_PROBE].get(call, [])


def _propagate() -> dict[Call, list[Image]]:
    probes: list[tuple[Call, Role]] = []
    rule = functools.partial(_lower_with_probes, probes)
    rules = [(operation.primitive, rule) for operation in OPERATIONS.values()]
    found = collections.defaultdict[Call, list[Image]](list)
    if (module := private.program_lowered_again(rules)) is None:
        return found

    def read(op: ir.Operation) -> ir.WalkResult:
        if _PROBE in op.attributes and "sdy.sharding" in op.attributes:
            call, role = probes[ir.IntegerAttr(op.attributes[_PROBE]).value]
            [sharding] = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings
            found[call].append(Image(role, program_shardings.mesh_axes(sharding)))
        return ir.WalkResult.ADVANCE

    with module.context:
        pipeline = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        pipeline.run(module.operation)
        module.operation.walk(read)
    return found


def _lower_with_probes(
    probes: list[tuple[Call, Role]], ctx: Any, *arrays: Any, call: AnyCall
) -> Any:
    """Lowers any operation to XLA, and a convolution with a probe on each of its images."""
    plan = Plan(call.spec(device.UNKNOWN_GPU))
    results = lowering.inline(ctx, plan, call, *arrays)
    if isinstance(call, Call):
        for role, image in images_among(call, arrays, results[0]):
            _probe(image, number=len(probes))
            probes.append((call, role))
    return results


def _probe(image: ir.Value, number: int) -> None:
    """Adds an operation that no pass removes, and whose result gets the sharding of `image`."""
    shape = ir.RankedTensorType(image.type).shape
    factors = [sdy.DimMappingAttr.get([i]) for i in range(len(shape))]
    mapping = sdy.TensorMappingAttr.get(factors)
    probe = stablehlo.CustomCallOp(
        [image.type], [image], _PROBE, has_side_effect=ir.BoolAttr.get(True)
    )
    probe.attributes[_PROBE] = mlir.i32_attr(number)
    probe.attributes["sdy.sharding_rule"] = sdy.OpShardingRuleAttr.get(
        shape, [mapping], [mapping], is_custom=True
    )
