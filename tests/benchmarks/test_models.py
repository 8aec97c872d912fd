"""The benchmark of whole models, at a size that a CPU can run."""

import dataclasses
import json

import flax.linen as nn
import jax
import numpy as np
import pytest

import pallas_conv
from benchmarks.common import processes
from benchmarks.models import __main__ as models
from benchmarks.models import cases, pytorch, start_up
from benchmarks.models.cases import CASES
from pallas_conv._src.measure.timing import Launch


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_convolution_is_reached(name):
    program = CASES[name].program(tiny=True)
    fast = pallas_conv.accelerate(program.function, interpret=True)
    plans = pallas_conv.explain(fast, *program.arguments)
    convolutions = [plan for plan in plans if plan._call.origin == "convolution"]
    assert convolutions
    assert "xla" not in [plan.algorithm for plan in convolutions]


def run(tmp_path, *flags, name="conformer_block"):
    status = models.main([name, "--tiny", "--out", str(tmp_path), *flags])
    [row] = json.loads((tmp_path / "models.json").read_text())["rows"]
    return status, row


@pytest.mark.slow
def test_a_row_has_both_sides(tmp_path, capsys):
    status, row = run(tmp_path)
    assert (status, row["failure"]) == (0, None)
    for key in ("milliseconds", "compile_seconds", "warm_seconds", "peak_bytes"):
        assert set(row[key]) == {"xla", "ours"}
    assert "| conformer_block |" in capsys.readouterr().out


def test_a_preset_reaches_our_side_and_the_noise(tmp_path):
    status, row = run(tmp_path, "--no-start-up", "--precision", "BF16_BF16_F32", name="equinox_cnn")
    assert (status, row["precision"]) == (0, "BF16_BF16_F32")
    assert row["difference"]["output"] > 1e-4


def test_a_wrong_output_fails(tmp_path, monkeypatch):
    def faulty(fn, precision):
        return lambda *args: jax.tree.map(lambda y: y * 1.05, fn(*args))

    monkeypatch.setattr(pallas_conv, "accelerate", faulty)
    status, row = run(tmp_path, "--no-start-up")
    assert status == 1
    assert "outputs differ" in row["failure"]


@pytest.mark.slow
@pytest.mark.parametrize("name", pytorch.NETWORKS)
def test_torch_is_checked_and_timed(name, tmp_path, capsys):
    pytest.importorskip("torch")
    status, row = run(tmp_path, "--no-start-up", name=name)
    assert (status, row["failure"], row["torch_failure"]) == (0, None, None)
    assert row["torch_difference"] > 0
    assert f"{row['milliseconds']['torch']:.3f} |" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet50", {"depths": (2, 1, 1)}), ("ddpm_unet", {"widths": (32, 64, 64), "blocks": 2})],
)
def test_torch_has_the_same_network(name, options):
    """In float32, where no rounding hides a difference, and with every kind of block."""
    torch = pytest.importorskip("torch")
    from benchmarks.models.networks import in_pytorch

    program = dataclasses.replace(CASES[name], tiny_options=options).program(tiny=True)
    variables, x, *others = cases.random_arguments(program)
    x = x.astype(np.float32)

    def in_float32(method, args, kwargs, context):
        if hasattr(context.module, "dtype"):
            object.__setattr__(context.module, "dtype", np.float32)
        return method(*args, **kwargs)

    with nn.intercept_methods(in_float32), jax.default_matmul_precision("highest"):
        expected = start_up.jitted(program, "xla")(variables, x, *others)["output"]
    network = getattr(in_pytorch, pytorch.NETWORKS[name])(program.network, variables).eval()
    with torch.inference_mode():
        output = network(torch.tensor(x).movedim(-1, 1), *map(torch.tensor, others))
    np.testing.assert_allclose(output.movedim(1, -1), expected, atol=1e-3)


def fail(*args):
    raise RuntimeError("no good")


def crash(*args):
    raise SystemExit("no good")


def wrong(name, twin, arguments, turns):
    return pytorch.Rival(Launch(lambda: None), np.zeros_like(arguments[1]))


def fail_when_timed(*args):
    return dataclasses.replace(wrong(*args), run=Launch(fail))


@pytest.mark.parametrize(
    ("prepare", "why"),
    [(fail, "no good"), (crash, "no good"), (fail_when_timed, "no good"), (wrong, "differ")],
)
def test_a_failure_of_torch_fails_no_row(prepare, why, tmp_path, monkeypatch, capsys):
    def in_this_process(work, job, crashed):
        try:
            return work(job)
        except SystemExit as error:
            return crashed(job, str(error))

    monkeypatch.setattr(processes, "apart", in_this_process)
    monkeypatch.setitem(pytorch.NETWORKS, "conformer_block", "")
    monkeypatch.setattr(pytorch, "prepare", prepare)
    status, row = run(tmp_path, "--no-start-up", "--torch")
    assert (status, row["failure"]) == (0, None)
    assert {"xla", "ours"} <= set(row["milliseconds"])
    assert why in row["torch_failure"]
    assert "- conformer_block in PyTorch: " in capsys.readouterr().out
