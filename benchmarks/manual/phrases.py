"""The figures that stand in the manual's sentences."""

import functools
import statistics
from collections.abc import Callable

from benchmarks.manual import tables
from benchmarks.manual.parts import FILTER_XLA_SECONDS, PARTS
from benchmarks.manual.stored import Stored
from benchmarks.manual.tables import NOT_MEASURED, ratio

_LOSS = 0.97  # a speed-up nearer to 1 is within the noise of the timing


def _model_count(stored: Stored) -> str:
    timed, total = len(tables.model_speedups(stored)), len(PARTS["models"].names)
    return str(total) if timed == total else f"{timed} of {total}"


def _model_range(stored: Stored) -> str:
    speedups = tables.model_speedups(stored).values()
    return f"{ratio(min(speedups))} to {ratio(max(speedups))}" if speedups else NOT_MEASURED


def _model_median(stored: Stored) -> str:
    speedups = tables.model_speedups(stored).values()
    return ratio(statistics.median(speedups)) if speedups else NOT_MEASURED


def _extra_start_up(kind: str, stored: Stored) -> str:
    """Returns how much longer ResNet-50's training step takes to start than on XLA."""
    entry = stored.entries("start-up").get("resnet50_train")
    if entry is None or entry["failure"]:
        return NOT_MEASURED
    return f"{entry[kind]['ours'] - entry[kind]['xla']:.1f} s"


def _layer_mean(stored: Stored) -> str:
    mean = tables.mean_speedup(tables.layer_rows(stored, "layers"))
    return ratio(mean) if mean else NOT_MEASURED


def _layer_outcomes(stored: Stored) -> str:
    """Returns a sentence that counts the passes that do not gain."""
    rows = tables.layer_rows(stored, "layers")
    on_xla = sum(row.algorithm == "xla" for row in rows)
    speedups = [row.speedup for row in rows if row.speedup and row.algorithm != "xla"]
    if not speedups:
        return NOT_MEASURED
    losses = sum(speedup < _LOSS for speedup in speedups)
    failures = sum(bool(row.failure) for row in rows)
    return (
        f"Of the {len(rows)} passes, the planner leaves {on_xla or 'none'} to XLA, and its kernel "
        f"is over {1 - _LOSS:.0%} slower than XLA on {losses or 'none'}. "
        f"The least speed-up is {ratio(min(speedups))}×."
        + (f" The check failed on {failures}, which the means leave out." if failures else "")
    )


def _tuners(part: str, stored: Stored) -> str:
    count = stored.tuners.get(part, 1)
    return "one program at a time" if count == 1 else f"up to {count} programs at once"


PHRASES: dict[str, Callable[[Stored], str]] = {
    "card": lambda stored: stored.machine.card,
    "jax_version": lambda stored: stored.machine.jax_version,
    "cores": lambda stored: str(stored.machine.cores),
    "date": lambda stored: stored.date,
    "model_count": _model_count,
    "model_range": _model_range,
    "model_median": _model_median,
    "model_tuners": functools.partial(_tuners, "models"),
    "float32_tuners": functools.partial(_tuners, "float32"),
    "extra_cold": functools.partial(_extra_start_up, "cold"),
    "extra_warm": functools.partial(_extra_start_up, "warm"),
    "layer_count": lambda stored: str(len(stored.entries("layers"))),
    "layer_mean": _layer_mean,
    "layer_outcomes": _layer_outcomes,
    "layer_tuners": functools.partial(_tuners, "layers"),
    "filter_tuners": functools.partial(_tuners, "filters"),
    "filter_limit": lambda _: f"{FILTER_XLA_SECONDS} s",
}
