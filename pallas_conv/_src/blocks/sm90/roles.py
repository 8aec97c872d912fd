"""Warp specialisation: each warpgroup has one role, and the registers that the role needs."""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import WARPGROUP_AXIS

_REGISTERS = 512  # for each thread of one warpgroup, were it alone on the multiprocessor
PRODUCER_REGISTERS, TRANSFORM_REGISTERS = 32, 48


def warpgroups(consumers: int, transforms: bool = False) -> int:
    return consumers + (2 if transforms else 1)


def launch_registers(consumers: int, transforms: bool = False) -> int:
    """Each thread starts with so many. No one instruction can use more, whatever it gets later."""
    return _REGISTERS // warpgroups(consumers, transforms) // 8 * 8


def consumer_registers(consumers: int, transforms: bool = False) -> int:
    """How many registers `specialize` leaves to each thread of a consumer."""
    spare = launch_registers(consumers, transforms) * warpgroups(consumers, transforms)
    spare -= PRODUCER_REGISTERS + (TRANSFORM_REGISTERS if transforms else 0)
    return min(240, spare // consumers // 8 * 8)


def specialize(
    produce: Callable[[], None],
    consume: Callable[[jax.Array], None],
    transform: Callable[[], None] | None = None,
) -> None:
    """Runs `produce()` in one warpgroup, any `transform()` in another, `consume(i)` in the rest.

    The consumers get the registers that the others do not need. Each ends by awaiting its stores.
    """
    helpers = [(produce, PRODUCER_REGISTERS)]
    if transform:
        helpers.append((transform, TRANSFORM_REGISTERS))
    count, warpgroup = lax.axis_size(WARPGROUP_AXIS), lax.axis_index(WARPGROUP_AXIS)
    consumers = count - len(helpers)
    if consumers < 1:
        raise ValueError(
            f"launch needs over {len(helpers)} warpgroups for these roles; got {count}"
        )
    moves_registers = count > 2  # two warpgroups already have all that a thread can address

    for i, (work, registers) in enumerate(helpers):

        @pl.when(warpgroup == consumers + i)
        def _() -> None:
            if moves_registers:
                plgpu.set_max_registers(registers, action="decrease")
            work()

    @pl.when(warpgroup < consumers)
    def _() -> None:
        if moves_registers:
            registers = consumer_registers(consumers, transform is not None)
            plgpu.set_max_registers(registers, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)
