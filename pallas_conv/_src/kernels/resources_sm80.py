"""Says what a CTA of one warpgroup takes of an SM, and how many CTAs then share one."""

import dataclasses

from pallas_conv._src.blocks.registers import SM_REGISTERS
from pallas_conv._src.blocks.shared import Stages
from pallas_conv._src.blocks.sm80 import pieces
from pallas_conv._src.kernels import kernel
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv, round_up

_MAX_RESIDENT_CTAS = 8
_MAX_BYTES = 98 * 1024  # which every card has. One with more holds more CTAs
_RESERVED_BYTES = 1024  # of an SM's shared memory, for each CTA
_STATIC_BYTES = 128  # Mosaic declares one byte of its own


@dataclasses.dataclass(frozen=True)
class Allocation(kernel.Allocation):
    stages: Stages
    resident: int  # CTAs that an SM holds at one time


def resident_ctas(spec: Spec, smem_bytes: int, registers: int) -> int:
    if smem_bytes > _MAX_BYTES:
        return 0
    room = spec.architecture.smem_bytes + _RESERVED_BYTES
    by_memory = room // (smem_bytes + _STATIC_BYTES + _RESERVED_BYTES)
    return min(_MAX_RESIDENT_CTAS, by_memory, max(2, SM_REGISTERS // round_up(registers, 8)))


def allocate(
    spec: Spec, stages: Stages, other_bytes: int, registers: int, tiles: int, tiles_per_cta: int = 1
) -> Allocation | None:
    """Returns the allocation, if it fits. With no `tiles_per_cta`, the CTAs are persistent."""
    resident = resident_ctas(spec, stages.bytes + other_bytes, registers)
    if not (resident and all(map(pieces.can_copy, stages.boxes))):
        return None
    ctas = cdiv(tiles, tiles_per_cta) if tiles_per_cta else min(tiles, resident * spec.device.sms)
    return Allocation(ctas, 1, stages, resident)
