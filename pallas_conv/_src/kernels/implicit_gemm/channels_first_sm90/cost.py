"""Estimates the cycles of the channels-first kernel."""

from pallas_conv._src.kernels import cost
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec

# These are set by hand, since the kernel's one tile leaves the survey nothing to rank.
_START = 5000
_PRODUCTS, _TRAFFIC = 1.3, 1.2  # their times over the least that the hardware needs


def cycles(spec: Spec, *_: object) -> float:
    problem, rate = spec.problem, spec.coefficients.physical.tensor_multiply_adds * spec.device.sms
    products, memory = _PRODUCTS * problem.multiply_adds / rate, _TRAFFIC * cost.memory_cycles(spec)
    partials = cost.pass_cycles(spec, partial_bytes(problem)) if problem.computes == "dw" else 0
    return _START + cost.smooth_max(products, memory) + partials


def partial_bytes(problem: Problem) -> int:
    return problem.batch * problem.channels * problem.features * 4
