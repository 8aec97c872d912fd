"""Estimates the cycles of the channels-first kernel."""

from pallas_conv._src.kernels import cost
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec


def cycles(spec: Spec, *_: object) -> float:
    problem, rate = spec.problem, spec.coefficients.physical.tensor_multiply_adds * spec.device.sms
    total = (
        cost.smooth_max(1.3 * problem.multiply_adds / rate, 1.2 * cost.memory_cycles(spec)) + 5000
    )
    if problem.computes == "dw":
        total += cost.pass_cycles(spec, partial_bytes(problem))
    return total


def partial_bytes(problem: Problem) -> int:
    return problem.batch * problem.channels * problem.features * 4
