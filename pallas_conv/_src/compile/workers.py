"""Lowers requests in other processes, which end when no request is left.

`multiprocessing` would run the user's script again in each of them.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO

import jax

from pallas_conv._src.compile import cache, modules
from pallas_conv._src.compile.modules import Request
from pallas_conv._src.util import host

_MAX_WORKERS = 12
_FREE_BYTES_PER_WORKER = 2**30  # each takes 0.4 GB, and the caller's own compilation needs room
_REQUESTS_PER_WORKER = 3  # one takes as long to start as to lower these
# JAX's caches keep most objects alive, so frequent collections would take a tenth of the time.
_COMMAND = f"import gc; gc.set_threshold(100_000); from {__name__} import serve; serve()"

type Job = tuple[Request, Future[None]]


def start(
    requests: Sequence[Request], deliver: Callable[[Request, bytes], None]
) -> dict[Request, Future[None]]:
    """Works from the last request back. The caller can cancel one, to lower it sooner itself."""
    futures = {request: Future[None]() for request in requests}
    jobs = list(futures.items())
    with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
        for _ in range(count_for(len(jobs))):
            threading.Thread(target=_feed_worker, args=(jobs, deliver), daemon=True).start()
    return futures


def count_for(requests: int) -> int:
    if not Path(sys.executable).name.startswith("python"):  # an application that embeds Python
        return 0
    count = min(_MAX_WORKERS, host.cores() - 1, requests // _REQUESTS_PER_WORKER - 1)
    return host.as_many_as_fit(count, _FREE_BYTES_PER_WORKER)


def _feed_worker(jobs: list[Job], deliver: Callable[[Request, bytes], None]) -> None:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # every worker would take itself for process 0
        "CUDA_VISIBLE_DEVICES": "",
        "OPENBLAS_NUM_THREADS": "1",
    }
    with (
        contextlib.suppress(Exception),  # the caller lowers what is left, and sees any error then
        subprocess.Popen(
            [sys.executable, "-P", "-c", _COMMAND],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
        ) as worker,
        contextlib.ExitStack() as on_exit,  # lets the caller go on after a failure
    ):
        assert worker.stdin is not None
        assert worker.stdout is not None
        if pickle.load(worker.stdout) != cache.CODE_DIGEST:
            return
        sent = _sent(jobs, worker.stdin, on_exit)
        job = next(sent, None)
        while job:
            (request, future), built = job, pickle.load(worker.stdout)
            job = next(sent, None)  # or the worker would idle while this thread waits for the GIL
            deliver(request, built)
            future.set_result(None)


def _sent(jobs: list[Job], pipe: IO[bytes], on_exit: contextlib.ExitStack) -> Iterator[Job]:
    """Sends a job that nobody has taken, each time that it is asked for one."""
    with contextlib.suppress(IndexError):
        while True:
            request, future = job = jobs.pop()
            if future.set_running_or_notify_cancel():
                on_exit.callback(_finish, future)
                pickle.dump(request, pipe)
                pipe.flush()
                yield job


def _finish(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def serve() -> None:
    """Runs a worker, which says what code it has and then answers until its input closes."""
    warnings.filterwarnings("error", "pallas_conv")  # so that the caller gives the warning
    answer: str | bytes = cache.CODE_DIGEST
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        try:
            request: Request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        current = jax.config.values
        for name, value in request.options:
            if current.get(name, value) != value:
                jax.config.update(name, value)
        answer = modules.build(request)
