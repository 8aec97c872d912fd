"""What runs a convolution: a kernel with its configuration, or XLA."""

import dataclasses
import functools
import itertools
import math
from typing import Any

from pallas_conv._src.kernels import cost, registry, unfitted
from pallas_conv._src.kernels.kernel import AnyKernel
from pallas_conv._src.kernels.rewrites import (
    dilation,
    long_filters,
    padding,
    patches,
    rewrite,
    unread,
    upsampling,
)
from pallas_conv._src.kernels.rewrites.rewrite import Copy, Rewrite
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.problem import MAX_ELEMENTS, PaddingMode, Problem
from pallas_conv._src.spec.prologue import NO_PROLOGUES, NO_WORK, InputWork
from pallas_conv._src.spec.spec import Spec

ALGORITHMS = ("auto", "implicit_gemm", "direct", "winograd", "xla")
_SEPARATE_NOTES = {
    "lhs": "XLA runs the prologue first",
    "rhs": "XLA runs dy's prologue first",
    "operands": "XLA joins the operands first",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: Spec
    kernel: AnyKernel | None = None  # or XLA
    config: Any = None
    separate_stats: bool = False  # XLA makes the epilogue's stats, after the kernel
    separate_inputs: InputWork = NO_WORK  # and does this, before it
    interpret: bool = False
    reason: str = dataclasses.field(default="", compare=False)
    cycles: float = dataclasses.field(default=0, compare=False)  # as estimated

    @property
    def algorithm(self) -> str:
        return self.kernel.algorithm if self.kernel else "xla"

    @property
    def setup(self) -> "Setup":
        assert self.kernel is not None
        return setup(self.spec, self.kernel, self.separate_stats, self.separate_inputs)

    @property
    def decisions(self) -> dict[str, Any]:
        fields = dataclasses.fields(self.config) if self.kernel else ()
        return {field.name: getattr(self.config, field.name) for field in fields}

    @property
    def stated_decisions(self) -> dict[str, Any]:
        """Without those that go without saying."""
        implied = self.kernel.implied.items() if self.kernel else ()
        return dict(each for each in self.decisions.items() if each not in implied)

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        """Its name in warnings and in the survey's file."""
        words = [self.kernel.name if self.kernel else "xla"]
        words += [f"{name}={value}" for name, value in self.stated_decisions.items()]
        if self.separate_stats:
            words.append("separate_stats")
        words += [f"separate_{name}" for name in sorted(self.separate_inputs)]
        return " ".join(words)


class Setup:
    """A convolution as one kernel is to be given it."""

    def __init__(
        self, original: Spec, kernel: AnyKernel, separate_stats: bool, separate_inputs: InputWork
    ) -> None:
        self.original, self.kernel = original, kernel
        self.separate_stats, self.separate_inputs = separate_stats, separate_inputs
        self._rest = original.without(separate_inputs)
        if separate_stats:
            self._rest = self._rest.replace(epilogue=self._rest.epilogue.without_stats())

        problem = original.problem
        self.outer = _outer_rewrite(problem, kernel)
        self.separate_epilogue = self.outer.moves_result and self._rest.epilogue != Elementwise()
        if self.separate_epilogue:  # XLA runs it, on sums that are not rounded yet
            unrounded = dataclasses.replace(problem, out_dtype=problem.acc_dtype)
            self.outer = _outer_rewrite(unrounded, kernel)
        self.fused = self.outer.applied_to(self._rest)  # all that is left to the kernel

        folded = upsampling.fold_upsampling(self.fused.problem)
        self._three_axes = folded.then(rewrite.three_axes, kernel.signal_axis)
        self._lifted = self._three_axes.applied_to(self.fused).replace(prologues=NO_PROLOGUES)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the kernel cannot take it, if it cannot."""
        if reason := self.kernel.why_not(self._lifted):
            return reason
        if max(self.outer.largest, self.rewrite.largest) > MAX_ELEMENTS:  # unlike the caller's
            return f"an array has 2³¹ elements or more once {' and '.join(self._copy_notes)}"
        if self._rest.epilogue.stats and (self.spec.problem.spreads_nan or self.separate_epilogue):
            return "it makes no stats"
        if self._rest.input_work and not self._fuses_input_work:
            return "it does not take such a prologue"
        return None

    @property
    def _fuses_input_work(self) -> bool:
        # What works on an array that a rewrite copies is lost on the way.
        if len(self.spec.input_work) < len(self._rest.input_work) or self.spec.problem.spreads_nan:
            return False
        return self.kernel.fuses_input_work(self.spec)

    @functools.cached_property
    def rewrite(self) -> Rewrite:
        """From `fused` to `spec`."""
        return self._three_axes.then(lambda _: self.kernel.rewrite(self._lifted))

    @functools.cached_property
    def spec(self) -> Spec:
        """What the kernel sees."""
        return self.rewrite.applied_to(self.fused)

    @functools.cached_property
    def cycles_around(self) -> float:
        """Those of the call's other kernels, which XLA writes."""
        spec, problem = self.original, self.original.problem
        rate = spec.coefficients[cost.Common].rewrite_traffic
        traffics = [copy.traffic for copy in self._copies if copy.traffic]
        if self.separate_epilogue:
            sums = math.prod(problem.result_shape) * problem.acc_dtype.itemsize
            traffics.append(sums + sum(each.bytes for each in self._rest.epilogue.operands))
        total = sum(cost.pass_cycles(spec, rate * traffic) for traffic in traffics)
        total += cost.input_work_cycles(spec, self.separate_inputs)
        if self.separate_stats:
            total += cost.separate_stats_cycles(spec)
        # Where no kernel reads them in place, XLA has the same transposes, and neither counts them.
        if self._is_transposed and any(s.kernel.reads_channels_first for s in setups(spec)):
            for shape in (problem.x_shape, problem.y_shape):
                total += cost.pass_cycles(spec, 2 * math.prod(shape) * problem.dtype.itemsize)
        return total

    @functools.cached_property
    def _as_fitted(self) -> tuple[Spec, float]:
        return unfitted.as_fitted(self.spec, tensor_cores=self.kernel.algorithm != "direct")

    def min_cycles(self, config: Any) -> float:
        """A quick lower bound on those of the plan with this configuration."""
        fitted, slowdown = self._as_fitted
        return slowdown * self.kernel.min_cycles(fitted, config) + self.cycles_around

    def plan(self, config: Any) -> Plan | None:
        """The plan with this configuration, if that fits the GPU."""
        if (allocation := self.kernel.allocate(self.spec, config)) is None:
            return None
        fitted, slowdown = self._as_fitted
        cycles = slowdown * self.kernel.cycles(fitted, config, allocation) + self.cycles_around
        separate = self.separate_stats, self.separate_inputs
        return Plan(self.original, self.kernel, config, *separate, False, self._reason, cycles)

    @functools.cached_property
    def _reason(self) -> str:
        notes = [self.kernel.summary, *self._copy_notes]
        if self._is_transposed:
            notes.append("the arrays are transposed around it")
        notes += [_SEPARATE_NOTES[name] for name in sorted(self.separate_inputs)]
        if self.separate_epilogue:
            notes.append("XLA runs the epilogue afterwards")
        if self.separate_stats:
            notes.append("XLA sums over the pixels afterwards")
        return "; ".join(notes)

    @property
    def _copies(self) -> tuple[Copy, ...]:
        return self.outer.copies + self.rewrite.copies

    @property
    def _copy_notes(self) -> list[str]:
        return list(dict.fromkeys(copy.note for copy in self._copies))

    @property
    def _is_transposed(self) -> bool:
        return self.original.problem.channels_first and not self.kernel.reads_channels_first


setup = functools.lru_cache(maxsize=4096)(Setup)


def _outer_rewrite(problem: Problem, kernel: AnyKernel) -> Rewrite:
    """One that goes around all of a plan's launches, so that a NaN fallback has the same arrays."""
    if problem.padding_mode != PaddingMode.ZEROS:
        if kernel.takes_padding_modes and _pads_in_place(problem):
            return Rewrite(problem)
        return padding.copy_padding(problem).then(_outer_rewrite, kernel)
    found = None
    if not problem.is_upsampled:
        found = dilation.split_dilation(problem)
        if not found and kernel.algorithm == "implicit_gemm":
            found = long_filters.fold_long_filter(problem) or patches.fold_patches(problem)
    if found and found.largest <= MAX_ELEMENTS:
        return unread.zero_unread(problem).then(lambda _: found)
    return unread.zero_unread(problem)


def _pads_in_place(problem: Problem) -> bool:
    if problem.computes == "dx":
        return padding.is_cyclic(problem)
    return problem.computes == "y" or all(map(unread.reads_every_pixel, problem.axes))


def kernels_for(spec: Spec, algorithm: str | None = None) -> list[AnyKernel]:
    """Those for its pass and its device, of any algorithm unless one is named."""
    return [
        kernel
        for kernel in registry.KERNELS
        if (spec.architecture.takes(kernel.name) or spec.architecture.has_spare(kernel.name))
        and spec.problem.computes in kernel.passes
        and algorithm in (None, kernel.algorithm)
    ]


def setups(spec: Spec, algorithm: str | None = None) -> list[Setup]:
    """Every way in which a kernel can take a convolution."""
    # Stats cost registers and instructions, and for each image they leave only some tiles.
    stats = (False, True) if spec.epilogue.stats else (False,)
    work = sorted(spec.input_work)
    subsets = [frozenset(c) for n in range(len(work) + 1) for c in itertools.combinations(work, n)]
    every = itertools.product(kernels_for(spec, algorithm), stats, subsets)
    return [each for each in (setup(spec, *way) for way in every) if not each.obstacle]
