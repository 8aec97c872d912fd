"""Holds what the two implicit GEMMs on `mma.sync` share."""

from pallas_conv._src.blocks.matrix import MATRIX_ROWS
from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import round_up

GROUP_TILE = 32  # channels. These tensor cores are too slow to multiply more zeros than that makes


def why_not(spec: Spec) -> str | None:
    if spec.problem.exact_float32:
        return (
            "on this card it multiplies float32 only as TF32, "
            "which `precision` or NVIDIA_TF32_OVERRIDE rules out"
        )
    return None


def registers(rows: int, columns: int) -> int:
    """Counts roughly those of the sums, of the right operand twice over, and of addresses."""
    return round_up(rows, MATRIX_ROWS) * columns // THREADS + columns // 2 + 64
