"""Times XLA and a shortlist of plans on each case."""

import faulthandler
import functools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import processes
from benchmarks.common.turns import Turns
from benchmarks.layers.measure import load_cudnn
from benchmarks.survey.cases import Case
from benchmarks.survey.records import Record
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec import device
from pallas_conv._src.tools import trial

_HUNG_SECONDS = 20
_CASES_IN_A_PROCESS = 8

type Entrants = Callable[[Case], Sequence[Plan]]  # XLA, and then the kernels' plans


def shortlist(count: int, case: Case) -> list[Plan]:
    usual = choose.modelled(case.spec(device.current()), "auto", may_fall_back=False)
    return trial.shortlist(usual, choose.automatic(usual.spec.replace(fast_math=True)), count)


def measure_all(
    cases: Sequence[Case], entrants: Entrants, jobs: int, tuners: int
) -> Iterator[list[Record]]:
    """The records of a few cases at a time, as their processes finish."""

    def crashed(chunk: Sequence[Case], why: str) -> list[Record]:
        print(f"{', '.join(case.name for case in chunk)}: {why}", file=sys.stderr)
        return []

    # XLA's usual allocator keeps its largest workspace, and a few of those fill a shared GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    count = math.ceil(len(cases) / _CASES_IN_A_PROCESS)
    chunks = [cases[i::count] for i in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(measure, entrants=entrants, turns=Turns(tuners, Path(folder)))
        yield from processes.as_they_finish(work, chunks, jobs, crashed, fresh=True)


def measure(cases: Sequence[Case], entrants: Entrants, turns: Turns) -> list[Record]:
    """All are compiled first, since waiting for the whole GPU takes longer than timing on it."""

    def tune_xla(race: trial.Trial, plan: Plan) -> None:
        with turns.take(1):
            race.enter(plan)

    races = []
    with ThreadPoolExecutor(1) as thread:
        started = [thread.submit(load_cudnn)]
        for case in cases:
            on_xla, *kernels = entrants(case)
            races.append(race := trial.Trial(case.call, case.types))
            started.append(thread.submit(tune_xla, race, on_xla))
            for plan in kernels:
                race.enter(plan)
        for future in started:
            future.result()

    records = []
    with turns.take(turns.count):
        for case, race in zip(cases, races, strict=True):
            faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)  # or all would wait
            times = race.run(rounds=2, max_calls=5)
            faulthandler.cancel_dump_traceback_later()
            records.append(Record(case.name, {str(p): round(t, 2) for p, t in times.items()}))
    return records
