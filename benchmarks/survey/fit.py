"""Fits the constants in `kernels/rates.py` to measured times."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import optimize  # type: ignore[import-untyped]

from benchmarks.survey.timed import Timed
from pallas_conv._src.kernels import rates
from pallas_conv._src.planner import choose, xla_cost
from pallas_conv._src.spec.device import H100

_KERNELS = (rates.Gemm, rates.GemmDw, rates.Direct, rates.DirectDw, rates.Winograd)
_ORDER = 3  # ranking a layer's plans matters so much more than the size of their times
_INERTIA = 0.25  # keeps a constant that the times say little about near its value
_REACH = 1.0  # and none moves by more than this logarithm in one fit
_OUTLIER = 0.15
_STEPS = 6  # of the optimiser, for each group of constants


def fit(timed: Sequence[Timed]) -> None:
    """Changes the rates in this process."""
    for group in (rates.Shared, *_KERNELS, rates.Shared):
        _fit_group(group, timed, _kernel_errors)
    _fit_group(rates.Xla, timed, _xla_errors)


def save() -> None:
    path = Path(rates.__file__)
    lines, group = [], None
    for line in path.read_text().splitlines(keepends=True):
        if heading := re.match(r"class (\w+):", line):
            group = getattr(rates, heading[1])
        elif constant := re.match(r"    (\w+) = [\d.]+(.*)", line):
            value = np.format_float_positional(getattr(group, constant[1]), trim="-")
            line = f"    {constant[1]} = {value}{constant[2]}\n"
        lines.append(line)
    path.write_text("".join(lines))


def _fit_group(group: type, timed: Sequence[Timed], errors: Callable[[Timed], np.ndarray]) -> None:
    start = {name: value for name, value in vars(group).items() if not name.startswith("_")}

    def assign(logs: np.ndarray, digits: int = 17) -> None:
        for (name, value), factor in zip(start.items(), np.exp(logs), strict=True):
            setattr(group, name, float(f"{value * factor:.{digits}g}"))

    def residuals(logs: np.ndarray) -> np.ndarray:
        assign(logs)
        return np.concatenate([_INERTIA * logs, *map(errors, affected)])

    before, unchanged = list(map(errors, timed)), np.zeros(len(start))
    assign(unchanged + 0.1)
    affected = [each for each, old in zip(timed, before, strict=True) if any(errors(each) != old)]
    found = optimize.least_squares(
        residuals,
        unchanged,
        bounds=(-_REACH, _REACH),
        loss="soft_l1",
        f_scale=_OUTLIER,
        max_nfev=_STEPS,
    )
    assign(found.x, digits=3)


def _kernel_errors(timed: Timed) -> np.ndarray:
    """In logarithms: each plan's own error, and that common to all. Fast plans weigh most."""
    measured = np.array(list(timed.kernels.values()))
    estimated = np.array(list(map(choose.estimate, timed.kernels)))
    errors = np.log(estimated / rates.CYCLES_PER_MICROSECOND / measured)
    weights = (measured.min() / measured) ** 2
    common = np.average(errors, weights=weights)
    share = min(1, 6 / len(errors)) ** 0.5  # or a layer with many timed plans would rule
    return np.append(_ORDER * share * weights * (errors - common), common)


def _xla_errors(timed: Timed) -> np.ndarray:
    """The estimate matters only where XLA comes near the kernels, or is estimated to."""
    call = timed.case.call
    estimated = (
        xla_cost.cycles(call.problem, call.epilogue, H100.cores) / rates.CYCLES_PER_MICROSECOND
    )
    nearness = min(1, min(timed.kernels.values()) / min(estimated, timed.xla))
    return np.array([2 * nearness * np.log(estimated / timed.xla)])
