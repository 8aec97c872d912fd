"""Describes an array that is never made: ranges of other arrays' channels, side by side."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Part:
    """This is channels `start` to `stop` of an array that has so many `channels`."""

    channels: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


type Parts = tuple[Part, ...]  # none for an ordinary array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Joined:
    arrays: tuple[Any, ...]
    parts: Parts = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.arrays[0].shape[:-1], sum(part.size for part in self.parts))

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    def reshape(self, shape: Sequence[int]) -> Self:
        """Reshapes the parts, whose channels must stay as they are."""
        assert shape[-1] in (-1, self.shape[-1])
        arrays = tuple(array.reshape(*shape[:-1], array.shape[-1]) for array in self.arrays)
        return dataclasses.replace(self, arrays=arrays)


type Source = jax.Array | Joined


def whole(source: Source) -> jax.Array:
    """Makes the array."""
    if not isinstance(source, Joined):
        return source
    pairs = zip(source.arrays, source.parts, strict=True)
    return jnp.concatenate([array[..., part.start : part.stop] for array, part in pairs], -1)


JOINS = ("concatenate", "slice", "split")  # the primitives that `ranges` reads


def ranges(eqn: Any, output: int) -> list[tuple[int, Part]] | None:
    """Lists each input's number and what an output takes of it, if channels are joined or cut."""
    name, params = eqn.primitive.name, eqn.params
    if name not in JOINS:
        return None
    *pixels, channels = eqn.invars[0].aval.shape
    *own_pixels, size = eqn.outvars[output].aval.shape
    if own_pixels != pixels or not all(isinstance(n, int) for n in (*pixels, channels, size)):
        return None
    if name == "concatenate":
        sizes = [atom.aval.shape[-1] for atom in eqn.invars]
        along_channels = params["dimension"] == len(pixels)
        return [(i, Part(n, 0, n)) for i, n in enumerate(sizes)] if along_channels else None
    if name == "split":
        start = int(sum(params["sizes"][:output])) if params["axis"] == len(pixels) else 0
    elif params["strides"] is None or set(params["strides"]) == {1}:
        start = int(params["start_indices"][-1])
    else:
        return None
    return [(0, Part(channels, start, start + size))]


def seams(parts: Parts) -> list[int]:
    """Returns the channels at which one part ends and the next begins."""
    return list(itertools.accumulate(part.size for part in parts[:-1]))


def take(arrays: Iterator[Any], parts: Parts) -> Any:
    """Returns the next source from a flat list of arrays."""
    return Joined(tuple(next(arrays) for _ in parts), parts) if parts else next(arrays)


def stand_in(shape: tuple[int, ...], dtype: np.dtype, parts: Parts) -> Any:
    """Returns a source that has only types."""
    shapes = [(*shape[:-1], part.channels) for part in parts] or [shape]
    return take((jax.ShapeDtypeStruct(each, dtype) for each in shapes), parts)
