"""Specialises warps: each warpgroup has one role, and the registers that the role needs."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import WARPGROUP_AXIS
from pallas_conv._src.blocks.registers import SM_REGISTERS

# The registers of each warpgroup that is no consumer.
type Helpers = tuple[int, ...]
PRODUCER: Helpers = (32,)
PRODUCER_AND_TRANSFORM: Helpers = (32, 48)
PRODUCER_AND_PROLOGUE: Helpers = (32, 64)
PRODUCER_THAT_TRANSFORMS: Helpers = (72,)


def warpgroups(consumers: int, helpers: Helpers = PRODUCER) -> int:
    return consumers + len(helpers)


def launch_registers(consumers: int, helpers: Helpers = PRODUCER) -> int:
    """Counts the registers that a thread starts with. No one instruction can ever use more."""
    return SM_REGISTERS // warpgroups(consumers, helpers) // 8 * 8


@functools.cache
def consumer_registers(consumers: int, helpers: Helpers = PRODUCER) -> int:
    """Returns how many registers the helpers leave to each thread of a consumer."""
    spare = launch_registers(consumers, helpers) * warpgroups(consumers, helpers) - sum(helpers)
    return min(240, spare // consumers // 8 * 8)


def specialize(
    produce: Callable[[], None],
    consume: Callable[[jax.Array], None],
    transform: Callable[[], None] | None = None,
) -> None:
    """Runs `produce()` in one warpgroup, any `transform()` in another, `consume(i)` in the rest.

    The consumers get the registers that the others do not need. Each ends by awaiting its stores.
    """
    if transform:
        assign(PRODUCER_AND_TRANSFORM, [produce, transform], consume)
    else:
        assign(PRODUCER, [produce], consume)


def assign(
    helpers: Helpers, works: Sequence[Callable[[], None]], consume: Callable[[jax.Array], None]
) -> None:
    """Does what `specialize` does, with these registers for the helpers."""
    count, warpgroup = lax.axis_size(WARPGROUP_AXIS), lax.axis_index(WARPGROUP_AXIS)
    consumers = count - len(helpers)
    if consumers < 1:
        raise ValueError(
            f"launch needs over {len(helpers)} warpgroups for these roles; got {count}"
        )
    moves_registers = count > 2  # two warpgroups already have all that a thread can address

    for i, (work, registers) in enumerate(zip(works, helpers, strict=True)):

        @pl.when(warpgroup == consumers + i)
        def _() -> None:
            if moves_registers:
                plgpu.set_max_registers(registers, action="decrease")
            work()

    @pl.when(warpgroup < consumers)
    def _() -> None:
        if moves_registers:
            registers = consumer_registers(consumers, helpers)
            plgpu.set_max_registers(registers, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)
