"""Leaves a layer whose pixels are sharded to XLA, which exchanges only the shards' borders.

A kernel knows of no neighbours, so it would need the whole image on every device.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from pallas_conv._src.compile import lowering
from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import sharding, xla
from pallas_conv._src.primitive.call import Call, Role
from pallas_conv._src.primitive.propagation import Image
from pallas_conv._src.spec.spec import Spec


def find(call: Call, images: Sequence[Image]) -> Image | None:
    """Returns one of a call's images whose pixels are sharded, if there is one."""
    for image in images:
        _, _, *pixels = call.dimensions(image.role)
        if any(image.axes[dimension] for dimension in pixels):
            return image
    return None


def lower(ctx: Any, call: Call, spec: Spec, image: Image, *arrays: Any) -> Any:
    """Lowers a call that has this `image` to XLA's convolution."""
    platforms, mesh = lowering.platforms_of(ctx), sharding.mesh_of(ctx)
    free_axes = {name for name in (*mesh.explicit_axes, *mesh.auto_axes) if mesh.shape[name] > 1}
    is_on_this_mesh = free_axes.issuperset(name for names in image.axes for name in names)
    if sharding.XLA_SUMS_REPLICAS and len(free_axes) > 1 and is_on_this_mesh:
        with jax.sharding.use_abstract_mesh(mesh):
            guarded = functools.partial(_without_replicas, image, platforms, call)
            return mlir.lower_fun(guarded)(ctx, *arrays)
    return lowering.inline(ctx, Plan(spec), call, *arrays)


def _without_replicas(
    image: Image, platforms: Collection[str], call: Call, *arguments: jax.Array
) -> list[jax.Array]:
    """Runs a call so that XLA's partitioner sees no two devices with the same part of an image.

    All its images are sharded like the batch and the pixels of `image`, and `shard_map` hides the
    other mesh axes.
    """
    rest = functools.partial(_without_replicas, image, platforms)
    if call.stores_input:
        return call.with_separate_store(rest, *arguments)
    call, arrays = call.with_separate_inputs(arguments)
    if call.epilogue.stats:
        return call.with_separate_stats(rest, *arrays)

    mesh = jax.sharding.get_abstract_mesh()
    batch, _, *pixels = (image.axes[i] for i in call.dimensions(image.role))
    hidden = {*mesh.explicit_axes, *mesh.auto_axes}.difference(batch, *pixels)

    def pinned(role: Role, array: jax.Array) -> jax.Array:
        if role == "w":
            return lax.with_sharding_constraint(array, jax.P())
        axes = dict(zip(call.dimensions(role), (batch, (), *pixels), strict=True))
        return lax.with_sharding_constraint(array, mesh_types.spec([axes[i] for i in sorted(axes)]))

    def convolve(a: jax.Array, b: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        a_role, b_role, result_role = call.roles
        untyped = dataclasses.replace(call, out_sharding=None)
        results = xla.run(untyped, platforms, pinned(a_role, a), pinned(b_role, b), *operands)
        return [pinned(result_role, result) for result in results]

    function: Any = convolve
    if hidden:
        function = jax.shard_map(
            function, in_specs=jax.P(), out_specs=jax.P(), axis_names=hidden, check_vma=False
        )
    if mesh.explicit_axes:
        result = call.out_sharding or jax.P()
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=result)
    return function(*arrays)
