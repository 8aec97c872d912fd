"""Times XLA and a shortlist of plans on each case."""

import faulthandler
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common.turns import Turns
from benchmarks.layers.measure import load_cudnn
from benchmarks.survey.cases import Case
from benchmarks.survey.records import Record
from pallas_conv._src.planner import choose
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec import device
from pallas_conv._src.tools import trial

_HUNG_SECONDS = 20


def measure(cases: Sequence[Case], count: int, turns: Turns) -> list[Record]:
    """All are compiled first, since waiting for the whole GPU takes longer than timing on it."""

    def tune_xla(race: trial.Trial, plan: Plan) -> None:
        with turns.take(1):
            race.enter(plan)

    races, target = [], device.current()
    with ThreadPoolExecutor(1) as thread:
        started = [thread.submit(load_cudnn)]
        for case in cases:
            call, types = case.call, case.types
            usual = choose.modelled(case.spec(target), "auto", may_yield=False)
            on_xla, *kernels = trial.shortlist(usual, choose.automatic(call.problem), count)
            races.append(race := trial.Trial(call, types))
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
