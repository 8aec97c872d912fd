"""Runs a kernel on several devices: each has a part of the batch, of the features, or of both.

With explicit mesh axes the arrays' types say which part. With automatic ones XLA says so while it
compiles, or, where it cannot be asked, the shardings of the program's own arguments hint at it.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.jax_compat.mesh_types import MeshAxes
from pallas_conv._src.planner import inputs
from pallas_conv._src.primitive import primitive, program_shardings, propagation, shard_layout
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.propagation import Image
from pallas_conv._src.spec import joined
from pallas_conv._src.spec.elementwise import PixelSums

# Where devices hold the same part of an image, the partitioner of jax 0.11 can add each one's share
# of a convolution's sums: in a grouped layer's `dw`, and in any pass whose pixels are sharded.
XLA_SUMS_REPLICAS = jax.__version_info__ < (0, 12)


def xla_splits_well(ctx: Any, call: Call) -> bool:
    """Says whether XLA partitions a layer with whole pixels well. It fails most grouped ones."""
    problem = call.problem
    if problem.groups == 1 or any(map(jax.export.is_symbolic_dim, problem.x_shape)):
        return True
    if problem.computes == "dw":
        return not XLA_SUMS_REPLICAS or len(mesh_of(ctx).axis_names) == 1
    # It gathers the batch unless a group has one input.
    group_inputs = problem.group_channels if problem.computes == "y" else problem.group_features
    return group_inputs == 1


def images(ctx: Any, call: Call) -> list[Image]:
    """Returns how a call's images will be sharded, as far as that can be known."""
    if not mesh_of(ctx).auto_axes:
        return propagation.typed_images(call, ctx.avals_in, ctx.avals_out[0])
    return propagation.sharded_images(ctx.module_context, call)


def has_only_sharded_batch(call: Call, images: Sequence[Image]) -> bool:
    """Says whether some of the images are split along the batch, and none in any other way."""
    split = {
        dimension == call.dimensions(image.role)[0]
        for image in images
        for dimension, axes in enumerate(image.axes)
        if axes
    }
    return split == {True}


def lower(ctx: Any, call: Call, *arrays: Any) -> Any:
    """Lowers a call to the same primitive on each shard."""
    mesh = mesh_of(ctx)
    if mesh.are_all_axes_auto and (devices := _devices_for_asking_xla(ctx, call, mesh)):
        # JAX supplies the devices only to primitives that give up exporting with an AbstractMesh.
        context = mlir.ShardingContext(mesh.size, devices, mesh)
        ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
        return mlir.lower_fun(_partitioned_by_xla(call, ctx.avals_in))(ctx, *arrays)

    typed = shard_layout.leaders(call, ctx.avals_in, ctx.avals_out)
    split = _Split.following(call, mesh, [mesh_types.mesh_axes(a.sharding, a.ndim) for a in typed])
    split = split.guessing(program_shardings.examples(ctx.module_context))
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(split.on_all_shards)(ctx, *arrays)


def mesh_of(ctx: Any) -> Any:
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in ctx.avals_in))
    known = [mesh for mesh in meshes if not mesh.empty]
    return known[0] if known else program_shardings.mesh(ctx.module_context)


@dataclasses.dataclass(frozen=True)
class _Split:
    """The mesh axes that split a call's batch, and its features. Its groups go with the latter."""

    call: Call
    mesh: Any
    batch: MeshAxes = ()
    features: MeshAxes = ()

    @classmethod
    def following(cls, call: Call, mesh: Any, shardings: Sequence[Sequence[MeshAxes]]) -> Self:
        """Returns the split that best leaves the two inputs and the result where they are."""
        split = cls(call, mesh)
        for part in ("batch", "features"):
            for role, axes in zip(call.roles, shardings, strict=True):
                dimension = shard_layout.dimensions(call, role).get(part)
                if dimension is not None and not getattr(split, part):
                    split = split._with(part, axes[dimension])
        return split

    def guessing(self, examples: Sequence[program_shardings.Example]) -> Self:
        """Adds automatic axes, as arrays of the program that look like `x` and `w` use them."""
        split, x_shape, layout = self, self.call.shape("x"), self.call.layout
        batch, features = layout.lhs_spec[0], layout.rhs_spec[0]
        automatic = self.mesh.auto_axes
        for shape, axes in examples:
            if len(shape) == len(x_shape) and shape[batch] == x_shape[batch]:
                split = split._with("batch", (a for a in axes[batch] if a in automatic))
        for shape, axes in examples:
            if shape == self.call.shape("w") and not shard_layout.splits_only_batch(self.call):
                split = split._with("features", (a for a in axes[features] if a in automatic))
        if split.batch or split.features:
            return split
        leading = [name for _, axes in examples if axes for name in axes[0]]
        return split._with("batch", (a for a in leading or automatic if a in automatic))

    def _with(self, part: str, names: Iterable[Any]) -> Self:
        """Splits a part further, over those of these axes that are free and divide it."""
        problem, axes = self.call.problem, getattr(self, part)
        splits_groups = part == "features" and problem.groups > 1
        size = problem.groups if splits_groups else getattr(problem, part)
        for name in names:
            if name not in self.batch + self.features and size % self._count((*axes, name)) == 0:
                axes += (name,)
        return dataclasses.replace(self, **{part: axes})

    def _count(self, axes: MeshAxes) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def specs(self, arrays: Sequence[Any]) -> tuple[tuple[jax.P, ...], list[jax.P]]:
        """Returns the partition specs of these arguments of the primitive, and of its results."""

        def spec(array: shard_layout.Array) -> jax.P:
            axes = {i: getattr(self, part) for part, i in array.dimensions.items()}
            return mesh_types.spec([axes.get(i, ()) for i in range(len(array.shape))])

        arguments = shard_layout.arguments(self.call, arrays)
        return tuple(map(spec, arguments)), list(map(spec, shard_layout.results(self.call)))

    def on_shard(self, *arrays: jax.Array) -> list[jax.Array]:
        problem, parts = self.call.problem, self._count(self.features)
        grouped = ("groups", "channels") if problem.groups > 1 else ()
        call = self.call.with_operands_of(arrays).with_problem(
            batch=problem.batch // self._count(self.batch),
            **{name: getattr(problem, name) // parts for name in ("features", *grouped)},
        )
        call = dataclasses.replace(call, out_sharding=None)
        parts_summed = shard_layout.summed_parts(self.call)
        summed = tuple(name for part in parts_summed for name in getattr(self, part))
        if self._count(summed) == 1:
            return self._with_whole_stats(primitive.bind(call, *arrays))
        wide = jnp.dtype(jnp.float32) if problem.dtype.itemsize < 4 else problem.dtype
        named, sums = call.inputs(arrays), call.bilinear(wide)
        sums = dataclasses.replace(sums, prologues=call.prologues)
        [partial] = primitive.bind(sums, *inputs.flat(named._replace(operands=())))
        return call.finish(lax.psum(partial, summed), *map(joined.whole, named.operands))

    def _with_whole_stats(self, results: list[jax.Array]) -> list[jax.Array]:
        """Returns a shard's results, with its sums over the batch added to the other shards'."""
        stats, total = self.call.epilogue.stats, functools.partial(lax.psum, axis_name=self.batch)
        for place, each in enumerate(stats, start=len(results) - len(stats)):
            if isinstance(each, PixelSums) and not each.per_image and self.batch:
                results[place] = each.merged(results[place], total, spread=lambda row: row)
        return results

    def on_all_shards(self, *arrays: jax.Array) -> list[jax.Array]:
        in_specs, out_specs = self.specs(arrays)
        explicit = self.mesh.explicit_axes
        if explicit:  # `shard_map` moves nothing along these
            arrays = jax.reshard(arrays, tuple(_restricted(spec, explicit) for spec in in_specs))
        results = jax.shard_map(
            self.on_shard,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names={*explicit, *self.mesh.auto_axes},
            check_vma=False,
        )(*arrays)
        return jax.reshard(results, self.call.out_sharding or jax.P()) if explicit else results


def _restricted(spec: jax.P, kept: MeshAxes) -> jax.P:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return mesh_types.spec([tuple(name for name in entry if name in kept) for entry in entries])


def _devices_for_asking_xla(ctx: Any, call: Call, mesh: Any) -> tuple[Any, ...] | None:
    """Returns the devices if XLA can ask Python how to partition, which rules out a callback."""
    module = ctx.module_context
    if call.interpret or module.lowering_parameters.for_export or module.backend is None:
        return None
    attached = "cuda" if module.backend.platform == "gpu" else module.backend.platform
    devices = tuple(module.backend.devices()[: mesh.size])  # only their number matters
    compiles_here = tuple(module.platforms) == (attached,) and len(devices) == mesh.size
    return devices if compiles_here and jax.config.jax_use_shardy_partitioner else None


def _partitioned_by_xla(call: Call, avals: Sequence[Any]) -> Any:
    def partition(mesh: Any, arguments: Sequence[Any], results: Sequence[Any]) -> Any:
        arrays = shard_layout.leaders(call, arguments, results)
        split = _Split.following(call, mesh, [_decode(mesh, array) for array in arrays])
        in_shardings, out_shardings = jax.tree.map(
            functools.partial(jax.NamedSharding, mesh), split.specs(avals)
        )
        return mesh, split.on_shard, out_shardings, in_shardings

    whole = custom_partitioning(lambda *arrays: primitive.conv_p.bind(*arrays, call=call))
    whole.def_partition(partition, decode_shardings=False, **_sharding_rule(call, avals))
    return whole


def _sharding_rule(call: Call, avals: Sequence[Any]) -> dict[str, Any]:
    """Tells XLA which dimensions go together, so that shardings flow through the call."""
    problem, sizes = call.problem, {}

    def factors(index: int, array: shard_layout.Array) -> str:
        names = [f"own{index}_{i}" for i in range(len(array.shape))]
        for part, i in array.dimensions.items():
            names[i] = part
            if part == "features" and 1 < problem.groups < array.shape[i]:  # whole groups only
                inner = "group_channels" if array.role == "x" else "group_features"
                names[i], sizes[inner] = f"(features {inner})", getattr(problem, inner)
        return " ".join(names)

    arrays = *shard_layout.arguments(call, avals), *shard_layout.results(call)
    each = [factors(index, array) for index, array in enumerate(arrays)]
    if len(sizes) == 2:  # then no dimension shows the number of groups
        sizes["features"] = problem.groups
    rule = f"{', '.join(each[: len(avals)])} -> {', '.join(each[len(avals) :])}"
    words = rule.replace(",", " ").split()
    summed = tuple(part for part in shard_layout.summed_parts(call) if part in words)
    return {"sharding_rule": rule, "reduction_factors": summed, **sizes}


def _decode(mesh: Any, array: Any) -> list[MeshAxes]:
    """Returns, for each dimension, the mesh axes along which the shards differ, outermost first.

    Unlike JAX's own decoding, this cannot fail on a sharding that the mesh has no spec for.
    """
    indices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    steps = {}  # along each mesh axis, where the shard of the second device starts
    for name, size in mesh.shape.items():
        if size > 1:
            second = mesh.devices[tuple(int(other == name) for other in mesh.axis_names)]
            steps[name] = [index.start or 0 for index in indices[second]]
    return [
        tuple(sorted((n for n in steps if steps[n][i]), key=lambda n: -steps[n][i]))
        for i in range(array.ndim)
    ]
