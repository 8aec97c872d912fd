"""Lets any pytree, whatever its leaves, cross `jax.jit` and `jax.make_jaxpr`."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

JAX_ARRAYS = (jax.Array, jax.Ref, jax.core.Tracer, jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True, eq=False)
class Rest:
    """All of a pytree but its arrays. It equals only itself, so no cache can mistake it."""

    tree: Any
    others: dict[int, Any]  # the leaves that are no arrays, by their position among all leaves

    def join(self, arrays: Any) -> Any:
        arrays = iter(arrays)
        positions = range(self.tree.num_leaves)
        leaves = (self.others[i] if i in self.others else next(arrays) for i in positions)
        return self.tree.unflatten(leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A pytree whose only leaves are another's arrays. The rest of that one is its structure."""

    arrays: list[Any]
    rest: Rest = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, value: Any) -> Self:
        leaves, tree = jax.tree.flatten(value)
        others = {i: leaf for i, leaf in enumerate(leaves) if not is_array(leaf)}
        return cls([leaf for i, leaf in enumerate(leaves) if i not in others], Rest(tree, others))

    def join(self) -> Any:
        return self.rest.join(self.arrays)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, JAX_ARRAYS):
        return True
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
