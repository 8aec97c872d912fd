"""Ranks an operation's plans by their estimated time."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

from pallas_conv._src.planner.plan import Plan, Setup, setups


def ranked(spec: Any, algorithms: Iterable[str]) -> Iterator[Plan]:
    """Yields every plan that fits, the fastest first. Asking for only the first few is quick."""
    return ranked_among(setup for algorithm in algorithms for setup in setups(spec, algorithm))


def ranked_among(among: Iterable[Setup]) -> Iterator[Plan]:
    """Yields the plans of these setups, the fastest first, but a card's spare kernels last."""
    usual, spare = [], []
    for setup in among:
        if setup.original.device.architecture.has_spare(setup.kernel.name):
            spare.append(setup)
        else:
            usual.append(setup)
    yield from _fastest_first(usual)
    yield from _fastest_first(spare)


def _fastest_first(among: Iterable[Setup]) -> Iterator[Plan]:
    """Yields plans from a heap, in which each candidate waits under its cheap lower bound.

    It is allocated and estimated only when it comes to the top, and is given out when it comes to
    the top again.
    """
    heap: list[tuple[float, int, Setup, Any]] = []
    for setup in among:
        for config in setup.kernel.candidates(setup.spec):
            heap.append((setup.handicap * setup.min_cycles(config), len(heap), setup, config))
    heapq.heapify(heap)
    while heap:
        _, order, setup, entry = heapq.heappop(heap)
        if isinstance(entry, Plan):
            yield entry
        elif plan := setup.plan(entry):
            heapq.heappush(heap, (setup.handicap * plan.cycles, order, setup, plan))
