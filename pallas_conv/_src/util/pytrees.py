"""Lets any pytree, whatever its leaves, cross `jax.jit` and `jax.make_jaxpr`."""

import copy
import dataclasses
from typing import Any, Self

import jax
import numpy as np

_JAX_TYPES = (jax.Array, jax.Ref, jax.core.Tracer, jax.ShapeDtypeStruct)


class _Static:
    """A leaf that is no array, as part of a cache's key."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._hash, self._snapshot = hash(value), value
        except TypeError:  # it is mutable, so it may differ by the next call
            self._hash, self._snapshot = 0, copy.deepcopy(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Static) or type(self.value) is not type(other.value):
            return False  # 1, 1.0 and True are equal, but do not trace alike
        try:
            return self._snapshot is other._snapshot or bool(self._snapshot == other._snapshot)
        except (TypeError, ValueError):  # it holds arrays
            return False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A pytree whose only leaves are another's arrays. The rest of that one is its structure."""

    arrays: list[Any]
    tree: Any = dataclasses.field(metadata={"static": True})
    others: tuple[_Static | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, value: Any) -> Self:
        leaves, tree = jax.tree.flatten(value)
        others = tuple(None if _is_array(leaf) else _Static(leaf) for leaf in leaves)
        arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
        return cls(arrays, tree, others)

    def join(self) -> Any:
        arrays = iter(self.arrays)
        return self.tree.unflatten([next(arrays) if s is None else s.value for s in self.others])


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, _JAX_TYPES):
        return True
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
