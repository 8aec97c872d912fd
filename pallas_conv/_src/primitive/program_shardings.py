"""Reads the mesh and the shardings of a program's arguments and results, while it is lowered.

No array's type holds them if the mesh axes are automatic, but the module's signature does.
"""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, AxisType

from pallas_conv._src.jax_compat.mesh_types import MeshAxes

type Example = tuple[tuple[int, ...], list[MeshAxes]]  # a shape, and what splits each dimension


def mesh(module_context: Any) -> AbstractMesh:
    """Returns the mesh that the signature names, or else one axis over all the devices."""
    sizes = {"devices": module_context.axis_context.num_devices}
    for _, sharding in _signature(module_context.module):
        found = sharding.mesh_or_ref
        if isinstance(found, ir.FlatSymbolRefAttr):
            found = module_context.symbol_table[found.value].attributes["mesh"]
        if axes := list(map(sdy.MeshAxisAttr, sdy.MeshAttr(found).axes)):
            sizes = {axis.name: axis.size for axis in axes}
            break
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def examples(module_context: Any) -> list[Example]:
    return [(shape, mesh_axes(sharding)) for shape, sharding in _signature(module_context.module)]


def mesh_axes(sharding: Any) -> list[MeshAxes]:
    """Returns the mesh axes that split each dimension, from one of Shardy's attributes."""

    def names(dimension: Any) -> MeshAxes:
        return tuple(sdy.AxisRefAttr(a).name for a in sdy.DimensionShardingAttr(dimension).axes)

    return list(map(names, sdy.TensorShardingAttr(sharding).dimension_shardings))


def _signature(module: Any) -> list[tuple[tuple[int, ...], Any]]:
    """Returns the shape and sharding of each argument and result that has a sharding."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    found = []
    for types, key in ((main.type.inputs, "arg_attrs"), (main.type.results, "res_attrs")):
        if key in main.attributes:
            for kind, attributes in zip(types, main.attributes[key], strict=True):
                if isinstance(kind, ir.RankedTensorType) and "sdy.sharding" in attributes:
                    sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
                    found.append((tuple(kind.shape), sharding))
    return found
