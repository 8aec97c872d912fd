"""Chooses what runs a convolution: a kernel and its configuration, or XLA and the reason."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_conv._src.blocks.launch import Redo
from pallas_conv._src.kernels import (
    channels_first,
    direct,
    direct_dw,
    implicit_gemm,
    implicit_gemm_dw,
    rewrite,
    tiling,
    winograd,
)
from pallas_conv._src.kernels.implicit_gemm_dw import adjoint
from pallas_conv._src.kernels.rates import Shared
from pallas_conv._src.planner import limits, tuning, xla_cost
from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

ALGORITHMS = ("auto", "implicit_gemm", "direct", "winograd", "xla")

# For each algorithm: the kernel for y and dx, the kernel for dw, and what `explain` says. A kernel
# is a module with `LONE_AXIS`, `why_not`, `prepare`, `configs`, `cycles` and `run`.
_KERNELS: dict[str, tuple[Any, Any, str]] = {
    "implicit_gemm": (implicit_gemm, implicit_gemm_dw, "it runs on tensor cores"),
    "direct": (direct, direct_dw, "it runs on a sliding window in registers"),
    "winograd": (winograd, winograd, "it runs on tensor cores, with two thirds of the products"),
}
# More kernels that count as "implicit_gemm". They take no epilogue, and have their own `Config`.
_VARIANTS = (channels_first, adjoint)
_MAX_CYCLES = 2**36  # kernels count their steps in int32, and a step takes over 32
_WINOGRAD_MARGIN = 1.03  # it is less accurate, so it has to be clearly faster


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithm: str
    reason: str
    config: Any = None
    problem: Any = None
    epilogue: Any = None
    cores: int = 0
    interpret: bool = False
    cycles: float = 0  # as estimated
    separate_stats: bool = False  # XLA makes the epilogue's stats, after the kernel


@functools.lru_cache(maxsize=4096)
def plan(
    problem: Problem, epilogue: Epilogue, algorithm: str, device: Device, interpret: bool
) -> Plan:
    """The best way to run a problem. A named algorithm that cannot raises a `ValueError`."""
    if algorithm == "xla":
        return Plan("xla", "it was asked for")
    if not (obstacle := limits.why_no_kernel(problem, device)):
        if tuned := remembered(problem, epilogue, algorithm, device, kernel_only=interpret):
            return dataclasses.replace(tuned, interpret=interpret)
        return modelled(problem, epilogue, algorithm, device.cores, interpret)
    return _on_xla(algorithm, obstacle)


def modelled(
    problem: Problem, epilogue: Epilogue, algorithm: str, cores: int, interpret: bool
) -> Plan:
    """The cost model's own choice."""
    # Only a gradient may take another kernel than the one named.
    rounds = [[algorithm]] * (algorithm != "auto")
    if algorithm == "auto" or problem.computes != "y":
        rounds += [_contenders(problem), ["direct"]]
    for names in rounds:
        if plans := [p for name in names for p in candidates(problem, epilogue, name, cores)]:
            best = min(plans, key=lambda each: each.cycles * _handicap(each))
            if best.cycles > _MAX_CYCLES:
                return _on_xla(algorithm, "a kernel would run for most of a minute")
            in_place = isinstance(best.config, channels_first.Config)  # where XLA transposes
            may_yield = algorithm == "auto" and not (interpret or in_place)
            if may_yield and xla_cost.is_faster(problem, epilogue, best.cycles, cores):
                return Plan("xla", "it is expected to be as fast as the kernels here")
            return dataclasses.replace(best, interpret=interpret)
    obstacle = _kernel(rounds[0][0], problem).why_not(problem)
    no_room = "the epilogue's arrays leave no room for a tile in shared memory"
    return _on_xla(algorithm, obstacle or no_room)


def _on_xla(algorithm: str, obstacle: str) -> Plan:
    if algorithm == "auto":
        return Plan("xla", obstacle)
    raise ValueError(f"algorithm={algorithm!r} cannot run this convolution: {obstacle}")


def candidates(
    problem: Problem, epilogue: Epilogue, algorithm: str, cores: int, count: int = 1
) -> list[Plan]:
    """The `count` plans of one algorithm that its cost model likes best, the best first."""
    timed = (
        (setup.cycles(config, cores), setup, config)
        for setup in _setups(problem, epilogue, algorithm)
        for config in setup.configs(cores)
    )
    best = heapq.nsmallest(count, timed, key=lambda each: each[0])
    return [setup.plan(config, cores, cycles) for cycles, setup, config in best]


def estimate(plan: Plan) -> float:
    """A kernel's plan's cycles, by the rates as they are now."""
    return _setup_of(plan).cycles(plan.config, plan.cores)


def run(
    plan: Plan, a: jax.Array, b: jax.Array, *operands: jax.Array, **options: Any
) -> tuple[jax.Array, ...]:
    """The result of a kernel's plan, followed by its epilogue's saved values and stats."""
    if plan.separate_stats:

        def run_rest(rest: Epilogue, *operands: jax.Array) -> tuple[jax.Array, ...]:
            return run(
                dataclasses.replace(plan, epilogue=rest, separate_stats=False), a, b, *operands
            )

        return tuple(plan.epilogue.with_separate_stats(run_rest, operands))
    setup = _setup_of(plan)
    prepared, epilogue = setup.prepared, setup.lifted
    shaped = map(jnp.reshape, operands, (kind.shape for kind in epilogue.operands))
    results = setup.kernel.run(
        *(prepared.problem, epilogue, plan.config, *prepared.inputs(a, b), list(shaped)),
        cores=plan.cores,
        interpret=plan.interpret,
        **options,
    )
    if epilogue.stats:
        return *map(prepared.result, results[:-1]), results[-1]
    if not prepared.problem.spreads_nan:
        return tuple(map(prepared.result, results))

    # Zero times NaN is NaN. In the rare call that meets one, the direct kernel starts again.
    *results, checksums = results
    (exact,) = candidates(plan.problem, plan.epilogue, "direct", plan.cores)
    redo = Redo(~jnp.isfinite(checksums.sum()), list(map(prepared.result, results)))
    return run(dataclasses.replace(exact, interpret=plan.interpret), a, b, *operands, redo=redo)


def _kernel(algorithm: str, problem: Problem) -> Any:
    return _KERNELS[algorithm][problem.computes == "dw"]


class _Setup:
    """A convolution as one kernel is to be given it."""

    def __init__(
        self, problem: Problem, epilogue: Epilogue, algorithm: str, kernel: Any, apart: bool
    ) -> None:
        inside = epilogue.without_stats() if apart else epilogue
        self.kernel, in_place = kernel, kernel is channels_first
        self.prepared = rewrite.three_axes(problem, kernel.LONE_AXIS).then(kernel.prepare, inside)
        self.lifted = _lift(inside, kernel.LONE_AXIS)

        notes = [_KERNELS[algorithm][2], *dict.fromkeys(c.note for c in self.prepared.copies)]
        notes += ["the arrays are transposed around it"] * (problem.channels_first and not in_place)
        notes += ["XLA sums over the pixels afterwards"] * apart
        self._plan = Plan(
            algorithm, "; ".join(notes), None, problem, epilogue, separate_stats=apart
        )

        # The traffic of each other kernel in the call, but for the rewrites' copies.
        self._passes: list[float] = [0, 0] * self.prepared.problem.spreads_nan
        if kernel is implicit_gemm and problem.dtype == jnp.float32:
            self._passes += [0]  # which rounds the weights for the tensor cores
        if apart:
            self._passes += tiling.passes_for_stats(problem, epilogue)
        # Elsewhere XLA has the same transposes to make, so neither estimate counts them.
        if not in_place and _takes(channels_first, problem, epilogue):
            shapes = problem.x_shape, problem.y_shape
            self._passes += [2 * math.prod(shape) * problem.dtype.itemsize for shape in shapes]

    def configs(self, cores: int) -> Iterable[Any]:
        if self.lifted.stats and self.prepared.problem.spreads_nan:  # a redo makes no stats
            return ()
        return self.kernel.configs(self.prepared.problem, self.lifted, cores)

    def cycles(self, config: Any, cores: int) -> float:
        """Of the kernel, and of every pass around it."""
        copies = [Shared.rewrite_traffic * copy.traffic for copy in self.prepared.copies]
        own = self.kernel.cycles(self.prepared.problem, self.lifted, config, cores)
        return own + sum(map(tiling.pass_cycles, copies + self._passes))

    def plan(self, config: Any, cores: int, cycles: float) -> Plan:
        return dataclasses.replace(self._plan, config=config, cores=cores, cycles=cycles)


_setup = functools.lru_cache(maxsize=4096)(_Setup)


def _setups(problem: Problem, epilogue: Epilogue, algorithm: str) -> list[_Setup]:
    """The ways in which an algorithm can take a convolution."""
    if _kernel(algorithm, problem).why_not(problem):
        return []
    kernels = [_kernel(algorithm, problem)]
    if algorithm == "implicit_gemm":
        kernels += [variant for variant in _VARIANTS if _takes(variant, problem, epilogue)]
    # A kernel makes stats only on tiles that divide the output, which may all be poor.
    ways = itertools.product(kernels, [False, True] if epilogue.stats else [False])
    return [_setup(problem, epilogue, algorithm, *way) for way in ways]


def _setup_of(plan: Plan) -> _Setup:
    own = (variant for variant in _VARIANTS if isinstance(plan.config, variant.Config))
    kernel = next(own, _kernel(plan.algorithm, plan.problem))
    return _setup(plan.problem, plan.epilogue, plan.algorithm, kernel, plan.separate_stats)


def _takes(variant: Any, problem: Problem, epilogue: Epilogue) -> bool:
    return epilogue == Epilogue() and not variant.why_not(problem)


def _contenders(problem: Problem) -> list[str]:
    """The algorithms that could be the fastest, which spares a search of the others' tiles."""
    if problem.is_depthwise and problem.dtype.itemsize > 1:
        return ["direct"]
    narrow = min(problem.group_channels, problem.group_features)
    names = ["implicit_gemm"] + ["direct"] * (narrow <= 4)
    return names + ["winograd"] * (narrow >= 64 and "winograd" in automatic(problem))


def automatic(problem: Problem) -> list[str]:
    """The kernels that "auto" may take, if they are measured to be the fastest."""
    # In float16, Winograd's transform can overflow where the sum itself does not.
    return [name for name in _KERNELS if (name, problem.dtype) != ("winograd", jnp.float16)]


def remembered(
    problem: Problem,
    epilogue: Epilogue,
    algorithm: str,
    device: Device,
    *,
    kernel_only: bool = False,
    shipped: bool = True,
) -> Plan | None:
    """The fastest plan that `algorithm` allows in the tuning cache, or else the shipped table."""
    allowed = [*automatic(problem), *["xla"] * (not kernel_only)]
    for path, choices in list(tuning.lookup(problem, epilogue, device))[: 1 + shipped]:
        wanted = allowed if algorithm == "auto" else [algorithm]
        if not (choice := next((c for c in choices if c.algorithm in wanted), None)):
            continue
        source = "the shipped table" if path == tuning.SHIPPED else "the tuning cache"
        if choice.algorithm == "xla":
            return Plan("xla", f"{source} has it as the fastest")
        plans = [
            setup.plan(config, device.cores, setup.cycles(config, device.cores))
            for setup in _setups(problem, epilogue, choice.algorithm)
            for config in setup.configs(device.cores)
            if tuning.matches(choice, config)
        ]
        if best := min(plans, key=lambda each: each.cycles, default=None):
            return dataclasses.replace(best, reason=f"{best.reason}; from {source}")
        shapes = " and ".join(map(str, problem.input_shapes))
        tuning.warn(f"the entry for {shapes} in {path} no longer fits. Run autotune to replace it")
    return None


def fastest_of_each(times: Mapping[Plan, float]) -> list[Plan]:
    """Each algorithm's fastest plan, the fastest first: a tuning file's entry."""
    best: dict[str, Plan] = {}
    for each in sorted(times, key=lambda each: times[each] * _handicap(each)):
        best.setdefault(each.algorithm, each)
    return list(best.values())


def _handicap(plan: Plan) -> float:
    return _WINOGRAD_MARGIN if plan.algorithm == "winograd" else 1


def _lift(epilogue: Epilogue, lone_axis: int) -> Epilogue:
    """The epilogue, with three spatial axes in each operand."""
    operands = [
        dataclasses.replace(operand, shape=(batch, *rewrite.lift(spatial, 1, lone_axis), features))
        for operand in epilogue.operands
        for batch, *spatial, features in [operand.shape]
    ]
    return dataclasses.replace(epilogue, operands=tuple(operands))
