"""The primitive under `vmap`: the mapped axis folds into one that the problem already has."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.jax_compat.mesh_types import MeshAxes
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call, Role
from pallas_conv._src.spec.elementwise import Gate, PixelSums, Pool, Reduction
from pallas_conv._src.spec.joined import Joined


@dataclasses.dataclass(frozen=True)
class _Fold:
    """Where in an array the mapped axis goes: into `axis`, inside each of its `groups`."""

    axis: int
    groups: int = 1

    def into(self, array: jax.Array, mapped: int) -> jax.Array:
        array = jnp.moveaxis(array, mapped, self.axis)
        count, size = array.shape[self.axis : self.axis + 2]
        outer, inner = mesh_types.mesh_axes(jax.typeof(array).sharding, array.ndim)[self.axis :][:2]
        if self.groups == 1:
            return self._reshape(array, 2, [count * size], [outer + inner])
        array = self._reshape(array, 2, [count, self.groups, size // self.groups], [outer, (), ()])
        return self._reshape(array.swapaxes(self.axis, self.axis + 1), 3, [count * size], [()])

    def out_of(self, array: jax.Array, count: int, size: int, axes: list[MeshAxes]) -> jax.Array:
        """Undoes `into`. The mapped axis is left at `self.axis`, and both are split over `axes`."""
        if self.groups == 1:
            return self._reshape(array, 1, [count, size], axes)
        array = self._reshape(array, 1, [self.groups, count, size // self.groups], [(), (), ()])
        return self._reshape(array.swapaxes(self.axis, self.axis + 1), 3, [count, size], axes)

    def _reshape(
        self, array: jax.Array, replaced: int, sizes: list[int], axes: list[MeshAxes]
    ) -> jax.Array:
        """Renumbers some dimensions from `self.axis` on. An explicit mesh must be told how."""
        shape, span = list(array.shape), slice(self.axis, self.axis + replaced)
        shape[span] = sizes
        if sharding := mesh_types.explicit_sharding(jax.typeof(array)):
            all_axes = mesh_types.mesh_axes(sharding, array.ndim)
            all_axes[span] = axes
            sharding = sharding.update(spec=mesh_types.spec(all_axes))
        return lax.reshape(array, shape, out_sharding=sharding)


def _folds(call: Call, shared: Role | None, count: int) -> tuple[Call, dict[Role, _Fold]]:
    """Returns one call for `count` that share the array `shared`, and how their arrays fold."""
    problem, groups = call.problem, call.problem.groups
    (x_batch, x_channels, *_), (w_features, w_channels, *_), (y_batch, y_features, *_) = call.layout
    folds: dict[Role, _Fold]
    match shared:
        case "w":
            grown = ["batch"]
            folds = {"x": _Fold(x_batch), "y": _Fold(y_batch)}
        case "x":
            grown = ["features"]
            folds = {"w": _Fold(w_features, groups), "y": _Fold(y_features, groups)}
        case "y":
            grown = ["channels"]
            folds = {"x": _Fold(x_channels, groups), "w": _Fold(w_channels)}
        case _:
            grown = ["groups", "channels", "features"]
            folds = {"x": _Fold(x_channels), "w": _Fold(w_features), "y": _Fold(y_features)}
    return call.with_problem(**{name: count * getattr(problem, name) for name in grown}), folds


def _batch(axis_data: Any, args: Sequence[jax.Array], dims: Sequence[Any], *, call: Call) -> Any:
    results = len(call.result_types)
    if all(dim is None for dim in dims):
        return primitive.bind(call, *args), [None] * results
    count, spread = axis_data.size, axis_data.explicit_mesh_axis or ()
    if count == 0:  # no convolution has zero groups
        return [jnp.zeros((0, *shape), dtype) for shape, dtype in call.result_types], [0] * results
    numbers = call.inputs(range(len(args)))
    lhs_is_mapped, rhs_is_mapped = (
        any(dims[i] is not None for i in jax.tree.leaves(side)) for side in numbers[:2]
    )
    grows_batch = call.roles[1] == "w" and lhs_is_mapped and not rhs_is_mapped
    if (call.input_work or call.epilogue.stats) and (spread or not grows_batch):
        apart = functools.partial(primitive.bind_apart, call)
        return jax.vmap(apart, tuple(dims))(*args), [0] * results
    if not lhs_is_mapped and not rhs_is_mapped:
        return _map_epilogue(call, args, dims), [0] * results

    shared = None if lhs_is_mapped and rhs_is_mapped else call.roles[1 if lhs_is_mapped else 0]
    folded, folds = _folds(call, shared, count)
    fold, shape = folds[call.roles[-1]], call.shape(call.roles[-1])
    size = shape[fold.axis]
    sources = jax.tree.leaves(numbers, is_leaf=lambda each: isinstance(each, Joined))
    joined = {i for source in sources if isinstance(source, Joined) for i in source.arrays}

    def fold_argument(i: int) -> jax.Array:
        for role, side in zip(call.roles[:2], numbers[:2], strict=True):
            if i in jax.tree.leaves(side):
                if role == shared:
                    return args[i]
                return _fold_input(folds[role], args[i], dims[i], count)
        if i in joined:
            return _fold_input(fold, args[i], dims[i], count)
        return _fold_operand(fold, args[i], dims[i], count, size)

    arrays = list(map(fold_argument, range(len(args))))
    axes = mesh_types.mesh_axes(call.out_sharding, len(shape))
    unfolded_axes = [spread, axes[fold.axis]]
    if sharding := call.out_sharding or mesh_types.explicit_sharding(jax.typeof(arrays[0])):
        axes[fold.axis] = spread + axes[fold.axis] if fold.groups == 1 else ()
        sharding = sharding.update(spec=mesh_types.spec(axes))
    folded = dataclasses.replace(folded.with_operands_of(arrays), out_sharding=sharding)
    # Sums over the pixels must be for each image, or they would add the examples' together.
    stats = tuple(
        dataclasses.replace(each, per_image=True) if isinstance(each, PixelSums) else each
        for each in call.epilogue.stats
    )
    folded = dataclasses.replace(folded, epilogue=dataclasses.replace(folded.epilogue, stats=stats))

    outputs, stored = primitive.bind(folded, *arrays), results - len(stats)
    unfolded = [fold.out_of(y, count, size, unfolded_axes) for y in outputs[:stored]]
    for reduction, array in zip(call.epilogue.stats, outputs[stored:], strict=True):
        unfolded.append(_unfold_stats(reduction, array, count))
    return unfolded, [fold.axis] * stored + [0] * len(stats)


def _unfold_stats(reduction: Reduction, array: jax.Array, count: int) -> jax.Array:
    """Takes the mapped axis out of the images of a folded call's stats, and puts it first."""
    if isinstance(reduction, Pool | Gate):
        return array.reshape(count, -1, *array.shape[1:])
    array = array.reshape(len(array), count, -1, *array.shape[2:])
    if isinstance(reduction, PixelSums) and not reduction.per_image:
        array = reduction.add_up(array, axis=2)
    return array.swapaxes(0, 1)


def _fold_input(fold: _Fold, array: jax.Array, dim: int | None, count: int) -> jax.Array:
    """Folds an input, or a part of a joined one, which may be the same for all."""
    if dim is None:
        array, dim = lax.broadcast(array, [count]), 0
    return fold.into(array, dim)


def _fold_operand(
    fold: _Fold, operand: jax.Array, dim: int | None, count: int, size: int
) -> jax.Array:
    """Folds an operand. One that is the same all along the folded axis stays as small as it is."""
    if dim is None and operand.shape[fold.axis] == 1:
        return operand
    operand = operand[None] if dim is None else jnp.moveaxis(operand, dim, 0)
    shape = [count, *operand.shape[1:]]
    shape[1 + fold.axis] = size
    return fold.into(jnp.broadcast_to(operand, shape), 0)


def _map_epilogue(call: Call, args: Sequence[jax.Array], dims: Sequence[Any]) -> list[jax.Array]:
    """Maps only the epilogue over its operands, so that all share one convolution."""
    [sums] = primitive.bind(call.bilinear(call.acc_dtype), *args[:2])
    return jax.vmap(functools.partial(call.finish, sums), tuple(dims[2:]))(*args[2:])


batching.fancy_primitive_batchers[primitive.conv_p] = _batch
