"""A value whose transposes, reshapes and repeats are put off until something needs them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import lax

from pallas_conv._src.accelerate import factors
from pallas_conv._src.accelerate.factors import Axes, Factor, Factors
from pallas_conv._src.jax_compat import mesh_types
from pallas_conv._src.spec.problem import PaddingMode

# What each axis of an array runs along: one whole axis of the value, or some factors.
type Layout = Iterable[int | Factors]
# Computes a `dx` anew, summed over runs of so many pixels along each spatial axis, if it can.
type Summed = Callable[[Sequence[int]], Any | None]


class Unpadded(NamedTuple):
    array: Any
    edges: Sequence[tuple[int, int]]
    mode: PaddingMode


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A value of `shape`, held in `array`. It repeats along any factor that `axes` leaves out."""

    array: Any
    axes: Axes
    shape: tuple[int, ...]
    leads: bool = False  # it has a convolution's layout, so what reads it should keep that
    unpadded: Unpadded | None = None  # what `array` is a padding of
    summed: Summed | None = None  # if `array` is a `dx` that nothing else reads
    before_cast: Any = None  # the floats that `array` was converted from
    context: Any = None  # of the equation that made `array`
    _arranged: dict[Axes, Any] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(cls, array: Any, order: Sequence[int] | None = None, **fields: Any) -> Self:
        """A value whose axes the array has in this order. By default it is the array itself."""
        sizes = getattr(jax.typeof(array), "shape", ())  # a token has none
        order = range(len(sizes)) if order is None else order
        shape = tuple(sizes[order.index(axis)] for axis in range(len(sizes)))
        return cls.laid_out(array, order, shape, **fields)

    @classmethod
    def laid_out(cls, array: Any, layout: Layout, shape: Sequence[int], **fields: Any) -> Self:
        return cls(array, _axes(layout, shape), tuple(shape), **fields)

    @property
    def is_whole(self) -> bool:
        """Whether the array holds every element."""
        return all(self._held(axis) == size for axis, size in enumerate(self.shape))

    @property
    def is_plain(self) -> bool:
        """Whether the array is the value."""
        return self.axes == _axes(range(len(self.shape)), self.shape)

    @property
    def is_intact(self) -> bool:
        """Whether each of the value's axes lies in one piece."""
        held = [factor.axis for factor in factors.flat(self.axes)]
        return len(held) == len(set(held))

    @property
    def repeats(self) -> tuple[int, ...]:
        """For each axis, how many times in a row each element comes, as after upsampling."""
        held = factors.flat(self.axes)
        strides = ([f.stride for f in held if f.axis == axis] for axis in range(len(self.shape)))
        return tuple(min(each, default=1) for each in strides)

    @property
    def is_upsampled(self) -> bool:
        """Whether the array holds every element but for the `repeats`, and there are some."""
        return max(self.repeats, default=1) > 1 and self.unrepeated(self.repeats).is_whole

    @property
    def order(self) -> tuple[int, ...]:
        """Every axis of the value, in the order in which the array has them."""
        places: list[int | None] = []
        for each in self.axes:
            places += [f.axis for f in each] if each else [None]
        spare = [axis for axis in range(len(self.shape)) if axis not in places]
        order = [spare.pop() if a is None and spare else a for a in reversed(places)]
        return (*spare, *dict.fromkeys(axis for axis in reversed(order) if axis is not None))

    def moved(self, places: Mapping[int, int], shape: Sequence[int]) -> Self:
        """The same array as a value of another shape, given where each long axis goes."""
        axes = tuple(tuple(f._replace(axis=places[f.axis]) for f in each) for each in self.axes)
        return dataclasses.replace(self, axes=axes, shape=tuple(shape))

    def transposed(self, order: Sequence[int]) -> Self:
        places = {int(axis): place for place, axis in enumerate(order)}
        return self.moved(places, [self.shape[axis] for axis in order])

    def with_unit_axes(self, shape: Sequence[int]) -> Self | None:
        """The value in this shape, if that only adds and drops axes of length 1."""
        if not factors.differ_by_unit_axes(self.shape, shape):
            return None
        before = [axis for axis, size in enumerate(self.shape) if size != 1]
        after = [axis for axis, size in enumerate(shape) if size != 1]
        return self.moved(dict(zip(before, after, strict=True)), shape)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """The value in any other shape, if the same array can hold it."""
        sizes = (*self.shape, *shape)
        if any(map(jax.export.is_symbolic_dim, sizes)) or 0 in sizes:
            return None
        if mesh_types.explicit_sharding(jax.typeof(self.array)):  # its factors would have none
            return None
        axes = factors.reshaped(self.axes, self.shape, shape)
        return None if axes is None else dataclasses.replace(self, axes=axes, shape=tuple(shape))

    def repeated(self, axis: int, count: int) -> Self:
        """The value with each element so many times in a row along an axis."""
        axes = tuple(
            tuple(f._replace(stride=f.stride * count) if f.axis == axis else f for f in each)
            for each in self.axes
        )
        shape = tuple(size * count if i == axis else size for i, size in enumerate(self.shape))
        return dataclasses.replace(self, axes=axes, shape=shape)

    def unrepeated(self, repeats: Sequence[int]) -> Self:
        """The smaller value that gives this one when its elements are repeated so many times."""
        axes = tuple(
            tuple(f._replace(stride=f.stride // repeats[f.axis]) for f in each)
            for each in self.axes
        )
        shape = tuple(size // count for size, count in zip(self.shape, repeats, strict=True))
        return dataclasses.replace(self, axes=axes, shape=shape)

    def filled(self) -> Self:
        """An upsampled value in an array that has the repeats too."""
        repeats = self.repeats

        def stretched(f: Factor) -> Factor:
            return Factor(f.axis, 1, f.end) if f.stride == repeats[f.axis] else f

        return self.held_as(tuple(map(stretched, each)) for each in self.axes)

    def held_as(self, layout: Layout) -> Self:
        axes = _axes(layout, self.shape)
        return type(self)(self.arranged(axes), axes, self.shape, self.leads, context=self.context)

    def uncast(self) -> Self:
        """The value before its conversion from other floats, or itself if it had none."""
        if self.before_cast is None:
            return self
        return type(self)(self.before_cast, self.axes, self.shape, context=self.context)

    def value(self) -> Any:
        return self.arranged(range(len(self.shape)))

    def arranged(self, layout: Layout) -> Any:
        """The value in this layout, which may leave out only factors along which it repeats."""
        axes = _axes(layout, self.shape)
        if axes == self.axes:
            return self.array
        if axes not in self._arranged:
            with self.context.manager if self.context else contextlib.nullcontext():
                self._arranged[axes] = self._arrange(axes)
        return self._arranged[axes]

    def operand_for(self, leader: "View") -> Any:
        """An array for elementwise work on the leader's. It is short where lax can broadcast."""
        if not self.shape:
            return self.value()
        if self.shape == leader.shape:
            return self.arranged(leader.axes)
        held = {factor.axis for factor in factors.flat(self.axes)}
        layout = [each if any(f.axis in held for f in each) else () for each in leader.axes]
        return dataclasses.replace(self, shape=leader.shape).arranged(layout)

    def _held(self, axis: int) -> int:
        return math.prod(f.size for f in factors.flat(self.axes) if f.axis == axis)

    def _arrange(self, axes: Axes) -> Any:
        cuts = factors.common_cuts(factors.flat((*self.axes, *axes)), self.shape)
        if cuts is None:
            return View.of(self.value()).arranged(axes)
        own, wanted = ([factors.cut(each, cuts) for each in side] for side in (self.axes, axes))
        held = factors.flat(own)
        array, order = self.array, [factor for factor in factors.flat(wanted) if factor in held]
        if order != held:
            split = factors.apart(own)
            sources = (split.index((factor,)) for factor in order)
            array = lax.reshape(array, factors.shape_of(split))
            array = lax.transpose(array, [next(sources) if f else i for i, f in enumerate(split)])

        # An axis that is held in part gets its repeats while the array is still small.
        used = [each for each in wanted if any(factor in held for factor in each)]
        if (fine := factors.flat(used)) != order:
            array = lax.reshape(array, factors.sizes(order))
            array = lax.broadcast_in_dim(array, factors.sizes(fine), list(map(fine.index, order)))
        if fine == factors.flat(wanted):
            return lax.reshape(array, factors.shape_of(wanted))
        array = lax.reshape(array, factors.shape_of(used))
        return lax.broadcast_in_dim(array, factors.shape_of(wanted), list(map(wanted.index, used)))


def _axes(layout: Layout, shape: Sequence[int]) -> Axes:
    return tuple(
        factors.joined(each) if isinstance(each, tuple) else factors.of_axis(each, shape)
        for each in layout
    )
