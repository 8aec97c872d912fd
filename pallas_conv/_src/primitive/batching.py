"""The primitive under `vmap`: the mapped axis folds into one that the problem already has."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call, Role
from pallas_conv._src.util import mesh_types
from pallas_conv._src.util.mesh_types import MeshAxes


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
        """The inverse. It leaves the mapped axis at `self.axis`, and splits both over `axes`."""
        if self.groups == 1:
            return self._reshape(array, 1, [count, size], axes)
        array = self._reshape(array, 1, [self.groups, count, size // self.groups], [(), (), ()])
        return self._reshape(array.swapaxes(self.axis, self.axis + 1), 3, [count, size], axes)

    def _reshape(
        self, array: jax.Array, replaced: int, sizes: list[int], axes: list[MeshAxes]
    ) -> jax.Array:
        """Replaces some dimensions from `self.axis` on. An explicit mesh must be told how."""
        shape, place = list(array.shape), slice(self.axis, self.axis + replaced)
        shape[place] = sizes
        if sharding := mesh_types.explicit_sharding(jax.typeof(array)):
            all_axes = mesh_types.mesh_axes(sharding, array.ndim)
            all_axes[place] = axes
            sharding = sharding.update(spec=mesh_types.spec(all_axes))
        return lax.reshape(array, shape, out_sharding=sharding)


def _folds(call: Call, shared: Role | None, count: int) -> tuple[Call, dict[Role, _Fold]]:
    """One call for `count` of them, which share the array `shared` and differ in the others."""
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
    if call.epilogue.stats:  # which a folded batch would add together
        apart = functools.partial(call.with_separate_stats, primitive.bind)
        return jax.vmap(apart, tuple(dims))(*args), [0] * results
    count, spread = axis_data.size, axis_data.explicit_mesh_axis or ()
    shape = call.shape(call.roles[-1])
    if count == 0:  # no convolution has zero groups
        return [jnp.zeros((0, *shape), dtype) for dtype in call.result_dtypes], [0] * results
    if dims[0] is None and dims[1] is None:
        return _map_epilogue(call, args, dims), [0] * results

    inputs = list(zip(call.roles[:2], args, dims, strict=False))
    folded, folds = _folds(call, next((r for r, _, dim in inputs if dim is None), None), count)
    a, b = (array if dim is None else folds[role].into(array, dim) for role, array, dim in inputs)
    fold = folds[call.roles[-1]]
    size = shape[fold.axis]
    operands = [
        _fold_operand(fold, operand, dim, count, size)
        for operand, dim in zip(args[2:], dims[2:], strict=True)
    ]

    axes = mesh_types.mesh_axes(call.out_sharding, len(shape))
    unfolded_axes = [spread, axes[fold.axis]]
    if sharding := call.out_sharding or mesh_types.explicit_sharding(jax.typeof(a)):
        axes[fold.axis] = spread + axes[fold.axis] if fold.groups == 1 else ()
        sharding = sharding.update(spec=mesh_types.spec(axes))
    folded = dataclasses.replace(folded.with_operands(operands), out_sharding=sharding)
    outputs = primitive.bind(folded, a, b, *operands)
    return [fold.out_of(y, count, size, unfolded_axes) for y in outputs], [fold.axis] * results


def _fold_operand(
    fold: _Fold, operand: jax.Array, dim: int | None, count: int, size: int
) -> jax.Array:
    """An operand that is the same all along the folded axis stays as small as it is."""
    if dim is None and operand.shape[fold.axis] == 1:
        return operand
    operand = operand[None] if dim is None else jnp.moveaxis(operand, dim, 0)
    shape = [count, *operand.shape[1:]]
    shape[1 + fold.axis] = size
    return fold.into(jnp.broadcast_to(operand, shape), 0)


def _map_epilogue(call: Call, args: Sequence[jax.Array], dims: Sequence[Any]) -> list[jax.Array]:
    """Where only operands are mapped, every element shares one convolution."""
    [sums] = primitive.bind(call.bilinear(call.acc_dtype), *args[:2])
    return jax.vmap(functools.partial(call.finish, sums), tuple(dims[2:]))(*args[2:])


batching.fancy_primitive_batchers[primitive.conv_p] = _batch
