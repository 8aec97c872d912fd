"""Joins a case to what was measured on it."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.survey import records
from benchmarks.survey.cases import Case
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.choose import Plan
from pallas_conv._src.spec.device import H100


@dataclasses.dataclass(frozen=True)
class Timed:
    case: Case
    xla: float  # microseconds
    kernels: dict[Plan, float]  # of those plans that the kernels still have

    @property
    def best(self) -> float:
        return min(self.xla, *self.kernels.values())

    def modelled(self, may_yield: bool) -> float | None:
        """The time of the cost model's choice, if that was timed. It may yield to XLA."""
        call = self.case.call
        plan = choose.modelled(call.problem, call.epilogue, "auto", H100.cores, not may_yield)
        times = {records.key(each): time for each, time in self.kernels.items()}
        return self.xla if plan.algorithm == "xla" else times.get(records.key(plan))


def join(cases: Iterable[Case], path: Path) -> Iterator[Timed]:
    """Those of the cases for which the file has XLA and a kernel."""
    measured = records.load(path)
    for case in cases:
        times, call = measured.get(case.name, {}), case.call
        kernels = {
            plan: times[records.key(plan)]
            for name in dict.fromkeys(key.split()[0] for key in times if key != "xla")
            for plan in choose.candidates(
                call.problem, call.epilogue, name, H100.cores, sys.maxsize
            )
            if records.key(plan) in times
        }
        if kernels and "xla" in times:
            yield Timed(case, times["xla"], kernels)
