"""Chooses what runs a convolution: a kernel and its configuration, or XLA and the reason."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp

from pallas_conv._src.jax_compat import private
from pallas_conv._src.kernels import registry
from pallas_conv._src.planner import execute, limits, search, stored, xla_cost
from pallas_conv._src.planner.entries import Choice
from pallas_conv._src.planner.plan import ALGORITHMS, Plan, kernels_for, setup
from pallas_conv._src.spec import device
from pallas_conv._src.spec.spec import Spec

_MAX_CYCLES = 2**36  # kernels count their steps in int32, and a step takes over 32


def plan(
    spec: Spec, algorithm: str, interpret: bool = False, tuned: Sequence[Choice] | None = None
) -> Plan:
    """The best way to run a convolution. A named algorithm that cannot raises a `ValueError`.

    `tuned` stands in for the tuning cache's entry.
    """
    if algorithm == "xla":
        return Plan(spec, reason="it was asked for")
    if obstacle := _why_no_kernel(spec, algorithm):
        return _on_xla(spec, algorithm, obstacle)
    if interpret and (reason := private.why_lost("interpreter")):
        return _on_xla(spec, algorithm, f"the interpreter is off, because {reason}")
    allowed = allowed_algorithms(spec, algorithm, may_yield=not interpret)
    chosen = stored.plan(spec, allowed, stored.tuned(spec) if tuned is None else tuned)
    chosen = chosen or modelled(spec, algorithm, may_yield=not interpret)
    return chosen.replace(interpret=interpret) if chosen.kernel else chosen


def may_take_kernel(spec: Spec, algorithm: str) -> bool:
    """As far as can be told without a search."""
    return algorithm != "xla" and not _why_no_kernel(spec, algorithm)


def _why_no_kernel(spec: Spec, algorithm: str) -> str | None:
    if algorithm == "auto" and (reason := device.why_auto_is_off()):
        return reason
    return registry.why_off or limits.why_no_kernel(spec)


def modelled(spec: Spec, algorithm: str, may_yield: bool) -> Plan:
    """The cost model's own choice. If it `may_yield`, "auto" can take XLA for its speed."""
    # One search serves a card under any of its names.
    unnamed = spec.replace(device=dataclasses.replace(spec.device, name=""))
    return _modelled(unnamed, algorithm, may_yield).replace(spec=spec)


@functools.lru_cache(maxsize=4096)
def _modelled(spec: Spec, algorithm: str, may_yield: bool) -> Plan:
    may_yield &= algorithm == "auto"
    if may_yield and xla_cost.is_faster(spec, 0):  # which spares the search
        return _yielded(spec)
    if not (best := next(by_estimate(spec, algorithm), None)):
        return _on_xla(spec, algorithm, _obstacle(spec, algorithm))
    if best.cycles > _MAX_CYCLES:
        return _on_xla(spec, algorithm, "a kernel would run for most of a minute")
    # XLA would transpose such arrays for its tensor cores.
    in_place = best.setup.kernel.reads_channels_first and best.algorithm == "implicit_gemm"
    if may_yield and not in_place and xla_cost.is_faster(spec, best.cycles):
        return _yielded(spec)
    return best


def _yielded(spec: Spec) -> Plan:
    if spec.device.published:
        return Plan(spec, reason="no kernel is sure to win on this card until `autotune` has run")
    return Plan(spec, reason="it is expected to be as fast as the kernels here")


def by_estimate(spec: Spec, algorithm: str) -> Iterator[Plan]:
    """The kernels' plans that a call may take, in order of preference."""
    for algorithms in _rounds(spec, algorithm):
        plans = execute.safely_encoded(search.ranked(spec, algorithms))
        yield from filter(execute.can_launch, plans)


def _rounds(spec: Spec, algorithm: str) -> list[list[str]]:
    """A later round's algorithms are only for when no earlier one has a plan."""
    rounds = [] if algorithm == "auto" else [[algorithm]]
    if algorithm == "auto" or spec.problem.computes != "y":  # a gradient may take another kernel
        rounds += [_contenders(spec), ["direct"]]
    return rounds


def _contenders(spec: Spec) -> list[str]:
    """The algorithms that could be the fastest, which spares a search of the others' tiles."""
    problem = spec.problem
    if problem.is_depthwise and problem.dtype.itemsize > 1:
        return ["direct"]
    names, narrow = ["implicit_gemm"], min(problem.group_channels, problem.group_features)
    if narrow <= 4:  # too few channels to fill an MMA
        names.append("direct")
    if narrow >= 64 and "winograd" in automatic(spec):
        names.append("winograd")
    return names


def automatic(spec: Spec) -> list[str]:
    """The kernels' algorithms that "auto" may take, if they are measured to be the fastest."""
    names = [name for name in ALGORITHMS if name not in ("auto", "xla")]
    # Winograd mixes neighbouring pixels, so rounding lets one reach outputs that do not read it.
    # In float16 its transform can also overflow where the sum itself does not.
    if not spec.fast_math or spec.problem.dtype == jnp.float16:
        names.remove("winograd")
    return names


def allowed_algorithms(spec: Spec, algorithm: str, may_yield: bool) -> tuple[str, ...]:
    if algorithm != "auto":
        return (algorithm,)
    return (*automatic(spec), "xla") if may_yield else tuple(automatic(spec))


def _obstacle(spec: Spec, algorithm: str) -> str:
    """That of the kernel that would have been the first choice."""
    [first, *_], *_ = _rounds(spec, algorithm)
    if not (kernels := kernels_for(spec, first)):
        return "it has no weight gradient" if spec.device.hopper else "it needs a Hopper GPU"
    obstacle = setup(spec, kernels[0], bool(spec.epilogue.stats), spec.input_work).obstacle
    return obstacle or "the epilogue's arrays leave no room for a tile in shared memory"


def _on_xla(spec: Spec, algorithm: str, obstacle: str) -> Plan:
    if algorithm == "auto":
        return Plan(spec, reason=obstacle)
    raise ValueError(f"algorithm={algorithm!r} cannot run this convolution: {obstacle}")


def fastest_of_each(times: Mapping[Plan, float]) -> list[Plan]:
    """Each algorithm's fastest plan, the fastest first: a tuning file's entry."""
    best: dict[str, Plan] = {}
    for each in sorted(times, key=lambda each: times[each] * search.handicap(each.algorithm)):
        best.setdefault(each.algorithm, each)
    return list(best.values())
