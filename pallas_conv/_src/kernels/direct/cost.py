"""Holds the cost terms that the direct kernel and its weight gradient share."""

from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.kernels import cost
from pallas_conv._src.spec.coefficients import Section
from pallas_conv._src.spec.spec import Spec

_MIN_STEP = 150  # cycles, however little a step does


class Direct(Section, key="direct"):
    start: float
    weight: float  # instructions, like the next four
    tap_row: float
    finish: float
    instruction: float
    stat: float
    issue: float  # cycles for each instruction, like the next two
    lone_issue: float
    held: float
    latency: float
    row: float  # of TMA, like the next
    row_byte: float
    cta: float
    operand_latency: float
    tail: float  # of a round of tiles
    traffic: float  # its time over that of a copy, to which the next four add
    drift: float
    tile_drift: float
    narrow_traffic: float
    phase_traffic: float


def box_cycles(spec: Spec, box: Box) -> float:
    coef = spec.coefficients[Direct]
    return box.rows * (coef.row + coef.row_byte * box.block[-1] * box.dtype.itemsize)


def step_cycles(spec: Spec, consumers: int, stages: int, instructions: float) -> float:
    """Estimates a step of so many instructions. Few consumers or stages leave the SM waiting."""
    coef, working = spec.coefficients[Direct], min(consumers, stages)
    issue = instructions * (coef.issue + coef.lone_issue / working)
    refill = (coef.held * working * issue + coef.latency) / stages
    return cost.smooth_max(issue, refill, _MIN_STEP)
