"""What a new user runs first: `python -m pallas_conv`."""

import dataclasses

import pytest

import pallas_conv
from pallas_conv import __main__ as demo


@pytest.mark.slow
def test_the_demo_runs_each_kernel(monkeypatch, capsys):
    small = [dataclasses.replace(layer, size=4) for layer in demo.LAYERS]
    monkeypatch.setattr(demo, "LAYERS", small)
    assert demo.main() == 0
    printed = capsys.readouterr().out
    assert "plan   implicit_gemm" in printed
    assert "plan   direct" in printed
    assert "plan   winograd" in printed
    assert printed.count(": ok") == 3


def test_the_demo_fails_on_one_wrong_value(monkeypatch, capsys):
    conv = pallas_conv.conv

    def faulty(*args, **options):
        return conv(*args, **options | {"algorithm": "xla"}).at[-1, 0, 0, 0].add(1)

    monkeypatch.setattr(pallas_conv, "conv", faulty)
    monkeypatch.setattr(demo, "LAYERS", demo.LAYERS[:1])
    assert demo.main() == 1
    assert "WRONG" in capsys.readouterr().out
