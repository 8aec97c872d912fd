"""Ranks a convolution's plans by their estimated time."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

from pallas_conv._src.planner.plan import Plan, Setup, setups
from pallas_conv._src.spec.spec import Spec

_WINOGRAD_MARGIN = 1.03  # it is less accurate, so it has to be clearly faster


def handicap(algorithm: str) -> float:
    return _WINOGRAD_MARGIN if algorithm == "winograd" else 1


def ranked(spec: Spec, algorithms: Iterable[str]) -> Iterator[Plan]:
    """Every plan that fits, the fastest first. Asking for only the first few is quick."""
    return ranked_among(setup for algorithm in algorithms for setup in setups(spec, algorithm))


def ranked_among(ways: Iterable[Setup]) -> Iterator[Plan]:
    """Gives the plans of these setups, the fastest first, but a card's spare kernels last."""
    usual, spare = [], []
    for setup in ways:
        if setup.original.architecture.has_spare(setup.kernel.name):
            spare.append(setup)
        else:
            usual.append(setup)
    yield from _fastest_first(usual)
    yield from _fastest_first(spare)


def _fastest_first(ways: Iterable[Setup]) -> Iterator[Plan]:
    """Each candidate waits in a heap under its cheap lower bound.

    It is allocated and estimated only when it comes to the top, and is given out when it comes to
    the top again.
    """
    heap: list[tuple[float, int, Setup, Any]] = []
    for setup in ways:
        factor = handicap(setup.kernel.algorithm)
        for config in setup.kernel.candidates(setup.spec):
            heap.append((factor * setup.min_cycles(config), len(heap), setup, config))
    heapq.heapify(heap)
    while heap:
        _, order, setup, entry = heapq.heappop(heap)
        if isinstance(entry, Plan):
            yield entry
        elif plan := setup.plan(entry):
            heapq.heappush(heap, (handicap(plan.algorithm) * plan.cycles, order, setup, plan))
