"""Runs a whole kernel body as a pipeline, in which each step starts a later one's loads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.joins import sources
from pallas_conv._src.blocks.launch import Resource
from pallas_conv._src.blocks.loops import Index, divide, nested, repeat, unravel
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import Buffer, Stages, Tile
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC, load_share
from pallas_conv._src.blocks.sm80.pieces import Share
from pallas_conv._src.blocks.window import Window, origin

type TileIndex = tuple[Index, ...]


class Ring(Resource):
    """A ring has stages in shared memory. Positions count them, and each is one group of loads."""

    parts = ("_buffers", "_arrived")

    def __init__(self, stages: Stages) -> None:
        self.slots = stages.count
        self._buffers = [Buffer(box, stages.count) for box in stages.boxes]
        self._arrived = CP_ASYNC.barriers(len(stages.boxes), stages.count)

    def stage(self, position: Index) -> tuple[list[Tile], Any, Index]:
        """Returns a stage's tiles, the ring's barriers, and the index of its own."""
        _, slot = divide(position, self.slots)
        return [buffer[slot] for buffer in self._buffers], self._arrived, slot

    def wait(self, position: Index, later_groups: int) -> list[Tile]:
        tiles, barriers, slot = self.stage(position)
        CP_ASYNC.wait_for_loads(barriers, slot, later_groups)
        return tiles


@dataclasses.dataclass
class Refill:
    """A refill loads a block of each window, into a stage that every thread has left."""

    ring: Ring
    position: Index
    windows: Sequence[Window]
    locate: Callable[[], Sequence[Any]]  # gives the block's index
    wanted: jax.Array

    def start(self) -> None:
        @pl.when(self.wanted)
        def _() -> None:
            index, (tiles, barriers, slot) = self.locate(), self.ring.stage(self.position)
            for window, tile in zip(self.windows, tiles, strict=True):
                window.load(index, tile, barriers, slot)

    def start_share(self, share: Share) -> None:
        """Each share in turn takes the place of `start`, on the GPU."""
        for window, starts, tile, wanted in self._copies:
            load_share(window, starts, tile, share, wanted)

    @functools.cached_property
    def _copies(self) -> list[tuple[Window, list[Index], Tile, jax.Array]]:
        index, (tiles, _, _) = self.locate(), self.ring.stage(self.position)
        return [
            (source, origin(source, index), tile, self.wanted & holds_block)
            for window, tile in zip(self.windows, tiles, strict=True)
            for source, holds_block in sources(window, index)
        ]


def pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    step: Callable[[TileIndex, list[Tile], Any], Any],
    **options: Any,
) -> None:
    """Does what Hopper's `pipeline` does, with one consumer that is its own producer."""

    def refill_first(index: TileIndex, tiles: list[Tile], carry: Any, refill: Refill | None) -> Any:
        if refill:
            refill.start()
        return step(index, tiles, carry)

    refilling_pipeline(ring, windows, step=refill_first, **options)


def refilling_pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: Sequence[int],
    begin: Callable[[TileIndex, Index], Any],
    step: Callable[[TileIndex, list[Tile], Any, Refill | None], Any],
    finish: Callable[[TileIndex, Index, Any], None],
    consecutive: bool = False,
    locate: Callable[[TileIndex], Sequence[Any]] = lambda index: index,
) -> None:
    """Runs a `pipeline` whose `step` must start the refill, if the ring has room for one.

    The index maps of `windows` take what `locate` makes of an index.
    """
    schedule, length = Schedule(tuple(grid), consecutive), math.prod(steps)
    ahead = ring.slots - 1

    def refill(position: Index) -> Refill:
        def block() -> Sequence[Any]:
            number, count = divide(position, length)
            return locate((*schedule[number], *unravel(count, steps)))

        return Refill(ring, position, windows, block, position < schedule.count * length)

    def fetch(position: Index) -> None:
        refill(position).start()
        CP_ASYNC.end_group()  # even an empty one, so that each wait counts alike

    def work_tile(number: Index) -> None:
        def advance(loop: Sequence[Index], carry: Any) -> Any:
            [count] = loop
            position, step_index = number * length + count, (*index, *unravel(count, steps))
            if not ahead:  # only other CTAs can then hide the load
                CP_ASYNC.sync()
                fetch(position)
                return step(step_index, ring.wait(position, later_groups=0), carry, None)
            # After this barrier all threads have left the previous stage, so it can be refilled.
            tiles = ring.wait(position, later_groups=ahead - 1)
            carry = step(step_index, tiles, carry, refill(position + ahead))
            CP_ASYNC.end_group()
            return carry

        index = schedule[number]
        finish(index, 0, nested([length], advance, begin(index, 0)))

    if ahead:
        repeat(ahead, fetch)
    repeat(schedule.count, work_tile)
    CP_ASYNC.wait_for_stores()
