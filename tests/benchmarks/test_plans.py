"""The plans of the benchmark's models on an H100 are those in `plans/`.

A lost fusion gives the right values more slowly, so no test of values sees it. After a change that
is meant and has been timed, `pytest tests/benchmarks/test_plans.py --record` writes the files anew.
"""

import collections
import pathlib

import pytest

import pallas_conv
from benchmarks.models.cases import CASES
from pallas_conv._src.tools.explain import cells

FOLDER = pathlib.Path(__file__).parent / "plans"


def listing(name):
    """Returns a line for each distinct layer, with the number of times that it occurs."""
    program = CASES[name].program(tiny=False)
    fast = pallas_conv.accelerate(program.function)
    lines = collections.Counter(
        " | ".join([*cells(each._problem), each._prologue, each._fused, str(each._plan)])
        for each in pallas_conv.explain(fast, *program.arguments, device="H100")
    )
    return "".join(f"{count} × {line}\n" for line, count in lines.items())


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_model_keeps_its_plans(name, request):
    path, found = FOLDER / f"{name}.txt", listing(name)
    if request.config.getoption("record"):
        path.write_text(found, "utf-8")
    assert found.splitlines() == path.read_text("utf-8").splitlines()
