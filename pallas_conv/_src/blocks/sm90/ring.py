"""A ring of shared-memory slots, through which tiles are fetched ahead of their use."""

from collections.abc import Sequence
from typing import Any, ClassVar

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import Resource
from pallas_conv._src.blocks.loops import Index, divide, minimum, repeat
from pallas_conv._src.blocks.shared import Box, Buffer, Tile
from pallas_conv._src.blocks.sm90.window import Window

MAX_BARRIERS = 32  # in one of Pallas's arrays of barriers


class Ring(Resource):
    """`slots` stages, each with a tile for every one of `boxes`. A producer fills them in order.

    Positions count the stages of one block from zero. Each is for one of `readers` consumers, or,
    with `together`, for all of them.
    """

    parts: ClassVar[tuple[str, ...]] = ("_buffers", "_full", "_free")

    def __init__(self, *boxes: Box, slots: int, readers: int = 1, together: bool = False) -> None:
        # A thread must see every phase of a barrier, so consumers that take turns have their own.
        barriers = slots if together else slots * readers
        if not 0 < barriers <= MAX_BARRIERS:
            raise ValueError(
                f"slots × readers must be 1 to {MAX_BARRIERS}; got {slots} × {readers}"
            )
        self.slots, self.readers, self.together = slots, readers, together
        self._reader_pitch = 0 if together else slots
        self._buffers = [Buffer(box, slots) for box in boxes]
        self._full: Any = plgpu.Barrier(num_arrivals=len(boxes), num_barriers=barriers)
        self._free: Any = plgpu.Barrier(num_arrivals=readers if together else 1, num_barriers=slots)

    def fill(
        self, position: Index, windows: Sequence[Window], index: Sequence[Any], reader: Index = 0
    ) -> None:
        """Waits until the stage is free, and starts to load block `index` of each window."""
        for window, tile in zip(windows, self.reserve(position), strict=True):
            window.load(index, tile, self._full, self._barrier(position, reader))

    def reserve(self, position: Index) -> list[Tile]:
        """Waits until the stage is free, and gives its tiles, to be written and then published."""
        slot = self._slot(position)
        pl.when(position >= self.slots)(lambda: plgpu.barrier_wait(self._free.at[slot]))
        return [buffer[slot] for buffer in self._buffers]

    def publish(self, position: Index, reader: Index = 0) -> None:
        plgpu.commit_smem()
        for _ in self._buffers:
            plgpu.barrier_arrive(self._full.at[self._barrier(position, reader)])

    def wait(self, position: Index, reader: Index = 0) -> list[Tile]:
        """Waits for the stage to arrive, and gives its tiles."""
        plgpu.barrier_wait(self._full.at[self._barrier(position, reader)])
        return [buffer[self._slot(position)] for buffer in self._buffers]

    def release(self, position: Index) -> None:
        """Hands the stage back. Reads into registers need a `plgpu.commit_smem()` first."""
        plgpu.barrier_arrive(self._free.at[self._slot(position)])

    def drain(self, positions: Index) -> None:
        """The producer's last call: waits until all `positions` stages have been handed back."""
        repeat(minimum(positions, self.slots), lambda slot: plgpu.barrier_wait(self._free.at[slot]))

    def _slot(self, position: Index) -> Index:
        return divide(position, self.slots)[1]

    def _barrier(self, position: Index, reader: Index) -> Index:
        return reader * self._reader_pitch + self._slot(position)


class RelayRing(Ring):
    """A ring whose stages a converter works on, between their arrival and their reader.

    One window fills a stage's first tile. The converter may rewrite that, and writes the others.
    """

    parts = (*Ring.parts, "_loaded")

    def __init__(self, *boxes: Box, slots: int, readers: int) -> None:
        super().__init__(*boxes, slots=slots, readers=readers)
        self._loaded: Any = plgpu.Barrier(num_barriers=slots)

    def fill(
        self, position: Index, windows: Sequence[Window], index: Sequence[Any], reader: Index = 0
    ) -> None:
        windows[0].load(index, self.reserve(position)[0], self._loaded, self._slot(position))

    def intercept(self, position: Index) -> list[Tile]:
        """Waits for the stage to arrive, and gives its tiles, to be converted and published."""
        slot = self._slot(position)
        plgpu.barrier_wait(self._loaded.at[slot])
        return [buffer[slot] for buffer in self._buffers]
