"""A whole kernel body: a multi-stage pipeline, in which each step starts a later one's loads."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import Resource
from pallas_conv._src.blocks.loops import Index, divide, nested, repeat, unravel
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import Buffer, Stages, Tile
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC
from pallas_conv._src.blocks.window import Window

type TileIndex = tuple[Index, ...]


class Ring(Resource):
    """Stages in shared memory. Positions count them from zero, and each is one group of loads."""

    parts = ("_buffers", "_arrived")

    def __init__(self, stages: Stages) -> None:
        self.slots = stages.count
        self._buffers = [Buffer(box, stages.count) for box in stages.boxes]
        self._arrived = CP_ASYNC.barriers(len(stages.boxes), stages.count)

    def fill(self, position: Index, windows: Sequence[Window], index: Sequence[Any]) -> None:
        """Starts to load block `index` of each window. Every thread must be done with the stage."""
        _, slot = divide(position, self.slots)
        for window, buffer in zip(windows, self._buffers, strict=True):
            window.load(index, buffer[slot], self._arrived, slot)

    def wait(self, position: Index, later_groups: int) -> list[Tile]:
        _, slot = divide(position, self.slots)
        CP_ASYNC.wait_for_loads(self._arrived, slot, later_groups)
        return [buffer[slot] for buffer in self._buffers]


def pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: Sequence[int],
    begin: Callable[[TileIndex, Index], Any],
    step: Callable[[TileIndex, list[Tile], Any], Any],
    finish: Callable[[TileIndex, Index, Any], None],
    consecutive: bool = False,
    locate: Callable[[TileIndex], Sequence[Any]] = lambda index: index,
) -> None:
    """Like Hopper's `pipeline`, with one consumer that is its own producer.

    The index maps of `windows` take what `locate` makes of an index.
    """
    schedule, length = Schedule(tuple(grid), consecutive), math.prod(steps)
    ahead = ring.slots - 1

    def fetch(position: Index) -> None:
        @pl.when(position < schedule.count * length)
        def _() -> None:
            number, count = divide(position, length)
            ring.fill(position, windows, locate((*schedule[number], *unravel(count, steps))))

        CP_ASYNC.end_group()  # even an empty one, so that each wait counts alike

    def next_stage(position: Index) -> list[Tile]:
        if not ahead:  # only other CTAs can then hide the load
            CP_ASYNC.sync()
            fetch(position)
            return ring.wait(position, later_groups=0)
        # After this barrier all threads have left the previous stage, so it can be refilled.
        tiles = ring.wait(position, later_groups=ahead - 1)
        fetch(position + ahead)
        return tiles

    def work_tile(number: Index) -> None:
        def advance(loop: Sequence[Index], carry: Any) -> Any:
            [count] = loop
            tiles = next_stage(number * length + count)
            return step((*index, *unravel(count, steps)), tiles, carry)

        index = schedule[number]
        finish(index, 0, nested([length], advance, begin(index, 0)))

    if ahead:
        repeat(ahead, fetch)
    repeat(schedule.count, work_tile)
    CP_ASYNC.wait_for_stores()
