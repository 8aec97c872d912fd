"""A race among the ways to run one convolution: which to enter, and their values and times."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_conv._src.planner import execute, search, stored
from pallas_conv._src.planner.plan import Plan, setups
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.tools import accuracy, timing
from pallas_conv._src.util.warnings import warn

_POOL = 400  # of each algorithm's configs, the best by estimate
_SLOWER = 0.15  # a plan whose estimate is worse by so much must differ in one more field
_TERMS = 64  # in a sum of the check's data, so few that even bfloat16 holds it exactly
_PERIOD = 262_139  # random values repeat after so many: a prime, so that no two tiles are alike


def shortlist(usual: Plan, algorithms: Sequence[str], count: int) -> list[Plan]:
    """XLA, and then up to `count` plans of these algorithms, from the `usual` one on.

    The best estimates tend to be near copies, which are wrong together. So each next plan is one
    that is both promising and unlike those before it.
    """
    pool = [plan for name in algorithms for plan in _best_of_each_way(usual.spec, name)]
    chosen = [usual.replace(interpret=False)]
    novelty = [math.inf] * len(pool)
    while len(chosen) < count:
        novelty = [min(n, _distance(p, chosen[-1])) for n, p in zip(novelty, pool, strict=True)]
        scores = {
            i: novelty[i] - math.log(plan.cycles) / _SLOWER
            for i, plan in enumerate(pool)
            if novelty[i]
        }
        if not scores:
            break
        chosen.append(pool[max(scores, key=scores.__getitem__)])
    return [Plan(usual.spec), *chosen]


def _best_of_each_way(spec: Spec, algorithm: str) -> Iterator[Plan]:
    """Or the plans that fuse the work on the inputs could crowd out those that do not."""
    ways = collections.defaultdict(list)
    for setup in setups(spec, algorithm):
        ways[setup.separate_inputs].append(setup)
    for alike in ways.values():
        plans = execute.safely_encoded(search.ranked_among(alike))
        yield from itertools.islice(plans, _POOL // len(ways))


def _distance(a: Plan, b: Plan) -> float:
    if a.kernel is not b.kernel:
        return len(a.decisions) / 2 + 1
    fusions = (a.separate_stats != b.separate_stats) + 2 * len(
        a.separate_inputs ^ b.separate_inputs
    )
    return stored.distance(a.decisions, b.decisions) + fusions


class _SharedPrologue(NamedTuple):
    side: str
    readers: int
    program: Any  # which runs it alone, on the call's arrays


def _shared_prologues(call: Call, types: Sequence[Any]) -> Iterator[_SharedPrologue]:
    def alone(index: int, *arrays: jax.Array) -> jax.Array:
        named = call.inputs(arrays)
        return call.prologues[index].apply(named[:2][index], named.prologue_operands[index])

    for index, (side, prologue) in enumerate(zip(("lhs", "rhs"), call.prologues, strict=True)):
        if prologue.readers > 1:
            program = jax.jit(functools.partial(alone, index)).lower(*types).compile()
            yield _SharedPrologue(side, prologue.readers, program)


class Trial:
    """Only `enter` for XLA, which autotunes, and `run` need the GPU to themselves."""

    def __init__(self, call: Call, types: Sequence[Any]) -> None:
        self._call, self._programs = call, dict[Plan, Any]()
        self._types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
        results = [jax.ShapeDtypeStruct(*each) for each in call.result_types]
        self._agree = jax.jit(functools.partial(_agree, call)).lower(results, results).compile()
        periods = list(_random_periods(call, types, exact=False))
        self._repeat = jax.jit(functools.partial(_repeat, self._types)).lower(periods).compile()
        self._shared = list(_shared_prologues(call, self._types))

    def enter(self, plan: Plan) -> None:
        """Compiles a plan. One that fails is left out, with a warning."""
        platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
        try:
            function = functools.partial(run, plan, [platform], self._call)
            with jax.enable_x64(plan.algorithm == "xla" and jax.config.jax_enable_x64):
                self._programs[plan] = jax.jit(function).lower(*self._types).compile()
        except Exception as error:
            self._leave_out(plan, error)

    def run(self, **timing_options: int) -> dict[Plan, float]:
        """The microseconds of XLA, and of each plan that gives XLA's values.

        A prologue that runs apart counts only for its share, if other layers read its result too.
        """
        if not (right := self._checked()):
            return {}
        programs, arrays = [self._programs[plan] for plan in right], self._arrays(exact=False)
        passes = [each.program for each in self._shared]
        times = timing.kernel_microseconds([*programs, *passes], *arrays, **timing_options)
        found = dict(zip(right, times, strict=False))
        for each, time in zip(self._shared, times[len(right) :], strict=True):
            for plan in right:
                if not plan.kernel or each.side in plan.separate_inputs:
                    # XLA may run it within its convolution, in less time than it takes alone.
                    found[plan] -= min(time, found[plan]) * (1 - 1 / each.readers)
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
        shapes = " and ".join(map(str, self._call.problem.input_shapes))
        warn(f"leaving out {plan} on {shapes}: {error}")

    def _arrays(self, exact: bool) -> list[jax.Array]:
        return self._repeat(list(_random_periods(self._call, self._types, exact)))


def _random_periods(call: Call, types: Sequence[Any], exact: bool) -> Iterator[np.ndarray]:
    """For timing, dense values, as zeros draw less power. For checking, sums that are `exact`.

    Then an activation with a step in it sees the same sums in every candidate.
    """
    rng = np.random.default_rng(0)
    density = _TERMS * math.prod(call.problem.result_shape) / call.problem.multiply_adds
    places = call.inputs(range(len(types)))
    lhs, rhs = map(jax.tree.leaves, places[:2])
    has_program = [bool(prologue.program.steps) for prologue in call.prologues]
    transformed = jax.tree.leaves(list(itertools.compress((lhs, rhs), has_program)))
    sparse = rhs if has_program[0] else lhs  # a prologue would fill the zeros in
    for number, kind in enumerate(types):
        size = min(kind.size, _PERIOD)
        values: np.ndarray
        if not jnp.issubdtype(kind.dtype, jnp.floating):
            values = rng.integers(0, 256 if number < 2 else 2, size, np.uint8)
        elif number not in lhs + rhs:  # a program may divide by it, or take its root
            values = rng.integers(4, 12, size, np.uint8) / np.float32(8)
        elif number in transformed:  # likewise
            values = rng.integers(1, 3, size) if exact else 0.5 + rng.random(size, np.float32)
        else:
            values = 2 * rng.random(size, np.float32) - 1
            if exact:
                values = np.sign(values) * (abs(values) < density if number in sparse else 1)
                values /= 8 if number in rhs else 1
        yield values.astype(kind.dtype)


def _repeat(types: Sequence[Any], periods: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.resize(period, kind.shape) for kind, period in zip(types, periods, strict=True)]


def _agree(call: Call, results: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(list(map(functools.partial(_close, call), results, expected))).all()


def _close(call: Call, result: jax.Array, expected: jax.Array) -> jax.Array:
    if not jnp.issubdtype(result.dtype, jnp.floating):
        # A value that is nearly a tie may be requantised either way.
        gap = jnp.maximum(result, expected) - jnp.minimum(result, expected)
        return ((gap >= 0) & (gap <= bool(call.epilogue.steps))).all()
    tolerance = accuracy.tolerance(result.dtype)
    if call.problem.dtype.itemsize == 2:  # XLA's epilogue may round
        tolerance = max(tolerance, accuracy.tolerance(call.problem.dtype))
    result, expected = (each.astype(jnp.float32) for each in (result, expected))
    special = ~jnp.isfinite(result) & ~jnp.isfinite(expected)
    result, expected = jnp.where(special, 0, result), jnp.where(special, 0, expected)
    return (result == expected).all() | (accuracy.worst_error(result, expected) <= tolerance)
