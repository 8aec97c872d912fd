"""Fits the cost model's rates to measured times."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize  # type: ignore[import-untyped]

from benchmarks.survey.timed import Timed
from pallas_conv._src.planner import xla_cost
from pallas_conv._src.planner.plan import Plan, setup
from pallas_conv._src.spec.rates import Rates
from pallas_conv._src.spec.spec import Spec

type Errors = Callable[[Timed, Rates], np.ndarray]

_ORDER = 3  # ranking a layer's plans matters so much more than the size of their times
_INERTIA = 0.25  # keeps a constant that the times say little about near its value
_REACH = 1.0  # and none moves by more than this logarithm in one fit
_OUTLIER = 0.15
_STEPS = 6  # of the optimiser, for each group of constants


def fit(timed: Sequence[Timed], rates: Rates, kernels: str = "sm90") -> Rates:
    """One group of constants after another: those that all kernels share, and each kernel's."""
    if kernels == "sm80":
        return fit_group(rates, "sm80", timed, kernel_errors)
    groups = [field.name for field in dataclasses.fields(rates)]
    of_kernels = [name for name in groups if name not in ("physical", "common", "sm80", "xla")]
    for group in ("common", *of_kernels, "common"):
        rates = fit_group(rates, group, timed, kernel_errors)
    return fit_group(rates, "xla", timed, xla_errors)


def fit_group(rates: Rates, group: str, timed: Sequence[Timed], errors: Errors) -> Rates:
    start = dataclasses.asdict(getattr(rates, group))

    def scaled(logs: np.ndarray, digits: int = 17) -> Rates:
        pairs = zip(start.items(), np.exp(logs), strict=True)
        values = {name: float(f"{value * factor:.{digits}g}") for (name, value), factor in pairs}
        return dataclasses.replace(rates, **{group: type(getattr(rates, group))(**values)})

    def residuals(logs: np.ndarray) -> np.ndarray:
        trial = scaled(logs)
        return np.concatenate([_INERTIA * logs, *(errors(each, trial) for each in affected)])

    unchanged = np.zeros(len(start))
    nudged = scaled(unchanged + 0.1)
    affected = [each for each in timed if any(errors(each, rates) != errors(each, nudged))]
    found = optimize.least_squares(
        residuals,
        unchanged,
        bounds=(-_REACH, _REACH),
        loss="soft_l1",
        f_scale=_OUTLIER,
        max_nfev=_STEPS,
    )
    return scaled(found.x, digits=3)


def kernel_errors(timed: Timed, rates: Rates) -> np.ndarray:
    """In logarithms: each plan's own error, and that common to all. Fast plans weigh most."""
    spec = _as_timed(timed, rates)
    measured = np.array(list(timed.kernels.values()))
    estimated = np.array([_cycles(plan, spec) for plan in timed.kernels])
    errors = np.log(estimated / rates.physical.cycles_per_microsecond / measured)
    weights = (measured.min() / measured) ** 2
    common = np.average(errors, weights=weights)
    share = min(1, 6 / len(errors)) ** 0.5  # or a layer with many timed plans would rule
    return np.append(_ORDER * share * weights * (errors - common), common)


def xla_errors(timed: Timed, rates: Rates) -> np.ndarray:
    """The estimate matters only where XLA comes near the kernels, or is estimated to."""
    if not timed.has_xla:
        return np.zeros(1)
    cycles = xla_cost.cycles(_as_timed(timed, rates))
    estimated = cycles / rates.physical.cycles_per_microsecond
    nearness = min(1, min(timed.kernels.values()) / min(estimated, timed.xla))
    return np.array([2 * nearness * np.log(estimated / timed.xla)])


def _as_timed(timed: Timed, rates: Rates) -> Spec:
    """With these rates, and the bandwidth of the card that it was timed on."""
    spec, memory = timed.case.spec(), rates.physical.memory_bytes * timed.bandwidth
    physical = dataclasses.replace(rates.physical, memory_bytes=memory)
    rates = dataclasses.replace(rates, physical=physical)
    architecture = dataclasses.replace(spec.architecture, rates=rates)
    return spec.replace(device=dataclasses.replace(spec.device, architecture=architecture))


def _cycles(plan: Plan, spec: Spec) -> float:
    again = setup(spec, plan.setup.kernel, plan.separate_stats, plan.separate_inputs).plan(
        plan.config
    )
    assert again is not None  # what fits does not depend on the rates
    return again.cycles
