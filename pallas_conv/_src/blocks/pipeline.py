"""Persistent loops over tiles, with one warpgroup that fetches and others that compute."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.gemm import Matrix, accumulator, gemm, gemm_result
from pallas_conv._src.blocks.launch import BLOCK_AXIS, WARPGROUP_AXIS
from pallas_conv._src.blocks.loops import Index, divide, nested, unravel
from pallas_conv._src.blocks.ring import Ring
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.window import Window

_REGISTERS = 512  # for each thread of one warpgroup, were it alone on the multiprocessor
_PRODUCER_REGISTERS = 32


@dataclasses.dataclass(frozen=True)
class Schedule:
    """This block's share of a grid of tiles. Neighbouring tiles run at one time, to share the L2."""

    grid: tuple[int, ...]

    @property
    def count(self) -> jax.Array:
        blocks = lax.axis_size(BLOCK_AXIS)
        after = math.prod(self.grid) + blocks - 1 - lax.axis_index(BLOCK_AXIS)
        return lax.div(after, jnp.int32(blocks))

    def __getitem__(self, turn: Index) -> tuple[Index, ...]:
        """The grid index of this block's tile number `turn`."""
        return unravel(turn * lax.axis_size(BLOCK_AXIS) + lax.axis_index(BLOCK_AXIS), self.grid)


def consumer_registers(consumers: int) -> int:
    """How many registers `specialize` leaves to each thread of a consumer."""
    granted = _REGISTERS // (consumers + 1) // 8 * 8 * (consumers + 1)
    return min(240, (granted - _PRODUCER_REGISTERS) // consumers // 8 * 8)


def specialize(produce: Callable[[], None], consume: Callable[[jax.Array], None]) -> None:
    """Runs `produce()` in the last warpgroup and `consume(i)` in every other, with its registers."""
    consumers = lax.axis_size(WARPGROUP_AXIS) - 1
    warpgroup = lax.axis_index(WARPGROUP_AXIS)

    def producer() -> None:
        if consumers > 1:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        produce()

    def consumer() -> None:
        if consumers > 1:
            plgpu.set_max_registers(consumer_registers(consumers), action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)

    pl.when(warpgroup == consumers)(producer)
    pl.when(warpgroup < consumers)(consumer)


def pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: Sequence[int] = (),
    begin: Callable[[tuple[Index, ...], Index], Any] = lambda index, consumer: None,
    step: Callable[[tuple[Index, ...], list[Tile], Any], Any],
    finish: Callable[[tuple[Index, ...], Index, Any], None],
) -> None:
    """A whole kernel body: reduces each tile of `grid` over `steps`, with later steps on their way.

    The index maps of `windows` take a tile's index followed by a step's. Each tile goes to one
    consumer, which runs `carry = begin(tile_index, consumer)`, then for each step
    `carry = step(index, tiles, carry)`, then `finish(tile_index, consumer, carry)`.
    With no `steps` there is one, and `begin` may be left out.
    """
    consumers = lax.axis_size(WARPGROUP_AXIS) - 1
    schedule, length = Schedule(tuple(grid)), math.prod(steps)

    def position(turn: Index, count: Index) -> tuple[Index, Index]:
        """Consumers work side by side, so the ring holds one step of each, then the next of each."""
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

            carry = nested([length], lambda i, carry: advance(*i, carry), begin(index, consumer))
            finish(index, consumer, carry)

    specialize(produce, consume)


def gemm_pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: int,
    sums: tuple[int, int],
    operands: Callable[[list[Tile], Index], tuple[Matrix, Matrix]],
    finish: Callable[[tuple[Index, ...], Index, jax.Array], None],
) -> None:
    """Like `pipeline`, but all consumers share every tile, in a ring made with `together`.

    Each adds the product of `operands(tiles, consumer)` at every step to its own sums, which have
    the shape `sums`, and then runs `finish(tile_index, consumer, sums)`.
    """
    schedule = Schedule(tuple(grid))

    def produce() -> None:
        @pl.loop(0, schedule.count)
        def _(turn: Index) -> None:
            index = schedule[turn]
            pl.loop(0, steps)(lambda step: ring.fill(turn * steps + step, windows, (*index, step)))

        ring.drain(schedule.count * steps)

    def consume(consumer: Index) -> None:
        @pl.loop(0, schedule.count)
        def _(turn: Index) -> None:
            def multiply(step: Index, acc: jax.Array) -> jax.Array:
                acc = gemm(acc, *operands(ring.wait(turn * steps + step), consumer))
                pl.when(step > 0)(lambda: ring.release(turn * steps + step - 1))
                return acc

            result = gemm_result(lax.fori_loop(0, steps, multiply, accumulator(*sums)))
            ring.release((turn + 1) * steps - 1)
            finish(schedule[turn], consumer, result)

    specialize(produce, consume)
