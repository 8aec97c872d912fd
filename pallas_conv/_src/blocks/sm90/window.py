"""Copies as Hopper does, by making TMA descriptors of a window's blocks."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.loops import Index, divide, where
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.blocks.window import MAX_RANK, Copies, Window
from pallas_conv._src.spec.problem import ALIGNMENT
from pallas_conv._src.util.integers import cdiv, round_up


class _Tma(Copies):
    capability = "9.0"

    def check(self, window: Window) -> None:
        box = window.box
        if max(window.step) > 1 and 1 not in box.block:
            raise ValueError(f"step needs a block with an axis of length 1; got {box.block}")
        axes = 1 + sum(size > 1 for size in box.block[:-1]) + (1 in box.block[:-1])
        if max(*box.block[:-1], box.part_width, 1) > tma.MAX_EXTENT or axes > MAX_RANK:
            raise ValueError(
                f"spec's block may be up to {tma.MAX_EXTENT} long along {MAX_RANK} axes, where"
                f" all axes of length 1 count as one; got {box.block}"
            )
        for view in tensor_maps(window):
            view.check(box.dtype.itemsize)

    def barriers(self, loads: int, count: int) -> Any:
        return plgpu.Barrier(num_arrivals=loads, num_barriers=count)

    def load(
        self, window: Window, starts: Sequence[Index], tile: Tile, barriers: Any, barrier: Index
    ) -> None:
        _copy(window, starts, tile, (barriers, barrier))

    def store(self, window: Window, starts: Sequence[Index], tile: Tile) -> None:
        # A negative coordinate would trap, so a block in the padding goes past the end instead.
        axes = zip(starts, window.low, window.shape, strict=True)
        starts = [where(start < 0, size, start) if low > 0 else start for start, low, size in axes]
        _copy(window, starts, tile, None)

    def wait_for_loads(self, barriers: Any, barrier: Index) -> None:
        plgpu.barrier_wait(barriers.at[barrier])

    def wait_for_stores(self) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def sync(self) -> None:
        plgpu.commit_smem()


TMA = _Tma()


class TmaWindow(Window):
    """A window cuts an array in global memory into blocks, by a `BlockSpec`.

    A load gives zeros wherever its block lies outside the array, and a store leaves that part out.
    But a stored block may not start in front of the array, along an axis where it is longer than 1.

    Args:
      array: an input, or the `jax.ShapeDtypeStruct` of an output. Its rows must be a multiple of
        16 bytes long.
      spec: the blocks. Along a `pl.Element(size, padding=(low, high))` axis they may overlap: the
        index counts elements of the array with `low` zeros in front (or `-low` elements cut off).
      step: for each axis, the distance between the elements of a block. It needs `pl.Element`.
      order: the order of the axes in shared memory. The last one stays last.
      swizzle: 32, 64 or 128 bytes for a tile that is used as a `Matrix`.
      shape: a shape that the array is broadcast to as it is read, along any axis but the last.
    """

    def __init__(
        self,
        array: jax.Array | jax.ShapeDtypeStruct,
        spec: pl.BlockSpec,
        *,
        step: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
        swizzle: int | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(TMA, array, spec, step=step, order=order, swizzle=swizzle, shape=shape)


def tensor_maps(window: Window) -> list[tma.TensorMap]:
    """Returns a window's descriptors. Only a block's place depends on its index, so one has all."""
    return [view for _, view, _ in _descriptors(window, [-low for low in window.low])]


def has_small_irregular_descriptor(resources: Any) -> bool:
    """Says whether these resources have a descriptor that Blackwell's driver encodes wrongly."""
    leaves = jax.tree.leaves(resources, is_leaf=lambda node: isinstance(node, Window))
    return any(
        view.is_small_and_irregular(window.box.dtype.itemsize)
        for window in leaves
        if isinstance(window, Window) and window.copies is TMA
        for each in window.on_arrays
        for view in tensor_maps(each)
    )


def _copy(
    window: Window, starts: Sequence[Index], tile: Tile, barrier: tuple[Any, Index] | None
) -> None:
    slot = tile.slot
    # The slot's box may have more room than the window's.
    parts = slot.box.parts, slot.box.part_size, window.part_pitch
    for applies, view, place in _descriptors(window, starts):

        @pl.when(applies)
        def _() -> None:
            tma.copy(window.ref, view, place, slot.ref, slot.offset, parts, barrier)


def _descriptors(
    window: Window, starts: Sequence[Index]
) -> Iterator[tuple[Any, tma.TensorMap, Sequence[Index]]]:
    """Yields each descriptor that a block may need, whether it does, and where it lies in it."""
    # TMA has five axes. Those along which the box is one element deep share one of them, and
    # so does the phase of each step: which of the array's subsamplings the box lies in.
    box = window.box
    flat: list[_Coordinate] = []
    deep: list[list[tuple[Any, _Coordinate]]] = []
    for axis in box.order:
        size, step, stride = window.shape[axis], window.step[axis], window.strides[axis]
        if box.block[axis] == 1:
            flat.append(_Coordinate(starts[axis], size, stride))
            continue
        lead = cdiv(window.low[axis], step)
        start, phase = divide(starts[axis] + lead * step, step)
        if step > 1:
            flat.append(_Coordinate(phase, min(step, size), stride))
        # The first phases may be one element longer, which takes another descriptor.
        length, longer = divmod(size, step)
        lengths: list[tuple[Any, int]] = [(True, max(length, 1))]
        if longer:
            lengths = [(phase < longer, length + 1), (phase >= longer, max(length, 1))]
        pitch = min(step, size) * stride  # a step beyond the array is never taken
        along = functools.partial(_Coordinate, start - lead, stride=pitch, box=box.block[axis])
        deep.append([(case, along(extent=extent)) for case, extent in lengths])

    for choice in itertools.product(*deep):
        cases, axes = zip(*choice, strict=True)
        yield functools.reduce(operator.and_, cases), *_descriptor(window, flat, axes)


class _Coordinate(NamedTuple):
    """This says where a box lies along one axis of a strided view."""

    start: Index
    extent: int
    stride: int
    box: int = 1


def _descriptor(
    window: Window, flat: Sequence[_Coordinate], deep: Sequence[_Coordinate]
) -> tuple[tma.TensorMap, Sequence[Index]]:
    """Merges the `flat` axes. A box outside any of them is moved off the end of the last axis."""
    *axes, last = deep
    inside: Any = True
    for axis in flat:
        inside &= (axis.start >= 0) & (axis.start < axis.extent)
    start = where(inside, last.start, round_up(last.extent, ALIGNMENT))
    axes.append(_Coordinate(start, last.extent, 1, window.box.part_width))
    if moving := [axis for axis in flat if axis.extent > 1 and axis.stride]:
        unit = math.gcd(*(axis.stride for axis in moving))
        # Outside, any value will do. A scalar may wrap around, but a Python int must fit int32.
        starts: Any = (a.start % a.extent if isinstance(a.start, int) else a.start for a in moving)
        start = sum(i * (axis.stride // unit) for i, axis in zip(starts, moving, strict=True))
        extent = 1 + sum((axis.extent - 1) * (axis.stride // unit) for axis in moving)
        axes.insert(0, _Coordinate(start, extent, unit))
    starts, extents, strides, sizes = zip(*axes, strict=True)
    view = tma.TensorMap(extents, strides, sizes, window.box.swizzle, window.to_tf32, window.offset)
    return view, starts
