"""Times the ways to run each convolution of a function, and remembers the fastest."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_conv._src import accuracy, device, planner, primitive, timing, tuning, xla
from pallas_conv._src.call import Call
from pallas_conv._src.explain import Explanation, convolutions, explain
from pallas_conv._src.planner import Plan
from pallas_conv._src.rules.lowering import run_kernel

_CONFIGS = 6  # of each algorithm
_HOPELESS = 4  # an algorithm whose estimate is so many times the best one's is not tried
_TERMS = 64  # in a sum of the check's data, so few that even bfloat16 holds it exactly
_BAR = 24  # characters


@dataclasses.dataclass(frozen=True)
class _Layer:
    call: Call
    types: Sequence[Any]  # of its arrays
    plans: Sequence[Plan]  # XLA's first


def autotune(fn: Callable[..., Any], *args: Any) -> Explanation:
    """Times the candidates for each convolution in `fn(*args)`, XLA among them, on this GPU.

    The winners go to a file in the user's cache folder, or in `$PALLAS_CONV_CACHE_DIR`. Later calls
    use them, in this process and in others. A convolution that is in the file is not timed again.

    Args:
      fn: a JAX function. It is only traced: its convolutions run alone, on random data.
      *args: its arguments, as for `explain`.

    Returns:
      `explain(fn, *args)`, after tuning.
    """
    target, found = device.current(), convolutions(fn, *args)
    if not target.hopper:
        tuning.warn(f"there is nothing to tune: on {target.name}, every convolution runs on XLA")
        return explain(fn, *args)

    layers = {}
    for eqn, _ in found:
        if eqn.primitive is primitive.conv_p and (layer := _layer(eqn, target)):
            layers[tuple(layer.plans)] = layer
    progress = _Progress(sum(len(layer.plans) for layer in layers.values()))
    try:
        with jax.set_mesh(None):
            for layer in layers.values():
                if ranked := _rank(layer, progress):
                    tuning.remember(target, ranked)
    finally:
        if layers:  # JAX would go on with the programs that it has compiled
            planner.plan.cache_clear()
            jax.clear_caches()
    return explain(fn, *args)


def _layer(eqn: Any, target: device.Device) -> _Layer | None:
    """A convolution with its candidates, if there is a choice to make."""
    call = dataclasses.replace(eqn.params["call"], out_sharding=None)
    if call.algorithm == "xla" or call.interpret:
        return None
    usual = primitive.choose(dataclasses.replace(call, interpret=True), target)
    problem, epilogue = usual.problem, usual.epilogue
    if usual.algorithm == "xla":
        return None
    named = usual.algorithm if call.algorithm == usual.algorithm else "auto"
    if planner.remembered(problem, epilogue, named, target, shipped=False):
        return None

    lists = [
        planner.candidates(problem, epilogue, name, target.cores, _CONFIGS)
        for name in dict.fromkeys([usual.algorithm, *planner.automatic(problem)])
    ]
    plans = [Plan("xla", "", problem=problem, epilogue=epilogue)]
    for each in filter(None, lists):
        plans += each * (each[0].cycles <= _HOPELESS * usual.cycles)
    return _Layer(call, [var.aval for var in eqn.invars], plans)


def _rank(layer: _Layer, progress: "_Progress") -> list[Plan]:
    """Each algorithm's fastest plan among those that give XLA's values, the fastest first."""
    arrays, programs = _random_arrays(layer, exact=True), {}
    expected = None
    for plan in layer.plans:
        try:
            program = _compile(layer.call, plan, arrays)
            results = jax.block_until_ready(program(*arrays))
            if plan.algorithm == "xla":
                expected = results
            elif expected is None:  # with nothing to check against, nothing can be trusted
                continue
            elif not all(map(functools.partial(_agree, layer.call), results, expected)):
                raise ValueError("its values are not XLA's")
            programs[plan] = program
        except Exception as error:
            shapes = " and ".join(map(str, layer.call.problem.input_shapes))
            tuning.warn(f"leaving out {plan.algorithm} {plan.config or ''} on {shapes}: {error}")
        finally:
            progress.advance()
    if len(programs) < 2:
        return []

    times = timing.kernel_microseconds(list(programs.values()), *_random_arrays(layer, exact=False))
    scores = {p: t * planner.handicap(p) for p, t in zip(programs, times, strict=True)}
    best: dict[str, Plan] = {}
    for plan in sorted(scores, key=scores.__getitem__):
        best.setdefault(plan.algorithm, plan)
    return list(best.values())


def _compile(call: Call, plan: Plan, arrays: Sequence[jax.Array]) -> Any:
    if plan.algorithm == "xla":
        platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
        return jax.jit(functools.partial(xla.run, call, [platform])).lower(*arrays).compile()
    with jax.enable_x64(False):
        return jax.jit(functools.partial(run_kernel, call, plan)).lower(*arrays).compile()


def _random_arrays(layer: _Layer, exact: bool) -> list[jax.Array]:
    """For timing, dense values, as zeros draw less power. For checking, sums that are `exact`.

    Then an activation with a step in it sees the same sums in every candidate.
    """
    problem, rng = layer.call.problem, np.random.default_rng(0)
    density = _TERMS * math.prod(problem.result_shape) / problem.multiply_adds

    def values(number: int, aval: Any) -> np.ndarray:
        if not jnp.issubdtype(aval.dtype, jnp.floating):
            return rng.integers(0, 256 if number < 2 else 2, aval.shape, np.uint8)
        if number >= 2:  # the epilogue may divide by it, or take its root
            return rng.integers(4, 12, aval.shape, np.uint8) / np.float32(8)
        uniform = 2 * rng.random(aval.shape, np.float32) - 1
        if not exact:
            return uniform
        return np.sign(uniform) / 8 if number else np.sign(uniform) * (abs(uniform) < density)

    return [jnp.asarray(values(i, aval).astype(aval.dtype)) for i, aval in enumerate(layer.types)]


def _agree(call: Call, result: jax.Array, expected: jax.Array) -> bool:
    if not jnp.issubdtype(result.dtype, jnp.floating):
        # A value that is nearly a tie may be requantised either way.
        gap = jnp.maximum(result, expected) - jnp.minimum(result, expected)
        return bool(((gap >= 0) & (gap <= bool(call.epilogue.steps))).all())
    halves = [call.problem.dtype] * (call.problem.dtype.itemsize == 2)  # XLA's epilogue may round
    tolerance = max(map(accuracy.tolerance, [result.dtype, *halves]))
    result, expected = (each.astype(jnp.float32) for each in (result, expected))
    special = ~jnp.isfinite(result) & ~jnp.isfinite(expected)
    result, expected = jnp.where(special, 0, result), jnp.where(special, 0, expected)
    return bool((result == expected).all() | (accuracy.worst_error(result, expected) <= tolerance))


@dataclasses.dataclass
class _Progress:
    """A bar on standard error."""

    total: int
    done: int = 0

    def advance(self) -> None:
        self.done += 1
        bar = "#" * (_BAR * self.done // self.total)
        line = f"\rautotune [{bar:.<{_BAR}}] {self.done}/{self.total} candidates"
        print(line, end="\n" * (self.done == self.total), file=sys.stderr, flush=True)
