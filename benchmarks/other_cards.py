"""`python -m benchmarks.other_cards`: times the other cards' kernels on a Hopper GPU."""

import argparse
import collections
import dataclasses
import functools
import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.common import table
from benchmarks.layers import cases as layers
from benchmarks.layers.passes import USUAL
from benchmarks.survey import cases, measure
from benchmarks.survey.cases import Case
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec import device

_OVER_HOPPER = "all, over Hopper's kernels"


class Times(NamedTuple):
    xla: float
    hopper: float
    own: float  # the other cards' kernels, as planned for this GPU's multiprocessors
    card: float


def entrants(card: str, case: Case) -> list[Plan]:
    """In the order of `Times`. Each is a kernel's, whether or not "auto" would take it."""
    hopper = case.spec(device.current())
    own = dataclasses.replace(case, kernels="sm80").spec(device.current())
    plans = [
        choose.plan(hopper, "auto", interpret=True),
        choose.modelled(own, "auto", may_fall_back=False),  # the shipped table has Hopper's tiles
        choose.plan(case.call.spec(device.named(card)), "auto", interpret=True),
    ]
    return [Plan(hopper), *(plan.replace(interpret=False) for plan in plans)]


def chosen_cases() -> list[Case]:
    """The layer benchmark's, but for those that only Hopper has on tensor cores."""
    names = {layer.name for layer in layers.load() if layer.precision != "highest"}
    return [case for case in cases.load("benchmark") if case.name.split()[0] in names]


def report(times: Mapping[str, Times], side: str) -> str:
    """Geometric means of one side's speed: over XLA's in each pass, and over Hopper's."""
    families = {layer.name: layer.family for layer in layers.load()}
    cells = collections.defaultdict(list)
    for case, each in times.items():
        (layer, which), time = case.split(), getattr(each, side)
        cells[families[layer], which].append(each.xla / time)
        cells[families[layer], "all"].append(each.xla / time)
        cells[families[layer], _OVER_HOPPER].append(each.hopper / time)

    def mean(ratios: Sequence[float]) -> str:
        return f"{statistics.geometric_mean(ratios):.2f}×" if ratios else ""

    columns = [*USUAL, "all", _OVER_HOPPER]
    rows = [
        [family, *(mean(cells[family, column]) for column in columns)]
        for family in dict.fromkeys(families.values())
    ]
    return table.markdown(["family", *columns], rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.other_cards", description=__doc__)
    parser.add_argument("card", nargs="?", default="RTX 4090", help="default: RTX 4090")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--tuners", type=int, default=1, help="layers that XLA may tune at once")
    args = parser.parse_args(argv)
    try:
        card = device.named(args.card)
    except ValueError as error:
        parser.error(str(error))
    if not (card.architecture and card.architecture.takes("direct.fprop.sm80")):
        parser.error(f"card must have compute capability 8.x or 12.x; got {args.card!r}")
    if not device.current().hopper:
        parser.exit(1, "this needs a Hopper GPU\n")

    chosen, times = {case.name: case for case in chosen_cases()}, {}
    work = functools.partial(entrants, args.card)
    for found in measure.measure_all(list(chosen.values()), work, args.jobs, args.tuners):
        for name, microseconds in found:
            print(f"{name}: {microseconds}", flush=True)
            plans = list(map(str, work(chosen[name])))
            # A plan with wrong values is left out, with a warning.
            if microseconds.keys() == set(plans):
                times[name] = Times(*(microseconds[plan] for plan in plans))
    for side, target in (("own", "this GPU"), ("card", card.name)):
        print(f"\nAs planned for {target}:\n\n{report(times, side)}")
    return int(len(times) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
