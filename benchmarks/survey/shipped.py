"""Writes the package's table, from the cases on which the cost model is measured to be wrong."""

import itertools
from collections.abc import Iterable

from benchmarks.survey.timed import Timed
from pallas_conv._src.planner import choose, entries, tuning
from pallas_conv._src.planner.entries import Entry
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec.device import SM90

_WORTH_AN_ENTRY = 1.03  # less is within the spread between runs
_SETTINGS = list(itertools.product((True, False), repeat=2))  # `may_fall_back` and `fast_math`


def write(timed: Iterable[Timed]) -> int:
    """Replaces the table, and returns the number of its entries."""
    found = {  # once for a layer that several networks have
        entries.key_of(each.case.spec()): entry
        for each in timed
        if each.has_xla and (entry := _entry(each))
    }
    path = tuning.shipped_path(SM90)
    path.unlink()
    tuning.save(path, list(found.values()))
    return len(found)


def _entry(timed: Timed) -> Entry | None:
    """Returns a case's new entry. While a choice of the model is not timed, the old one stays."""
    spec = timed.case.spec()
    modelled = {setting: timed.modelled(*setting) for setting in _SETTINGS}
    if None in modelled.values() and (choices := tuning.shipped(spec)):
        return entries.entry_of(spec, choices)
    if any((time or 0) > _WORTH_AN_ENTRY * timed.best(*each) for each, time in modelled.items()):
        ranked = choose.fastest_of_each(timed.kernels | {Plan(spec): timed.xla})
        [entry] = entries.from_plans(ranked)
        return entry
    return None
