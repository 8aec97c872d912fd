"""The cost terms that the direct kernel and its weight gradient share."""

from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.kernels import cost, prologues
from pallas_conv._src.kernels import resources_sm80 as resources
from pallas_conv._src.kernels.direct.geometry import TileShape
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.prologue import Prologue
from pallas_conv._src.spec.spec import Spec


def box_cycles(spec: Spec, box: Box) -> float:
    rate = spec.rates.direct
    return box.rows * (rate.row + rate.row_byte * box.block[-1] * box.dtype.itemsize)


def step_cycles(spec: Spec, consumers: int, stages: int, instructions: float) -> float:
    """One scheduler issues a step's `instructions`; few consumers or stages leave it waiting."""
    rate, working = spec.rates.direct, min(consumers, stages)
    issue = instructions * (rate.issue + rate.lone_issue / working)
    return cost.smooth_max(issue, (rate.held * working * issue + rate.latency) / stages, 150)


def prologue_instructions(spec: Spec, prologue: Prologue, box: Box) -> float:
    """Several consumers share each scheduler, and hide one another's waits."""
    return spec.rates.direct.prologue * prologues.box_cycles(spec, prologue, box.block)


def run_bytes(problem: Problem, shape: TileShape) -> int:
    return resources.run_bytes(problem.dtype, problem.features, shape.features, shape.columns)
