"""Reads the mesh and the shardings of a program's arguments and results, while it is lowered.

No array's type holds them if the mesh axes are automatic, but the module's signature does.
"""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, AxisType

from pallas_conv._src.mesh_types import MeshAxes

type Example = tuple[tuple[int, ...], list[MeshAxes]]  # a shape, and what splits each dimension


def read(module_context: Any) -> tuple[AbstractMesh, list[Example]]:
    """If the signature names no mesh, the mesh is one axis over all the devices."""
    sizes, examples = {}, []
    for shape, sharding in _signature(module_context.module):
        if isinstance(sharding.mesh_or_ref, ir.FlatSymbolRefAttr):
            mesh = module_context.symbol_table[sharding.mesh_or_ref.value].attributes["mesh"]
        else:
            mesh = sharding.mesh_or_ref
        axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)
        sizes = sizes or {axis.name: axis.size for axis in axes}
        dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
        names = [tuple(sdy.AxisRefAttr(axis).name for axis in d.axes) for d in dimensions]
        examples.append((shape, names))

    sizes = sizes or {"devices": getattr(module_context.axis_context, "num_devices", 1)}
    automatic = (AxisType.Auto,) * len(sizes)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), automatic), examples


def _signature(module: Any) -> list[tuple[tuple[int, ...], Any]]:
    """The shape and sharding of each argument and result that has a sharding."""
    main = ir.SymbolTable(module.operation)["main"]
    found = []
    for types, key in ((main.type.inputs, "arg_attrs"), (main.type.results, "res_attrs")):
        if key in main.attributes:
            for kind, attributes in zip(types, main.attributes[key], strict=True):
                if isinstance(kind, ir.RankedTensorType) and "sdy.sharding" in attributes:
                    sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
                    found.append((tuple(kind.shape), sharding))
    return found
