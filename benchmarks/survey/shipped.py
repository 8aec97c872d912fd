"""Writes the package's table, from the cases on which the cost model is measured to be wrong."""

from collections.abc import Iterable

from benchmarks.survey.timed import Timed
from pallas_conv._src.planner import choose, tuning
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec.device import SM90

_WORTH_AN_ENTRY = 1.03  # less is within the spread between runs


def write(timed: Iterable[Timed]) -> int:
    """Replaces the table, and returns the number of its entries."""
    entries = [_ranked(each) for each in timed if each.has_xla and _is_wrong(each)]
    path = tuning.shipped_path(SM90)
    path.unlink()
    tuning.save(path, [plan for entry in entries for plan in entry])
    return len(entries)


def _is_wrong(timed: Timed) -> bool:
    """Whether the model is wrong between XLA and a kernel, or in its choice of kernel."""
    return any(
        (timed.modelled(may_fall_back, fast_math) or 0)
        > _WORTH_AN_ENTRY * timed.best(may_fall_back, fast_math)
        for may_fall_back in (True, False)
        for fast_math in (True, False)
    )


def _ranked(timed: Timed) -> list[Plan]:
    return choose.fastest_of_each(timed.kernels | {Plan(timed.case.spec()): timed.xla})
