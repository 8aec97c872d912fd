"""Recognises padding with an array's own pixels, which `jnp.pad` writes as slices and joins.

Indices are held as runs, so the work does not grow with an axis's length.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.spec.problem import PaddingMode

_MODES = (PaddingMode.CIRCULAR, PaddingMode.REFLECT, PaddingMode.EDGE)
_MAX_DEPTH = 32  # equations. A longer chain is no pad
_MAX_RUNS = 32  # along an axis


class Pad(NamedTuple):
    source: Any  # an atom
    edges: list[tuple[int, int]]
    mode: PaddingMode


class _Run(NamedTuple):
    """Indices that go up by one, go down by one, or repeat."""

    first: int
    step: int
    length: int

    def at(self, position: int) -> int:
        return self.first + position * self.step

    def flipped(self) -> "_Run":
        return _Run(self.at(self.length - 1), -self.step, self.length)


type _Indices = tuple[_Run, ...]


class _Selection(NamedTuple):
    """A value that is `source[np.ix_(*indices)]`."""

    source: Any
    indices: tuple[_Indices, ...]

    def along(self, axis: int, indices: _Indices) -> "_Selection":
        return _Selection(self.source, (*self.indices[:axis], indices, *self.indices[axis + 1 :]))


def find(flat: Program, var: Any) -> Pad | None:
    """Returns what this value is a padding of, if it is one."""
    if not _is_static(var):
        return None
    selection = _Tracker(flat).selection(var, _MAX_DEPTH)
    if selection.source is var or 0 in selection.source.aval.shape:
        return None
    for mode in _MODES:
        axes = zip(selection.indices, selection.source.aval.shape, strict=True)
        edges = [pair for indices, size in axes if (pair := _edges(indices, size, mode))]
        if len(edges) == len(selection.indices) and any(map(any, edges)):
            return Pad(selection.source, edges, mode)
    return None


def _edges(indices: _Indices, size: int, mode: PaddingMode) -> tuple[int, int] | None:
    added = sum(run.length for run in indices) - size
    for low in _positions_of_zero(indices):
        # A mode's indices also go by at most one at a time, so three of a run's decide it.
        is_match = all(
            run.at(i) == _source_index(start + i - low, size, mode)
            for start, run in _with_starts(indices)
            for i in (0, min(1, run.length - 1), run.length - 1)
        )
        if is_match and low <= added:
            return low, added - low
    return None


def _positions_of_zero(indices: _Indices) -> Iterator[int]:
    """Yields those at which the unpadded array could begin."""
    for start, run in _with_starts(indices):
        if run.first == 0:
            yield start
        if run.at(run.length - 1) == 0:
            yield start + run.length - 1


def _source_index(position: int, size: int, mode: PaddingMode) -> int:
    if mode == PaddingMode.CIRCULAR:
        return position % size
    if mode == PaddingMode.EDGE or size == 1:
        return min(max(position, 0), size - 1)
    position %= 2 * (size - 1)
    return min(position, 2 * (size - 1) - position)


def _with_starts(indices: _Indices) -> Iterator[tuple[int, _Run]]:
    starts = itertools.accumulate((run.length for run in indices), initial=0)
    return zip(starts, indices, strict=False)


def _sliced(indices: _Indices, first: int, stop: int) -> _Indices:
    runs = []
    for start, run in _with_starts(indices):
        begin, end = max(first - start, 0), min(stop - start, run.length)
        if begin < end:
            runs.append(_Run(run.at(begin), run.step, end - begin))
    return tuple(runs)


class _Tracker:
    def __init__(self, flat: Program) -> None:
        self._flat = flat
        self._known: dict[int, _Selection] = {}

    def selection(self, atom: Any, depth: int) -> _Selection:
        if id(atom) not in self._known:
            eqn = self._flat.producer(atom) if depth else None
            found = self._follow(eqn, depth - 1) if eqn else None
            whole = tuple((_Run(0, 1, size),) if size else () for size in atom.aval.shape)
            self._known[id(atom)] = found or _Selection(atom, whole)
        return self._known[id(atom)]

    def _follow(self, eqn: Any, depth: int) -> _Selection | None:
        params = eqn.params
        if not all(_is_static(atom) for atom in eqn.invars):
            return None
        match eqn.primitive.name:
            case "slice" if set(params["strides"] or ()) <= {1}:
                source, indices = self.selection(eqn.invars[0], depth)
                starts, stops = map(int, params["start_indices"]), map(int, params["limit_indices"])
                return _Selection(source, tuple(map(_sliced, indices, starts, stops)))
            case "rev":
                found = self.selection(eqn.invars[0], depth)
                for axis in params["dimensions"]:
                    runs = reversed(found.indices[axis])
                    found = found.along(axis, tuple(run.flipped() for run in runs))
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
            if part.along(axis, parts[0].indices[axis]).indices != parts[0].indices:
                return None
        runs = tuple(run for part in parts for run in part.indices[axis])
        return parts[0].along(axis, runs) if len(runs) <= _MAX_RUNS else None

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
            if (
                count
                and (before, spread.params["shape"], result) == shapes
                and axis + 1 not in kept
            ):
                found = self.selection(spread.invars[0], depth)
                [only] = found.indices[axis]
                return found.along(axis, (_Run(only.first, 0, count) if count > 1 else only,))
        return None


def _is_static(atom: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, getattr(atom.aval, "shape", ())))
