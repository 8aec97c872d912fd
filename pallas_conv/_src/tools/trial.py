"""A race among the plans for one call: which to enter, and their values and times."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_conv._src.compile.operation import AnyCall
from pallas_conv._src.planner import dry_run, search, stored
from pallas_conv._src.planner.plan import Plan, setups
from pallas_conv._src.spec import device
from pallas_conv._src.tools import accuracy, timing
from pallas_conv._src.tools.workloads import Workload, workload_of
from pallas_conv._src.util.warnings import warn

_CONSIDERED = 400  # of each algorithm's configs, the best by estimate
_SLOWER = 0.15  # a plan whose estimate is worse by so much must differ in one more field


def shortlist(usual: Plan, algorithms: Sequence[str], count: int) -> list[Plan]:
    """Returns XLA, and then up to `count` plans of these algorithms, from the `usual` one on.

    The best estimates tend to be near copies, which are wrong together. So each next plan is one
    that is both promising and unlike those before it.
    """
    others = [plan for name in algorithms for plan in _best_of_each_variant(usual.spec, name)]
    chosen = [usual.replace(interpret=False)]
    novelty = [math.inf] * len(others)
    while len(chosen) < count:
        novelty = [min(n, _distance(p, chosen[-1])) for n, p in zip(novelty, others, strict=True)]
        scores = {
            i: novelty[i] - math.log(plan.cycles) / _SLOWER
            for i, plan in enumerate(others)
            if novelty[i]
        }
        if not scores:
            break
        chosen.append(others[max(scores, key=scores.__getitem__)])
    return [Plan(usual.spec), *chosen]


def _best_of_each_variant(spec: Any, algorithm: str) -> Iterator[Plan]:
    """Yields as many plans of each variant, or those that fuse more could crowd out the rest."""
    variants = collections.defaultdict(list)
    for setup in setups(spec, algorithm):
        variants[setup.separate_inputs].append(setup)
    for alike in variants.values():
        plans = dry_run.safely_encoded(search.ranked_among(alike))
        yield from itertools.islice(plans, _CONSIDERED // len(variants))


def _distance(a: Plan, b: Plan) -> float:
    if a.kernel is not b.kernel:
        return len(a.decisions) / 2 + 1
    stats, inputs = a.separate_stats != b.separate_stats, len(a.separate_inputs ^ b.separate_inputs)
    return stored.distance(a.decisions, b.decisions) + (stats + 2 * inputs)


class Trial:
    """Compiles, checks and times plans for one call.

    Only `enter` for XLA, which autotunes, and `run` need the GPU to themselves.
    """

    def __init__(self, call: AnyCall, types: Sequence[Any]) -> None:
        self._workload, self._programs = workload_of(call, types), dict[Plan, Any]()
        self._types = self._workload.types
        on_xla = Plan(call.spec(device.UNKNOWN_GPU))
        results = jax.eval_shape(self._function(on_xla), *self._types)
        self._agree = _compiled(functools.partial(_agree, self._workload), results, results)
        periods = list(self._workload.periods(exact=False))
        self._repeat = _compiled(functools.partial(_repeat, self._types), periods)
        shared = self._workload.shared_prologues()
        self._shared = {each: _compiled(each.function, *self._types) for each in shared}

    def _function(self, plan: Plan) -> Callable[..., list[jax.Array]]:
        platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
        return functools.partial(self._workload.run, plan, platform)

    def enter(self, plan: Plan) -> None:
        """Compiles a plan. One that fails is left out, with a warning."""
        try:
            with jax.enable_x64(plan.algorithm == "xla" and jax.config.jax_enable_x64):
                self._programs[plan] = _compiled(self._function(plan), *self._types)
        except Exception as error:
            self._leave_out(plan, error)

    def run(self, **timing_options: int) -> dict[Plan, float]:
        """Returns the microseconds of XLA, and of each plan that gives XLA's values.

        A prologue that runs apart counts only for its share, if other layers read its result too.
        """
        if not (right := self._checked()):
            return {}
        programs, arrays = [self._programs[plan] for plan in right], self._arrays(exact=False)
        passes = self._shared.values()
        times = timing.kernel_microseconds([*programs, *passes], *arrays, **timing_options)
        found = dict(zip(right, times, strict=False))
        for each, time in zip(self._shared, times[len(right) :], strict=True):
            for plan in right:
                if not plan.kernel or each.side in plan.separate_inputs:
                    # XLA may run it within its convolution, in less time than it takes alone.
                    found[plan] -= min(time, found[plan]) * (1 - 1 / each.users)
        return found

    def _checked(self) -> list[Plan]:
        arrays, expected, right = self._arrays(exact=True), None, list[Plan]()
        for plan in sorted(self._programs, key=lambda plan: plan.algorithm != "xla"):
            try:
                results = jax.block_until_ready(list(self._programs[plan](*arrays)))
                if plan.algorithm == "xla":
                    expected = results
                elif expected is None:  # with nothing to check against, nothing can be trusted
                    break
                elif not self._agree(results, expected):
                    raise ValueError("its values are not XLA's")
                right.append(plan)
            except Exception as error:
                self._leave_out(plan, error)
        return right

    def _leave_out(self, plan: Plan, error: Exception) -> None:
        shapes = " and ".join(str(each.shape) for each in self._types[:2])
        warn(f"leaving out {plan} on {shapes}: {error}")

    def _arrays(self, exact: bool) -> list[jax.Array]:
        return self._repeat(list(self._workload.periods(exact)))


def _compiled(function: Callable[..., Any], *types: Any) -> Any:
    return jax.jit(function).lower(*types).compile()


def _repeat(types: Sequence[Any], periods: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.resize(period, kind.shape) for kind, period in zip(types, periods, strict=True)]


def _agree(
    workload: Workload, results: Sequence[jax.Array], expected: Sequence[jax.Array]
) -> jax.Array:
    tolerances = [workload.tolerance(result.dtype) for result in results]
    return jnp.stack(list(map(_close, results, expected, tolerances))).all()


def _close(result: jax.Array, expected: jax.Array, tolerance: float) -> jax.Array:
    if not jnp.issubdtype(result.dtype, jnp.floating):
        gap = jnp.maximum(result, expected) - jnp.minimum(result, expected)
        return ((gap >= 0) & (gap <= tolerance)).all()
    result, expected = (each.astype(jnp.float32) for each in (result, expected))
    special = ~jnp.isfinite(result) & ~jnp.isfinite(expected)
    result, expected = jnp.where(special, 0, result), jnp.where(special, 0, expected)
    return (result == expected).all() | (accuracy.worst_error(result, expected) <= tolerance)
