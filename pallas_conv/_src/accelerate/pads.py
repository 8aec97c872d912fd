"""Recognises padding with an array's own pixels, which `jnp.pad` writes as slices and joins."""

from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.spec.problem import PaddingMode

_NUMPY_NAMES: dict[PaddingMode, Any] = {
    PaddingMode.CIRCULAR: "wrap",
    PaddingMode.REFLECT: "reflect",
    PaddingMode.EDGE: "edge",
}
_MAX_DEPTH = 32  # equations. A longer chain is no pad


class Pad(NamedTuple):
    source: Any  # an atom
    edges: list[tuple[int, int]]
    mode: PaddingMode


class _Selection(NamedTuple):
    """A value that is `source[np.ix_(*indices)]`."""

    source: Any
    indices: tuple[np.ndarray, ...]

    def along(self, axis: int, indices: np.ndarray) -> "_Selection":
        return _Selection(self.source, (*self.indices[:axis], indices, *self.indices[axis + 1 :]))


def find(flat: Program, var: Any) -> Pad | None:
    """What this value is a padding of, if it is one."""
    if not _is_static(var):
        return None
    selection = _Tracker(flat).selection(var, _MAX_DEPTH)
    if selection.source is var or 0 in selection.source.aval.shape:
        return None
    for mode in _NUMPY_NAMES:
        axes = zip(selection.indices, selection.source.aval.shape, strict=True)
        edges = [pair for indices, size in axes if (pair := _edges(indices, size, mode))]
        if len(edges) == len(selection.indices) and any(map(any, edges)):
            return Pad(selection.source, edges, mode)
    return None


def _edges(indices: np.ndarray, size: int, mode: PaddingMode) -> tuple[int, int] | None:
    added = len(indices) - size
    for low in map(int, np.flatnonzero(indices[: max(0, added + 1)] == 0)):
        padded = np.pad(np.arange(size), (low, added - low), _NUMPY_NAMES[mode])
        if np.array_equal(indices, padded):
            return low, added - low
    return None


class _Tracker:
    def __init__(self, flat: Program) -> None:
        self._flat = flat
        self._known: dict[int, _Selection] = {}

    def selection(self, atom: Any, depth: int) -> _Selection:
        if id(atom) not in self._known:
            eqn = self._flat.producer(atom) if depth else None
            found = self._follow(eqn, depth - 1) if eqn else None
            whole = found or _Selection(atom, tuple(map(np.arange, atom.aval.shape)))
            self._known[id(atom)] = whole
        return self._known[id(atom)]

    def _follow(self, eqn: Any, depth: int) -> _Selection | None:
        params = eqn.params
        if not all(_is_static(atom) for atom in eqn.invars):
            return None
        match eqn.primitive.name:
            case "slice":
                source, indices = self.selection(eqn.invars[0], depth)
                steps = params["strides"] or [1] * len(indices)
                parts = map(slice, params["start_indices"], params["limit_indices"], steps)
                return _Selection(source, tuple(map(np.ndarray.__getitem__, indices, parts)))
            case "rev":
                found = self.selection(eqn.invars[0], depth)
                for axis in params["dimensions"]:
                    found = found.along(axis, found.indices[axis][::-1])
                return found
            case "reshape":
                return self._repeat(eqn, depth)
            case "concatenate":
                return self._join(eqn, depth)
        return None

    def _join(self, eqn: Any, depth: int) -> _Selection | None:
        axis = eqn.params["dimension"]
        parts = [self.selection(atom, depth) for atom in eqn.invars if atom.aval.shape[axis]]
        if not parts:
            return None
        for part in parts[1:]:
            if part.source is not parts[0].source:
                return None
            aligned = part.along(axis, parts[0].indices[axis])
            if not all(map(np.array_equal, aligned.indices, parts[0].indices)):
                return None
        return parts[0].along(axis, np.concatenate([part.indices[axis] for part in parts]))

    def _repeat(self, reshape: Any, depth: int) -> _Selection | None:
        """`jnp.repeat` of an axis of size 1 adds an axis beside it, and then merges the two."""
        spread = self._flat.producer(reshape.invars[0], "broadcast_in_dim")
        if (
            not spread
            or reshape.params["dimensions"] is not None
            or not _is_static(spread.invars[0])
        ):
            return None
        before, result = spread.invars[0].aval.shape, reshape.outvars[0].aval.shape
        kept = spread.params["broadcast_dimensions"]
        for axis, count in enumerate(result):
            head, tail = before[:axis], before[axis + 1 :]
            shapes = (*head, 1, *tail), (*head, 1, count, *tail), (*head, count, *tail)
            if (before, spread.params["shape"], result) == shapes and axis + 1 not in kept:
                found = self.selection(spread.invars[0], depth)
                return found.along(axis, np.repeat(found.indices[axis], count))
        return None


def _is_static(atom: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, getattr(atom.aval, "shape", ())))
