"""Times the ways to run each convolution of a function, and remembers the fastest."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_conv._src.kernels import registry
from pallas_conv._src.planner import choose, limits, search, stored, tuning
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec import device
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.tools import trial
from pallas_conv._src.tools.explain import Explanation, convolutions, explanation
from pallas_conv._src.util.warnings import warn

_CANDIDATES = 10  # beside XLA
_BAR = 24  # characters


@dataclasses.dataclass(frozen=True)
class _Layer:
    call: Call
    types: Sequence[Any]  # of its arrays
    plans: Sequence[Plan]


def autotune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Times the candidates for each convolution in `fn(*args)`, XLA among them, on this GPU.

    The winners go to a file in the user's cache folder, or in `$PALLAS_CONV_CACHE_DIR`. Later calls
    use them, in this process and in others. A convolution that is in the file is not timed again.

    Args:
      fn: a JAX function. It is only traced: its convolutions run alone, on random data.
      *args: its arguments, as for `explain`.
      **kwargs: its keyword arguments.

    Returns:
      `explain(fn, *args, **kwargs)`, after tuning.
    """
    target, found = device.current(), convolutions(fn, *args, **kwargs)
    if not target.architecture or registry.why_off or device.why_auto_is_off():
        warn(f"there is nothing to tune: on {target.name}, every convolution runs on XLA")
        return explanation(found)

    layers = {}
    for eqn, _ in found:
        if eqn.primitive is primitive.conv_p and (layer := _layer(eqn, target)):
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
    """A convolution with its candidates, if there is a choice to make."""
    call = dataclasses.replace(eqn.params["call"], out_sharding=None)
    if call.algorithm == "xla" or call.interpret:
        return None
    # This reads no other process's entries, so that the job can still take what it finds.
    spec = primitive.spec_of(call, target)
    if limits.why_no_kernel(spec):
        return None
    usual = choose.modelled(spec, call.algorithm, may_yield=False)
    if not usual.kernel:
        return None
    named = usual.algorithm if call.algorithm == usual.algorithm else "auto"
    further = _further_algorithm(spec, named)
    is_tuned = stored.is_tuned(spec, choose.allowed_algorithms(spec, named, may_yield=True))
    if is_tuned and (further is None or stored.is_tuned(spec, [further])):
        return None

    # The entry will serve a plain "auto" too, so its candidates always run.
    spec = spec.replace(fast_math=False)
    best = _first_candidate(spec, "auto")
    plans = trial.shortlist(best, choose.automatic(spec), _CANDIDATES)
    if further and further != best.algorithm:
        plans += trial.shortlist(_first_candidate(spec, further), [further], _CANDIDATES)
    return _Layer(call, [var.aval for var in eqn.invars], list(dict.fromkeys(plans)))


def _further_algorithm(spec: Spec, named: str) -> str | None:
    """Returns the algorithm that the caller named, or that `fast_math` allows on this layer."""
    if named != "auto":
        return named
    if "winograd" in choose.automatic(spec) and any(search.ranked(spec, ["winograd"])):
        return "winograd"
    return None


def _first_candidate(spec: Spec, algorithm: str) -> Plan:
    shipped = stored.shipped_plan(spec, choose.allowed_algorithms(spec, algorithm, may_yield=False))
    return shipped or choose.modelled(spec, algorithm, may_yield=False)


def _rank(layer: _Layer, progress: "_Progress") -> list[Plan]:
    """Each algorithm's fastest plan among those that give XLA's values, the fastest first."""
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
