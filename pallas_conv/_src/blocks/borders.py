"""Fills in a window's `padding`, and what lies across a seam, once a load has left zeros there.

Along each axis, a box has a slab of padding at either end, or none. So it has beyond the seams of a
joined array. The threads share out a slab's pieces of 16 bytes, and copy each from the pixel that
belongs there. They start all the copies before they wait for any. The corners lie in two slabs, and
are written twice.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_conv._src.blocks import joins, threads
from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index, ceil_divide, divide, repeat, unravel
from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.blocks.shared import Box, Tile
from pallas_conv._src.blocks.threads import Unsigned, per_thread, ptx, thread_position
from pallas_conv._src.blocks.window import Window, origin, positions_before
from pallas_conv._src.jax_compat.private import gpu_lowering, state
from pallas_conv._src.spec.problem import channel_multiple

_COPY = "@$1 cp.async.cg.shared.global [$0], [$2], 16;"
_ROUND = (
    "{ .reg .b32 a, b, c, d; @$1 ld.shared.v4.b32 {a, b, c, d}, [$0];"
    " cvt.rn.tf32.f32 a, a; cvt.rn.tf32.f32 b, b; cvt.rn.tf32.f32 c, c; cvt.rn.tf32.f32 d, d;"
    " @$1 st.shared.v4.b32 [$0], {a, b, c, d}; }"
)


class _Slab(NamedTuple):
    """It has the positions along `axis` that lie under `low`, and `high` more from `end` on."""

    axis: int
    low: Index
    end: Index
    high: Index


class _Pieces(NamedTuple):
    """Each thread has one piece, unless it is not `wanted`."""

    row: Index  # of the box, like the next
    column: Index
    source: Sequence[Index]  # its coordinates in the array
    wanted: bool | jax.Array


type _Work = Callable[[Window, Tile, _Pieces], None]


@dataclasses.dataclass
class Border:
    """A border is what loads leave out of block `index`, of windows that have the same pixels."""

    windows: Sequence[Window]
    index: Sequence[Any]
    tiles: Sequence[Tile]

    def __post_init__(self) -> None:
        padding = _padding_slabs(self.windows[0], self.index)
        seams = [_seam_slabs(window, self.index) for window in self.windows]
        self._slabs = [padding + own for own in seams]
        self._exists = sum(slab.low + slab.high for slab in itertools.chain(padding, *seams)) > 0

    def fill(self) -> None:
        self.start()
        self.finish()

    def start(self) -> None:
        """Starts the copies. The loads of the tiles must have arrived."""
        if any(self._slabs):
            pl.when(self._exists)(lambda: self._for_each(self.windows, _copy))

    def finish(self) -> None:
        """Waits until every thread of the warpgroup can read the border."""
        if not any(self._slabs):
            return

        @pl.when(self._exists)
        def _() -> None:
            if not interpreting():  # whose copies are done at once, from an array that is rounded
                plgpu.inline_mgpu()(_wait_for_copies)()
                self._for_each([each for each in self.windows if each.to_tf32], _round)
            self.windows[0].copies.sync()

    def _for_each(self, windows: Sequence[Window], work: _Work) -> None:
        for window, tile, slabs in zip(self.windows, self.tiles, self._slabs, strict=True):
            for slab in slabs if window in windows else ():
                _walk(window, self.index, tile, slab, work)


def _padding_slabs(window: Window, index: Sequence[Any]) -> list[_Slab]:
    slabs = []
    for axis, padding in window.padding.items():
        if window.box.block[axis] > 1:  # or the load itself went to the right pixel
            starts = origin(window, index)
            edges = 0, padding.size, padding.size + max(padding.high, 0)
            low, end, last = (positions_before(window, starts, axis, n) for n in edges)
            slabs.append(_Slab(axis, low, end, last - end))
    return slabs


def _seam_slabs(window: Window, index: Sequence[Any]) -> list[_Slab]:
    """Returns what lies beyond the seams on either side of the part that a block is loaded from."""
    if not (isinstance(window, joins.JoinedWindow) and window.crosses_seams):
        return []
    before = functools.partial(positions_before, window, origin(window, index), window.axis)
    last = before(window.shape[window.axis])
    low: Index = 0
    end = last
    for seam, is_passed in zip(window.seams, window.seams_passed(index), strict=True):
        low = jnp.where(is_passed, before(seam), low)
        end = jnp.where(is_passed, end, jnp.minimum(end, before(seam)))
    return [_Slab(window.axis, low, end, last - end)]


def _walk(window: Window, index: Sequence[Any], tile: Tile, slab: _Slab, work: _Work) -> None:
    """Gives `work` all the pieces of a slab, one for each thread at a time."""
    box, starts, lanes = window.box, origin(window, index), channel_multiple(window.box.dtype)
    layer = [*box.block[:-1], box.block[-1] // lanes]  # the pieces at one position along the axis
    layer[slab.axis] = 1
    count = (slab.low + slab.high) * math.prod(layer)

    def visit(turn: Index) -> None:
        [thread] = thread_position([THREADS])
        number = turn * THREADS + thread
        depth, within = divide(number, math.prod(layer))
        position = list(unravel(within, layer))
        position[slab.axis] = depth + jnp.int32(depth >= slab.low) * (slab.end - slab.low)
        position[-1] *= lanes

        source, tests = [], [number < count]
        for axis, (start, step) in enumerate(zip(starts, window.step, strict=True)):
            coordinate, size = start + position[axis] * step, window.shape[axis]
            if padding := window.padding.get(axis):
                size += max(padding.high, 0)
            elif window.low[axis] > 0:  # zeros stay
                tests.append(coordinate >= 0)
            tests.append(coordinate < size)
            source.append(padding.source(coordinate) if padding else coordinate)
        row: Index = 0
        for axis in box.order[:-1]:
            row = row * box.block[axis] + position[axis]
        wanted = functools.reduce(operator.and_, tests)
        for part, element, lies_there in joins.locate(window, source):
            work(part, tile, _Pieces(row, position[-1], element, wanted & lies_there))

    repeat(ceil_divide(count, THREADS), visit)


def _copy(window: Window, tile: Tile, pieces: _Pieces) -> None:
    if not interpreting():
        _emit(_COPY, window, tile, pieces)
        return
    box, lanes = tile.slot.box, jnp.arange(channel_multiple(tile.dtype))
    # The interpreter's array has its zeros in front.
    axes = zip(pieces.source, window.low, strict=True)
    *pixel, channel = (per_thread(each + max(low, 0)).T for each, low in axes)
    values = window.ref[...].at[*pixel, channel + lanes].get(mode="fill")
    rows = jnp.where(pieces.wanted, pieces.row, box.rows).T
    columns = per_thread(pieces.column).T + lanes
    filled = tile.slot.get().reshape(box.rows, -1).at[rows, columns].set(values, mode="drop")
    tile.slot.set(filled.reshape(box.shape))


def _round(window: Window, tile: Tile, pieces: _Pieces) -> None:
    """Rounds the pieces that this thread has copied, as TMA has rounded the rest of the box."""
    _emit(_ROUND, window, tile, pieces)


def _wait_for_copies(_: Any) -> None:
    ptx("cp.async.wait_all;")


def _emit(text: str, window: Window, tile: Tile, pieces: _Pieces) -> None:
    """Runs PTX on each piece's address in shared memory, its `wanted`, and its source's address."""
    slot = tile.slot
    source = sum(map(operator.mul, pieces.source, window.strides), window.offset)
    numbers = map(per_thread, (slot.offset, pieces.row, pieces.column, source))
    _emit_p.bind(window.ref, slot.ref, pieces.wanted, *numbers, text=text, box=slot.box)


# `inline_mgpu` counts as a write, which an input does not allow.
_emit_p = Primitive("border_pieces")
_emit_p.multiple_results = True


@_emit_p.def_effectful_abstract_eval
def _emit_effects(*_: Any, **__: Any) -> tuple[tuple[()], set[Any]]:
    return (), {state.ReadEffect(0), state.WriteEffect(1)}


@gpu_lowering.register_lowering_rule(_emit_p, plgpu.LoweringSemantics.Lane)
def _lower_emit(
    ctx: Any, array: ir.Value, shared: ir.Value, *tiles: Any, text: str, box: Box
) -> tuple[()]:
    wanted, slot, row, column, source = (
        Unsigned(vector.extract(tile.registers.item(), [], [0])) for tile in tiles
    )
    size = box.dtype.itemsize
    target = threads.address(shared) + (slot + box.offset(row, column)) * size
    source_address = threads.address(array) + source.widened() * size
    ptx(text, threads.swizzled(target, 0, box.swizzle), wanted, source_address)
    return ()
