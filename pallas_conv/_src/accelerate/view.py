"""A value whose transposes, broadcasts and unit axes are put off until something needs them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax import lax

# For each axis of an array, the axis of the value that it runs along. Without one, its size is 1.
type Axes = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A value of `shape`, held in `array`. It repeats along any axis that `axes` leaves out."""

    array: Any
    axes: Axes
    shape: tuple[int, ...]
    leads: bool = False  # it comes from a convolution, so what reads it should keep its layout
    unpadded: tuple[Any, Sequence[tuple[int, int]]] | None = None  # `array` is this plus zeros
    context: Any = None  # of the equation that made `array`
    _arranged: dict[Axes, Any] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(cls, array: Any, axes: Sequence[int | None] | None = None, **fields: Any) -> Self:
        """A value with all the axes that `axes` names. By default it is the array itself."""
        sizes = _shape(array)
        axes = range(len(sizes)) if axes is None else axes
        named = {axis: size for axis, size in zip(axes, sizes, strict=True) if axis is not None}
        shape = fields.pop("shape", None) or tuple(named[axis] for axis in sorted(named))
        long = tuple(None if size == 1 else axis for axis, size in zip(axes, sizes, strict=True))
        return cls(array, long, shape, **fields)

    @property
    def is_whole(self) -> bool:
        """Whether the array holds every element."""
        return all(size == 1 or axis in self.axes for axis, size in enumerate(self.shape))

    @property
    def is_plain(self) -> bool:
        """Whether the array is the value."""
        return self.axes == tuple(None if size == 1 else i for i, size in enumerate(self.shape))

    @property
    def order(self) -> tuple[int, ...]:
        """Every axis of the value, in the order in which the array has them."""
        spare = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        order = [spare.pop() if a is None and spare else a for a in reversed(self.axes)]
        return (*spare, *(axis for axis in reversed(order) if axis is not None))

    def moved(self, places: dict[int, int], shape: Sequence[int]) -> Self:
        """The same array as a value of another shape, given where each long axis goes."""
        axes = tuple(None if axis is None else places[axis] for axis in self.axes)
        return dataclasses.replace(self, axes=axes, shape=tuple(shape))

    def value(self) -> Any:
        return self.arranged(range(len(self.shape)))

    def arranged(self, axes: Sequence[int | None]) -> Any:
        """The value with its axes in this order. Only unit axes may be left out."""
        axes = tuple(None if axis is None or self.shape[axis] == 1 else axis for axis in axes)
        if axes == self.axes:
            return self.array
        if axes not in self._arranged:
            with self.context.manager if self.context else contextlib.nullcontext():
                self._arranged[axes] = self._arrange(axes)
        return self._arranged[axes]

    def _arrange(self, axes: Axes) -> Any:
        held = [axis for axis in axes if axis is not None and axis in self.axes]
        sources = iter(held)
        permutation = [
            i if axis is None else self.axes.index(next(sources))
            for i, axis in enumerate(self.axes)
        ]
        array = self.array
        if permutation != sorted(permutation):
            array = lax.transpose(array, permutation)
        shape = [1 if axis is None else self.shape[axis] for axis in axes]
        if self.is_whole:
            return lax.reshape(array, shape)
        array = lax.reshape(array, [self.shape[axis] for axis in held])
        return lax.broadcast_in_dim(array, shape, [axes.index(axis) for axis in held])


def _shape(array: Any) -> tuple[int, ...]:
    return getattr(jax.typeof(array), "shape", ())  # a token has none
