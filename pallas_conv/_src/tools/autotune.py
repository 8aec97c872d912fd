"""Times the plans for each convolution and pool of a function, and stores the fastest."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_conv._src.compile.operation import AnyCall, call_in, operation_of
from pallas_conv._src.kernels import registry
from pallas_conv._src.kernels.algorithms import ALGORITHMS
from pallas_conv._src.planner import choose, search, stored, tuning
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec import device
from pallas_conv._src.tools import trial
from pallas_conv._src.tools.explain import Explanation, explanation, operations
from pallas_conv._src.util.warnings import warn

_CANDIDATES = 10  # beside XLA
_BAR = 24  # characters


@dataclasses.dataclass(frozen=True)
class _Layer:
    call: AnyCall
    types: Sequence[Any]  # of its arrays
    plans: Sequence[Plan]


def autotune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Times the candidates for each convolution and pool in `fn(*args)`, XLA among them.

    The fastest go to a file in the user's cache folder, or in `$PALLAS_CONV_CACHE_DIR`. Later calls
    use them, in this process and in others. A layer that is in the file is not timed again.

    Args:
      fn: a JAX function. It is only traced: its layers run alone on this GPU, on random data.
      *args: its arguments, as for `explain`.
      **kwargs: its keyword arguments.

    Returns:
      `explain(fn, *args, **kwargs)`, after tuning.
    """
    target, found = device.current(), operations(fn, args, kwargs)
    if not target.architecture or registry.why_off or device.why_auto_is_off():
        warn(f"there is nothing to tune: on {target.name}, every convolution runs on XLA")
        return explanation(found)

    layers = {}
    for eqn in {call: eqn for eqn, _ in found if (call := call_in(eqn))}.values():
        if layer := _layer(eqn, target):
            layers[tuple(layer.plans)] = layer
    progress = _Progress(sum(len(layer.plans) for layer in layers.values()))
    try:
        with jax.set_mesh(None):
            for layer in layers.values():
                if ranked := _rank(layer, progress):
                    tuning.remember(ranked)
    finally:
        if layers:  # JAX would go on with the programs that it has compiled
            jax.clear_caches()
    return explanation(found)


def _layer(eqn: Any, target: device.Device) -> _Layer | None:
    """Returns an operation with its candidates, if there is a choice to make."""
    operation = operation_of(call_in(eqn))
    call = operation.essential(call_in(eqn))
    # This reads no other process's entries, so that the job can still take what it finds.
    spec = call.spec(target)
    if call.interpret or not (
        choose.may_take_kernel(spec, call.algorithm) and stored.is_tunable(spec)
    ):
        return None
    usual = choose.modelled(spec, call.algorithm, may_fall_back=False)
    if not usual.kernel:
        return None
    named = usual.algorithm if call.algorithm == usual.algorithm else "auto"
    # The entry will serve a plain "auto" too, so that one's algorithms always run.
    plain = [name for name in choose.automatic(spec) if not ALGORITHMS[name].needs_fast_math]
    further = [named] if named != "auto" else _allowed_by_fast_math(spec)
    is_tuned = stored.is_tuned(spec, choose.allowed_algorithms(spec, named, may_fall_back=True))
    if is_tuned and all(stored.is_tuned(spec, [name]) for name in further):
        return None

    best = _first_candidate(spec, "auto", plain) or usual
    plans = trial.shortlist(best, plain, _CANDIDATES)
    for name in further:
        if name != best.algorithm and (first := _first_candidate(spec, name, [name])):
            plans += trial.shortlist(first, [name], _CANDIDATES)
    return _Layer(call, [var.aval for var in eqn.invars], list(dict.fromkeys(plans)))


def _allowed_by_fast_math(spec: Any) -> list[str]:
    names = [name for name in choose.automatic(spec) if ALGORITHMS[name].needs_fast_math]
    return [name for name in names if any(search.ranked(spec, [name]))]


def _first_candidate(spec: Any, algorithm: str, among: Sequence[str]) -> Plan | None:
    """Returns the plan of these algorithms that a call of `algorithm` would take untuned."""
    modelled = (each for each in choose.by_estimate(spec, algorithm) if each.algorithm in among)
    return stored.shipped_plan(spec, among) or next(modelled, None)


def _rank(layer: _Layer, progress: "_Progress") -> list[Plan]:
    """Returns each algorithm's fastest plan that gives XLA's values, the fastest first."""
    race = trial.Trial(layer.call, layer.types)
    for plan in layer.plans:
        race.enter(plan)
        progress.advance()
    times = race.run()
    return choose.fastest_of_each(times) if len(times) > 1 else []


@dataclasses.dataclass
class _Progress:
    """A bar on standard error."""

    total: int
    done: int = 0

    def advance(self) -> None:
        self.done += 1
        bar = "#" * (_BAR * self.done // self.total)
        line = f"\rautotune [{bar:.<{_BAR}}] {self.done}/{self.total} candidates"
        print(line, end="\n" if self.done == self.total else "", file=sys.stderr, flush=True)
