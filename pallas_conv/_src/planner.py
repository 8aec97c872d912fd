"""Chooses what runs a convolution: a kernel and its configuration, or XLA and the reason."""

import dataclasses
import functools
import heapq
import math
from typing import Any

import jax

from pallas_conv._src.device import Device
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.epilogue.program import FLOATS
from pallas_conv._src.kernels import direct, direct_dw, implicit_gemm, implicit_gemm_dw, rewrite
from pallas_conv._src.problem import Problem

ALGORITHMS = ("auto", "implicit_gemm", "direct", "winograd", "xla")

# For each algorithm, the kernel that computes y and dx, and the one that computes dw. A kernel is a
# module with `LONE_AXIS`, `why_not`, `prepare`, `configs`, `cycles` and `run`.
_KERNELS: dict[str, tuple[Any, Any]] = {
    "implicit_gemm": (implicit_gemm, implicit_gemm_dw),
    "direct": (direct, direct_dw),
}
_MOST_ELEMENTS = 2**31 - 1  # kernels count in int32


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithm: str
    reason: str
    config: Any = None
    problem: Any = None
    epilogue: Any = None
    cores: int = 0
    interpret: bool = False


@functools.lru_cache(maxsize=4096)
def plan(
    problem: Problem, epilogue: Epilogue, algorithm: str, device: Device, interpret: bool
) -> Plan:
    """The best way to run a problem. A named algorithm that cannot raises a `ValueError`."""
    if algorithm == "xla":
        return Plan("xla", "it was asked for")
    if not (obstacle := _why_no_kernel(problem, algorithm, device)):
        if algorithm == "auto" and not interpret and (reason := _why_xla_is_faster(problem)):
            return Plan("xla", reason)
        names = ["direct", "implicit_gemm"][:: 1 if _suits_direct(problem) else -1]
        if algorithm != "auto":  # only a gradient may take another kernel than the one named
            names = [algorithm] + names * (problem.computes != "y")
        for name in names:
            if not (reason := _kernel(name, problem).why_not(problem)):
                if ranked := candidates(problem, epilogue, name, device.cores):
                    return dataclasses.replace(ranked[0], interpret=interpret)
                reason = "the epilogue's arrays leave no room for a tile in shared memory"
            obstacle = obstacle or reason
    if algorithm == "auto":
        return Plan("xla", str(obstacle))
    raise ValueError(f"algorithm={algorithm!r} cannot run this convolution: {obstacle}")


def candidates(
    problem: Problem, epilogue: Epilogue, algorithm: str, cores: int, count: int = 1
) -> list[Plan]:
    """The `count` plans of one algorithm that its cost model likes best, the best first."""
    kernel = _kernel(algorithm, problem)
    prepared, lifted = _prepare(kernel, problem), _lift(epilogue, kernel.LONE_AXIS)
    configs = heapq.nsmallest(
        count,
        kernel.configs(prepared.problem, lifted, cores),
        key=lambda config: kernel.cycles(prepared.problem, lifted, config, cores),
    )
    units = "tensor cores" if algorithm == "implicit_gemm" else "a sliding window in registers"
    reason = "; ".join([f"it runs on {units}", *prepared.copies])
    return [Plan(algorithm, reason, config, problem, epilogue, cores) for config in configs]


def run(plan: Plan, a: jax.Array, b: jax.Array, *operands: jax.Array) -> tuple[jax.Array, ...]:
    """The result of a kernel's plan, followed by the values that its epilogue saves."""
    kernel = _kernel(plan.algorithm, plan.problem)
    prepared, epilogue = _prepare(kernel, plan.problem), _lift(plan.epilogue, kernel.LONE_AXIS)
    results = kernel.run(
        prepared.problem,
        epilogue,
        plan.config,
        *prepared.inputs(a, b),
        [
            array.reshape(kind.shape)
            for array, kind in zip(operands, epilogue.operands, strict=True)
        ],
        cores=plan.cores,
        interpret=plan.interpret,
    )
    return tuple(map(prepared.result, results))


def _kernel(algorithm: str, problem: Problem) -> Any:
    return _KERNELS[algorithm][problem.computes == "dw"]


def _prepare(kernel: Any, problem: Problem) -> rewrite.Rewrite:
    return rewrite.three_axes(problem, kernel.LONE_AXIS).then(kernel.prepare)


def _lift(epilogue: Epilogue, lone_axis: int) -> Epilogue:
    """The epilogue, with three spatial axes in each operand."""
    operands = [
        dataclasses.replace(operand, shape=(batch, *rewrite.lift(spatial, 1, lone_axis), features))
        for operand in epilogue.operands
        for batch, *spatial, features in [operand.shape]
    ]
    return dataclasses.replace(epilogue, operands=tuple(operands))


def _why_no_kernel(problem: Problem, algorithm: str, device: Device) -> str | None:
    sizes = [problem.batch, problem.channels, problem.features, problem.groups]
    sizes += [size for axis in problem.axes for size in vars(axis).values()]
    if algorithm == "winograd":
        return "this release has no Winograd kernel"
    if not device.hopper:
        return f"the kernels need a Hopper GPU, and the target is {device.name}"
    if problem.dtype not in FLOATS or problem.out_dtype not in FLOATS:
        dtype = problem.out_dtype if problem.dtype in FLOATS else problem.dtype
        return f"the kernels take bfloat16, float16 and float32, not {dtype}"
    if not 1 <= len(problem.axes) <= 3:
        return f"the kernels take one to three spatial axes, not {len(problem.axes)}"
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the kernels need static shapes, and these are symbolic"
    elements = list(map(math.prod, (problem.x_shape, problem.w_shape, problem.y_shape)))
    if 0 in elements:
        return "an array is empty"
    if max(*elements, *map(abs, sizes)) > _MOST_ELEMENTS:
        return "an array has 2³¹ elements or more"
    return None


def _suits_direct(problem: Problem) -> bool:
    return problem.groups > 1 and problem.group_channels == 1


def _why_xla_is_faster(problem: Problem) -> str | None:
    return None
