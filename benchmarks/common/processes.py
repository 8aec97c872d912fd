"""Runs jobs side by side. Lowering kernels is Python's work, so threads would not do."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures


def as_they_finish[T, R](
    work: Callable[[T], R],
    jobs: Sequence[T],
    at_once: int,
    crashed: Callable[[T, str], R],
    fresh: bool = False,
) -> Iterator[R]:
    """`work(job)` for each job, or `crashed(job, why)` if its process failed.

    Jobs that run one at a time stay in this process, unless each needs a `fresh` one.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared
    if min(at_once, len(jobs)) == 1 and not fresh:
        yield from map(work, jobs)
        return
    threads = futures.ThreadPoolExecutor(at_once)
    try:
        started = [threads.submit(apart, work, job, crashed) for job in jobs]
        yield from (future.result() for future in futures.as_completed(started))
    finally:
        threads.shutdown(cancel_futures=True)


def apart[T, R](work: Callable[[T], R], job: T, crashed: Callable[[T, str], R]) -> R:
    """A job's own process gives its memory back, and keeps a crash from the other jobs."""
    try:
        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(work, job).result()
    except Exception as error:
        return crashed(job, f"{type(error).__name__}: {error}")
