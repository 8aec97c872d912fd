"""Runs a whole kernel body: a persistent loop over work tiles, with a producer and consumers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import WARPGROUP_AXIS
from pallas_conv._src.blocks.loops import Index, divide, nested, repeat, unravel
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sm90 import roles
from pallas_conv._src.blocks.sm90.accumulators import Accumulator
from pallas_conv._src.blocks.sm90.ring import Ring, TransformRing
from pallas_conv._src.blocks.window import Window

type TileIndex = tuple[Index, ...]


def pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: Sequence[int] = (),
    begin: Callable[[TileIndex, Index], Any] = lambda index, consumer: None,
    step: Callable[[TileIndex, list[Tile], Any], Any],
    finish: Callable[[TileIndex, Index, Any], None],
    wait: Callable[[Any], Any] | None = None,
    consecutive: bool = False,
) -> None:
    """Reduces each work tile of `grid` over `steps`, with later steps' tiles on their way.

    The index maps of `windows` take a work tile's index followed by a step's. Each work tile goes
    to one consumer, which runs `carry = begin(tile_index, consumer)`, then for each step
    `carry = step(index, tiles, carry)`, then `finish(tile_index, consumer, carry)`. With no `steps`
    there is one, and `begin` may be left out. Work tiles go to the CTAs round-robin, or with
    `consecutive` each CTA takes a run of them.

    If `step` only starts a `gemm`, pass `wait=gemm_result`. A stage is then released one step late,
    and `finish` gets `wait(carry)`.
    """
    consumers = lax.axis_size(WARPGROUP_AXIS) - 1
    if ring.readers != consumers or ring.together:
        raise ValueError(
            f"ring needs a reader for each warpgroup but one, and no `together`; got"
            f" {ring.readers} readers and {consumers + 1} warpgroups"
        )
    schedule, length = Schedule(tuple(grid), consecutive), math.prod(steps)
    if wait and length > 1 and ring.slots <= consumers:
        raise ValueError(
            f"with wait, ring needs more slots than readers; got {ring.slots} and {consumers}"
        )

    def position(number: Index, count: Index) -> tuple[Index, Index]:
        """Consumers work side by side, so the ring holds a step of each, then the next of each."""
        _, consumer = divide(number, consumers)
        first = number - consumer
        side_by_side = jnp.minimum(consumers, schedule.count - first)
        return first * length + count * side_by_side + consumer, consumer

    def produce() -> None:
        @pl.loop(0, schedule.count, step=consumers)
        def _(first: Index) -> None:
            @pl.loop(0, length)
            def _(count: Index) -> None:
                @pl.loop(first, jnp.minimum(first + consumers, schedule.count))
                def _(number: Index) -> None:
                    at, consumer = position(number, count)
                    ring.fill(at, windows, (*schedule[number], *unravel(count, steps)), consumer)

        ring.drain(schedule.count * length)

    def consume(consumer: Index) -> None:
        @pl.loop(consumer, schedule.count, step=consumers)
        def _(number: Index) -> None:
            index = schedule[number]
            carry = _mainloop(
                ring,
                consumer,
                length,
                position=lambda count: position(number, count)[0],
                step=lambda count, tiles, carry: step(
                    (*index, *unravel(count, steps)), tiles, carry
                ),
                carry=begin(index, consumer),
                wait=wait,
            )
            finish(index, consumer, carry)

    roles.specialize(produce, consume)


def cooperative_pipeline(
    ring: Ring,
    windows: Sequence[Window],
    *,
    grid: Sequence[int],
    steps: int,
    accumulator: Accumulator,
    operands: Callable[[list[Tile], Index], tuple[Sequence[Matrix], Sequence[Matrix]]],
    finish: Callable[[TileIndex, Index, jax.Array], None],
    transform: Callable[[TileIndex, list[Tile], list[Tile]], None] | None = None,
    helpers: roles.Helpers = roles.PRODUCER,
) -> None:
    """Runs a `pipeline` whose consumers share every work tile, in a ring made with `together`.

    Each adds the product of `operands(tiles, consumer)` at every step to an accumulator of its own,
    and then runs `finish(tile_index, consumer, result)`. An operand is a list of its parts.
    The stages of a `TransformRing` are rewritten in place by `transform(index, loaded, stage)`.
    The `helpers` say whether the producer does that, or a warpgroup of its own.
    """
    schedule = Schedule(tuple(grid))

    def produce() -> None:
        @pl.loop(0, schedule.count)
        def _(number: Index) -> None:
            index = schedule[number]
            repeat(steps, lambda step: ring.fill(number * steps + step, windows, (*index, step)))

        ring.drain(schedule.count * steps)

    def index_at(position: Index) -> TileIndex:
        number, step = divide(position, steps)
        return (*schedule[number], step)

    def transform_stage(position: Index) -> None:
        assert isinstance(ring, TransformRing) and transform
        ring.transform(position, functools.partial(transform, index_at(position)))

    def transform_stages() -> None:
        pl.loop(0, schedule.count * steps)(transform_stage)

    def produce_and_transform() -> None:
        # Of the ring's other two stages, one is being multiplied, and one is ready for that.
        count, ahead = schedule.count * steps, max(1, ring.slots - 2)

        @pl.loop(0, count + ahead)
        def _(position: Index) -> None:
            pl.when(position >= ahead)(lambda: transform_stage(position - ahead))
            pl.when(position < count)(lambda: ring.fill(position, windows, index_at(position)))

        ring.drain(count)

    def consume(consumer: Index) -> None:
        @pl.loop(0, schedule.count)
        def _(number: Index) -> None:
            result = _mainloop(
                ring,
                consumer,
                steps,
                position=lambda count: number * steps + count,
                step=lambda _, tiles, state: accumulator.add(state, *operands(tiles, consumer)),
                carry=accumulator.start(),
                wait=accumulator.result,
            )
            finish(schedule[number], consumer, result)

    if helpers == roles.PRODUCER_THAT_TRANSFORMS:
        roles.assign(helpers, [produce_and_transform], consume)
    else:
        roles.assign(helpers, [produce, transform_stages][: len(helpers)], consume)


def _mainloop(
    ring: Ring,
    consumer: Index,
    length: int,
    *,
    position: Callable[[Index], Index],
    step: Callable[[Index, list[Tile], Any], Any],
    carry: Any,
    wait: Callable[[Any], Any] | None,
) -> Any:
    """Runs a consumer's steps through one work tile. `position` finds each in the ring."""

    def advance(index: Sequence[Index], carry: Any) -> Any:
        [count] = index
        at = position(count)
        carry = step(count, ring.wait(at, consumer), carry)
        if wait:  # a `gemm` has read its operands only once the next has started
            pl.when(count > 0)(lambda: ring.release(position(count - 1)))
        else:
            plgpu.commit_smem()
            ring.release(at)
        return carry

    carry = nested([length], advance, carry, rolled=wait is None)
    if wait:
        carry = wait(carry)
        ring.release(position(length - 1))
    return carry
