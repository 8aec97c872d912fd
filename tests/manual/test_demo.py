"""What a new user runs first: `python -m pallas_conv`."""

import dataclasses

import harness
import numpy as np
import pytest

import pallas_conv
from pallas_conv import __main__ as demo
from pallas_conv._src.kernels import registry
from pallas_conv._src.spec import device


@pytest.mark.parametrize("card", ["H100", "A100", "B200", "RTX 5090"])
def test_it_has_a_layer_for_each_kernel_of_a_card(card, monkeypatch):
    monkeypatch.setattr(demo, "_normal", lambda *shapes: [np.zeros(s, demo.DTYPE) for s in shapes])
    target, planned = device.named(card), set()
    for layer in demo.layers_for(target):
        check = demo.check_of(dataclasses.replace(layer, batch=min(layer.batch, 2)), False)
        [plan] = pallas_conv.explain(check.ours, *check.arguments, device=card)
        planned.add(plan._plan.kernel)
    assert planned == {
        each for each in registry.CONV_KERNELS if target.architecture.takes(each.name)
    }


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["implicit_gemm.wgrad", "implicit_gemm.channels_first"])
def test_the_checks_that_only_a_gpu_runs_pass_in_the_interpreter(kernel, capsys):
    layer = demo.Layer("A layer", kernel, batch=2, size=4, channels=8, features=16, taps=1)
    assert demo.run(demo.check_of(layer, interpret=True), on_gpu=False)
    assert "plan   implicit_gemm" in capsys.readouterr().out


@pytest.mark.gpu  # CI runs the command itself without one
def test_it_checks_and_times_each_kernel(capsys):
    assert demo.main() == 0
    printed, count = capsys.readouterr().out, len(demo.layers_for(harness.TARGET))
    assert printed.count(": ok") == printed.count("its speed") == count + harness.TARGET.hopper


def test_the_demo_fails_on_one_wrong_value(monkeypatch, capsys):
    conv = pallas_conv.conv

    def faulty(*args, **options):
        return conv(*args, **options | {"algorithm": "xla"}).at[-1, 0, 0, 0].add(1)

    monkeypatch.setattr(pallas_conv, "conv", faulty)
    monkeypatch.setattr(demo, "LAYERS", [demo.LAYERS[0].cut_down()])
    assert demo.main() == 1
    assert "WRONG" in capsys.readouterr().out
