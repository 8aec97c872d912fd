"""Persistent loops over tiles, with one warpgroup that fetches and others that compute."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import CTA_AXIS, WARPGROUP_AXIS
from pallas_conv._src.blocks.loops import Index, divide, nested, repeat, unravel
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sm90.accumulators import Accumulator
from pallas_conv._src.blocks.sm90.gemm import Matrix
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import Window

_REGISTERS = 512  # for each thread of one warpgroup, were it alone on the multiprocessor
_PRODUCER_REGISTERS, _TRANSFORM_REGISTERS = 32, 48


@dataclasses.dataclass(frozen=True)
class Schedule:
    """This block's share of a grid of tiles. Tiles that are neighbours should run at one time.

    So with a block for each multiprocessor they are dealt out in turn. With many more blocks, which
    the GPU starts in order, each takes `consecutive` ones.
    """

    grid: tuple[int, ...]
    consecutive: bool = False

    @property
    def count(self) -> jax.Array:
        whole, rest = divmod(math.prod(self.grid), lax.axis_size(CTA_AXIS))
        return whole + jnp.int32(lax.axis_index(CTA_AXIS) < rest)

    def __getitem__(self, turn: Index) -> tuple[Index, ...]:
        """The grid index of this block's tile number `turn`."""
        block, blocks = lax.axis_index(CTA_AXIS), lax.axis_size(CTA_AXIS)
        if not self.consecutive:
            return unravel(turn * blocks + block, self.grid)
        whole, rest = divmod(math.prod(self.grid), blocks)
        return unravel(block * whole + jnp.minimum(block, rest) + turn, self.grid)


def launch_registers(warpgroups: int) -> int:
    """Each thread starts with so many. No one instruction can use more, whatever it gets later."""
    return _REGISTERS // warpgroups // 8 * 8


def consumer_registers(consumers: int, converters: int = 0) -> int:
    """How many registers `specialize` leaves to each thread of a consumer."""
    warpgroups = consumers + converters + 1
    spare = launch_registers(warpgroups) * warpgroups - _PRODUCER_REGISTERS
    return min(240, (spare - converters * _TRANSFORM_REGISTERS) // consumers // 8 * 8)


def specialize(
    produce: Callable[[], None],
    consume: Callable[[jax.Array], None],
    convert: Callable[[], None] | None = None,
) -> None:
    """Runs `produce()` in one warpgroup, any `convert()` in another, and `consume(i)` in the rest.

    The consumers get the registers that the others do not need.
    """
    helpers = [(produce, _PRODUCER_REGISTERS)]
    helpers += [(convert, _TRANSFORM_REGISTERS)] if convert else []
    warpgroups, warpgroup = lax.axis_size(WARPGROUP_AXIS), lax.axis_index(WARPGROUP_AXIS)
    consumers = warpgroups - len(helpers)

    for i, (work, registers) in enumerate(helpers):

        @pl.when(warpgroup == consumers + i)
        def _() -> None:
            if warpgroups > 2:
                plgpu.set_max_registers(registers, action="decrease")
            work()

    @pl.when(warpgroup < consumers)
    def _() -> None:
        if warpgroups > 2:
            registers = consumer_registers(consumers, len(helpers) - 1)
            plgpu.set_max_registers(registers, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)


def pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: Sequence[int] = (),
    begin: Callable[[tuple[Index, ...], Index], Any] = lambda index, consumer: None,
    step: Callable[[tuple[Index, ...], list[Tile], Any], Any],
    finish: Callable[[tuple[Index, ...], Index, Any], None],
    consecutive: bool = False,
) -> None:
    """A whole kernel body: reduces each tile of `grid` over `steps`, with later steps on their way.

    The index maps of `windows` take a tile's index followed by a step's. Each tile goes to one
    consumer, which runs `carry = begin(tile_index, consumer)`, then for each step
    `carry = step(index, tiles, carry)`, then `finish(tile_index, consumer, carry)`.
    With no `steps` there is one, and `begin` may be left out. Tiles are dealt out to the blocks in
    turn, or with `consecutive` each block takes a run of them.
    """
    consumers = lax.axis_size(WARPGROUP_AXIS) - 1
    if ring.readers != consumers or ring.together:
        raise ValueError(
            f"ring needs a reader for each warpgroup but one, and no `together`; got"
            f" {ring.readers} readers and {consumers + 1} warpgroups"
        )
    schedule, length = Schedule(tuple(grid), consecutive), math.prod(steps)

    def position(turn: Index, count: Index) -> tuple[Index, Index]:
        """Consumers work side by side, so the ring holds a step of each, then the next of each."""
        _, consumer = divide(turn, consumers)
        first = turn - consumer
        abreast = jnp.minimum(consumers, schedule.count - first)
        return first * length + count * abreast + consumer, consumer

    def produce() -> None:
        @pl.loop(0, schedule.count, step=consumers)
        def _(first: Index) -> None:
            @pl.loop(0, length)
            def _(count: Index) -> None:
                @pl.loop(first, jnp.minimum(first + consumers, schedule.count))
                def _(turn: Index) -> None:
                    at, consumer = position(turn, count)
                    ring.fill(at, windows, (*schedule[turn], *unravel(count, steps)), consumer)

        ring.drain(schedule.count * length)

    def consume(consumer: Index) -> None:
        @pl.loop(consumer, schedule.count, step=consumers)
        def _(turn: Index) -> None:
            index = schedule[turn]

            def advance(count: Index, carry: Any) -> Any:
                at, _ = position(turn, count)
                carry = step((*index, *unravel(count, steps)), ring.wait(at, consumer), carry)
                plgpu.commit_smem()
                ring.release(at)
                return carry

            carry = nested([length], lambda i, carry: advance(i[0], carry), begin(index, consumer))
            finish(index, consumer, carry)

    specialize(produce, consume)


def gemm_pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: int,
    sums: Accumulator,
    operands: Callable[[list[Tile], Index], tuple[Sequence[Matrix], Sequence[Matrix]]],
    finish: Callable[[tuple[Index, ...], Index, jax.Array], None],
    conversion: tuple[Ring, Callable[[list[Tile], list[Tile]], None]] | None = None,
) -> None:
    """Like `pipeline`, but all consumers share every tile, in a ring made with `together`.

    Each adds the product of `operands(tiles, consumer)` at every step to `sums` of its own, and
    then runs `finish(tile_index, consumer, result)`. An operand is a list of its parts.

    With a `conversion`, the windows fill its ring, and one more warpgroup runs its function on
    each such stage and the stage of `ring` that it is to write.
    """
    schedule, fetched = Schedule(tuple(grid)), conversion[0] if conversion else ring

    def produce() -> None:
        @pl.loop(0, schedule.count)
        def _(turn: Index) -> None:
            index = schedule[turn]
            repeat(steps, lambda step: fetched.fill(turn * steps + step, windows, (*index, step)))

        fetched.drain(schedule.count * steps)

    def convert(function: Callable[[list[Tile], list[Tile]], None]) -> None:
        @pl.loop(0, schedule.count * steps)
        def _(position: Index) -> None:
            function(fetched.wait(position), ring.reserve(position))
            ring.publish(position)
            fetched.release(position)

        ring.drain(schedule.count * steps)

    def consume(consumer: Index) -> None:
        @pl.loop(0, schedule.count)
        def _(turn: Index) -> None:
            def multiply(step: Index, state: Any) -> Any:
                state = sums.add(state, *operands(ring.wait(turn * steps + step), consumer))
                pl.when(step > 0)(lambda: ring.release(turn * steps + step - 1))
                return state

            result = sums.result(lax.fori_loop(0, steps, multiply, sums.start()))
            ring.release((turn + 1) * steps - 1)
            finish(schedule[turn], consumer, result)

    specialize(produce, consume, functools.partial(convert, conversion[1]) if conversion else None)
