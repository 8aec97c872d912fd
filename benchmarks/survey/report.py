"""How good the cost model's choices are, beside the best that was timed and beside XLA."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.common import table
from benchmarks.survey.timed import Timed

_HEADER = ("set", "cases", "not timed", "on XLA", "over the best", "speed-up", "least speed-up")
_WORST = 5


def report(sets: Mapping[str, Sequence[Timed]]) -> str:
    """The shipped table and the cache play no part. A choice that was not timed is left out."""
    lines, notes = [], []
    for name, timed in sets.items():
        compared = (each for each in timed if each.has_xla)
        chosen = [(each, time) for each in compared if (time := each.modelled(may_fall_back=True))]
        if not chosen:
            continue
        speedups = sorted((each.xla / time, each.case.name) for each, time in chosen)
        counts = len(timed), len(timed) - len(chosen), sum(t == each.xla for each, t in chosen)
        regret = statistics.mean(time / each.best() for each, time in chosen) - 1
        mean = statistics.geometric_mean(speedup for speedup, _ in speedups)
        ratios = (f"{ratio:.2f}×" for ratio in (mean, speedups[0][0]))
        lines.append([name, *map(str, counts), f"{regret:.1%}", *ratios])
        notes += [f"- {case}: {ratio:.2f}×" for ratio, case in speedups[:_WORST] if ratio < 1]
    return "\n\n".join([table.markdown(_HEADER, lines), "\n".join(notes)]) + "\n"
