"""Joins a case to what was measured on it."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.survey import records
from benchmarks.survey.cases import Case
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.plan import Plan, setups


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
        plan = choose.modelled(self.case.spec(), "auto", may_yield)
        return self.kernels.get(plan) if plan.kernel else self.xla


def join(cases: Iterable[Case], path: Path) -> Iterator[Timed]:
    """Those of the cases for which the file has XLA and a kernel."""
    measured = records.load(path)
    for case in cases:
        times = measured.get(case.name, {})
        kernels = {plan: times[str(plan)] for plan in _timed_plans(case, times)}
        if kernels and "xla" in times:
            yield Timed(case, times["xla"], kernels)


def _timed_plans(case: Case, names: Iterable[str]) -> Iterator[Plan]:
    for setup in setups(case.spec()):
        wanted = {name for name in names if name.partition(" ")[0] == setup.kernel.name}
        for config in setup.kernel.candidates(setup.spec) if wanted else ():
            separate = setup.separate_stats, setup.separate_inputs
            name = str(Plan(setup.original, setup.kernel, config, *separate))
            if name in wanted and (plan := setup.plan(config)):
                yield plan
