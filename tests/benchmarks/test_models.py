"""The benchmark of whole models, at a size that a CPU can run."""

import json

import jax
import pytest

import pallas_conv
from benchmarks.models import __main__ as models
from benchmarks.models.cases import CASES


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_convolution_is_reached(name):
    program = CASES[name].program(tiny=True)
    fast = pallas_conv.accelerate(program.function, interpret=True)
    plans = pallas_conv.explain(fast, *program.arguments)
    assert plans
    assert "xla" not in [plan.algorithm for plan in plans]


def run(tmp_path, *flags):
    status = models.main(["conformer_block", "--tiny", "--out", str(tmp_path), *flags])
    [row] = json.loads((tmp_path / "models.json").read_text())["rows"]
    return status, row


@pytest.mark.slow
def test_a_row_has_both_sides(tmp_path, capsys):
    status, row = run(tmp_path)
    assert (status, row["failure"]) == (0, None)
    for key in ("milliseconds", "compile_seconds", "warm_seconds", "peak_bytes"):
        assert set(row[key]) == {"xla", "ours"}
    assert "| conformer_block |" in capsys.readouterr().out


def test_a_wrong_output_fails(tmp_path, monkeypatch):
    def faulty(fn):
        return lambda *args: jax.tree.map(lambda y: y * 1.05, fn(*args))

    monkeypatch.setattr(pallas_conv, "accelerate", faulty)
    status, row = run(tmp_path, "--no-start-up")
    assert status == 1
    assert "outputs differ" in row["failure"]
