"""GPU kernel time from CUPTI, for comparing functions with one another."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from pallas_conv._src.jax_compat import private

# A slow function gets fewer calls in each round, so that it does not hold up the whole run.
_ROUND_MICROSECONDS = 10_000


@dataclasses.dataclass(frozen=True)
class Launch:
    """Work that is timed as it is, without `jit`. It may be another library's.

    CUPTI sees every kernel in the process, whoever starts it, so all are timed alike.
    """

    start: Callable[[], Any]
    wait: Callable[[], Any] = lambda: None  # for what is not among the JAX arrays that it returns

    def __call__(self) -> tuple[Any, Self]:
        return self.start(), self

    def block_until_ready(self) -> None:
        self.wait()

    trace = lower = __call__  # by having these, it passes the profiler for a jitted function


def kernel_microseconds(
    functions: Sequence[Callable[..., Any]], *args: Any, rounds: int = 5, max_calls: int = 10
) -> list[float]:
    """Returns the median time of each `function(*args)`, summed over all its kernels.

    The functions take turns, a burst of up to `max_calls` calls each, so that drift in the GPU's
    clock and power reaches all of them alike. Pass random data: zeros draw less power.
    """
    staged = (jax.stages.Wrapped, jax.stages.Compiled)  # another `jit` would compile these again
    functions = [f if isinstance(f, staged) else jax.jit(f) for f in functions]
    estimates = [_burst(function, args, calls=1)[0] for function in functions]
    calls = [max(1, min(max_calls, int(_ROUND_MICROSECONDS / time))) for time in estimates]

    samples: list[list[float]] = [[] for _ in functions]
    turns = list(zip(functions, calls, samples, strict=True))
    for _ in range(rounds):
        for function, count, times in turns:
            times += _burst(function, args, calls=count)
        turns.reverse()  # whoever goes second finds a warmer chip
    return [statistics.median(times) for times in samples]


def _burst(function: Callable[..., Any], args: Sequence[Any], calls: int) -> list[float]:
    """Returns the microseconds of each of `calls` calls in a row, after one to warm up."""
    if reason := private.why_lost("timing"):
        raise RuntimeError(f"kernels cannot be timed, because {reason}")
    # Finalizing would detach CUPTI from the process, only for the next burst to attach it again.
    profiler = private.profiler.Cupti(finalize=False)
    measure = profiler.measure(function, aggregate=True, iterations=calls)
    _, milliseconds = measure(*args)
    if milliseconds is None:
        raise RuntimeError(
            "CUPTI saw no kernel: the function launches none, or another profiler is attached"
        )
    return [1e3 * time for time in ([milliseconds] if calls == 1 else milliseconds)]
