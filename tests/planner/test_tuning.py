"""`autotune` and its cache. Without a GPU, kernels are interpreted and the timer is a stand-in."""

import dataclasses
import json
import os
import pathlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import BF16, F16, layer

import pallas_conv
from pallas_conv._src.planner import choose, tuning
from pallas_conv._src.spec import device
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Axis, Problem
from pallas_conv._src.tools import autotune, reference, timing

pytestmark = pytest.mark.filterwarnings("error:pallas_conv")

GPU = device.Device("NVIDIA H100 80GB HBM3", hopper=True, cores=132)
STORED = pathlib.Path(__file__).with_name("tuning_v1.json")  # never to be written again
PROBLEM, GEMM = layer((8, 28, 28, 64), 64), "implicit_gemm"


def forget():
    """As in a new process."""
    tuning._table.cache_clear()
    tuning._unsaved.clear()
    choose.plan.cache_clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PALLAS_CONV_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache" / "tuning.json"
    forget()


def unusual(algorithm=GEMM, problem=PROBLEM):
    """A plan that the cost model would not choose."""
    return choose.candidates(problem, Epilogue(), algorithm, GPU.cores, count=3)[-1]


def on_xla(problem=PROBLEM):
    return choose.Plan("xla", "", problem=problem, epilogue=Epilogue())


def chosen(algorithm="auto", target=GPU, problem=PROBLEM, interpret=False):
    choose.plan.cache_clear()
    return choose.plan(problem, Epilogue(), algorithm, target, interpret)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content["entries"][0])
    path.write_text(json.dumps(content))
    forget()


def test_the_file_of_version_1_stays_readable(cache):
    cache.parent.mkdir()
    cache.write_text("""{"version": 1, "entries": [{
      "device": "NVIDIA H100", "cores": 132.0,
      "problem": {"batch": 8, "channels": 64, "features": 32, "groups": 1,
                  "axes": [{"size": 100, "taps": 3, "stride": 2, "high": 1}],
                  "dtype": "bfloat16", "out_dtype": "bfloat16"},
      "epilogue": {"operands": [{"shape": [1, 1, 32], "dtype": "float32"}],
                   "steps": ["operand", "add"], "saved": []},
      "choices": [{"algorithm": "xla", "config": {}}]}]}""")
    x, w, bias = jnp.ones((8, 100, 64), BF16), jnp.ones((3, 64, 32), BF16), jnp.ones(32)
    (plan,) = pallas_conv.explain(lambda: pallas_conv.conv(x, w, bias, stride=2), device="H100")
    assert plan.reason == "the tuning cache has it as the fastest"


@pytest.mark.parametrize("path", [STORED, tuning.SHIPPED], ids=["version_1", "shipped"])
def test_stored_entries_still_fit_the_kernels(path, cache):
    """Those of the shipped table that have no epilogue, and a sample of what users have."""
    cache.parent.mkdir()
    cache.write_bytes(path.read_bytes())
    entries = [e for e in json.loads(path.read_text())["entries"] if not e["epilogue"]["steps"]]
    for entry in entries[:: 1 + len(entries) // 12]:
        fields = entry["problem"]
        dtypes = {name: jnp.dtype(fields[name]) for name in ("dtype", "out_dtype")}
        problem = Problem(**fields | dtypes | {"axes": tuple(Axis(**a) for a in fields["axes"])})
        for choice in (c for c in entry["choices"] if c["algorithm"] != "xla"):
            config = chosen(choice["algorithm"], device.H100, problem).config
            newer = {"own_weights": False, "stacked": 1}.items() & vars(config).items()
            assert vars(config) == dict(newer) | choice["config"]


def test_an_entry_serves_auto_named_algorithms_and_only_its_own_device():
    tuning.remember(GPU, [on_xla(), unusual()])
    forget()
    assert chosen().algorithm == "xla"
    assert chosen(GEMM).config == chosen(interpret=True).config == unusual().config
    assert "tuning cache" not in chosen("direct").reason
    assert "tuning cache" not in chosen(target=dataclasses.replace(GPU, cores=114)).reason


def test_the_cache_comes_before_the_shipped_table_which_serves_the_whole_model(cache, monkeypatch):
    monkeypatch.setattr(tuning, "SHIPPED", cache.with_name("shipped.json"))
    tuning.save(tuning.SHIPPED, device.H100, [unusual()])
    assert chosen().config == chosen(target=device.H100).config == unusual().config
    tuning.remember(GPU, [unusual("direct")])
    assert chosen().config == unusual("direct").config
    assert chosen(GEMM).reason.endswith("from the shipped table")


def test_auto_takes_no_float16_winograd_from_the_cache():
    problem = dataclasses.replace(PROBLEM, dtype=F16, out_dtype=F16)
    tuning.remember(GPU, [unusual("winograd", problem), unusual(GEMM, problem)])
    assert chosen(problem=problem).config == unusual(GEMM, problem).config


@pytest.mark.parametrize("change", [{"rows": 999}, {"retired": 1}, {"depth": [None]}])
def test_an_entry_that_no_longer_fits_warns(change, cache):
    usual = chosen()
    tuning.remember(GPU, [unusual()])
    edit(cache, lambda entry: entry["choices"][0]["config"].update(change))
    with pytest.warns(RuntimeWarning, match="no longer fits"):
        assert chosen() == usual


def test_a_field_that_is_newer_than_the_entry_has_its_default(cache):
    plans = choose.candidates(PROBLEM, Epilogue(), GEMM, GPU.cores, count=100)
    plan = next(plan for plan in reversed(plans) if plan.config.stores == 1)
    tuning.remember(GPU, [plan])
    edit(cache, lambda entry: entry["choices"][0]["config"].pop("stores"))
    assert chosen().config == plan.config


@pytest.mark.parametrize(
    "content", [b"", b'{"version": 1, "entr', b"\xff\x00\x80", b"[]", b'{"version": 2}']
)
def test_a_file_that_cannot_be_read_warns_and_is_not_overwritten(content, cache):
    cache.parent.mkdir()
    cache.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="cannot be read"):
        chosen()
    with pytest.warns(RuntimeWarning, match="only for this process"):
        tuning.remember(GPU, [unusual()])
    assert chosen().config == unusual().config
    assert cache.read_bytes() == content


def test_a_damaged_entry_costs_no_other(cache):
    other = dataclasses.replace(PROBLEM, batch=9)
    tuning.remember(GPU, [on_xla(other), unusual()])
    edit(cache, lambda entry: entry.update(choices=[3]))
    with pytest.warns(RuntimeWarning, match="entry 1 .* is damaged"):
        assert chosen().config == unusual().config


def test_a_folder_that_cannot_be_written_warns(cache):
    cache.parent.touch()  # unlike permissions, a file in the folder's place stops root too
    with pytest.warns(RuntimeWarning, match="cannot write"):
        tuning.remember(GPU, [unusual()])
    assert chosen().config == unusual().config


def batches(cache):
    return sorted(entry["problem"]["batch"] for entry in json.loads(cache.read_text())["entries"])


def test_concurrent_writers_lose_nothing(cache):
    def write(batch):
        tuning.save(cache, GPU, [on_xla(dataclasses.replace(PROBLEM, batch=batch))])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, [*range(1, 33)] * 2))
    assert batches(cache) == list(range(1, 33))


def test_a_kill_in_mid_write_loses_nothing(cache):
    tuning.remember(GPU, [on_xla()])
    script = """
import os, signal
from pallas_conv._src.planner import tuning
from pallas_conv._src.spec import device
os.fsync = lambda file: (os.ftruncate(file, 9), os.kill(os.getpid(), signal.SIGKILL))
tuning.remember(device.H100, [])
"""
    root, environment = pathlib.Path(__file__).parents[2], os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], cwd=root, env=environment, timeout=100)
    assert done.returncode == -signal.SIGKILL
    tuning.remember(GPU, [on_xla(dataclasses.replace(PROBLEM, batch=9))])
    assert batches(cache) == [8, 9]


def test_the_shipped_table_is_readable():
    assert len(tuning._table(tuning.SHIPPED)) == len(tuning._read(tuning.SHIPPED))


def test_autotune_keeps_the_fastest_that_is_right(monkeypatch, capsys):
    ran, timed = [], []

    def run(plan, *arrays):
        """The first kernel is wrong in one place."""
        ran.append(plan)
        (y,) = real_run(dataclasses.replace(plan, interpret=True), *arrays)
        return [y.at[0, 0, 0].add(len(ran) == 1)]

    def microseconds(programs, *arrays):
        timed.append(len(programs))
        return [5.0, 9.0, 1.0]

    def twice(x, w):
        return pallas_conv.conv(pallas_conv.conv(x, w, activation=jnp.log), w, activation=jnp.log)

    real_run = choose.run
    monkeypatch.setattr(choose, "run", run)
    monkeypatch.setattr(timing, "kernel_microseconds", microseconds)
    monkeypatch.setattr(device, "current", lambda platform=None: GPU)
    monkeypatch.setattr(choose, "automatic", lambda problem: [GEMM])
    monkeypatch.setattr(autotune, "_CANDIDATES", 3)
    monkeypatch.setattr(jax, "clear_caches", lambda: timed.append("cleared"))
    x, w = jax.ShapeDtypeStruct((1, 20, 16), BF16), jax.ShapeDtypeStruct((2, 16, 16), BF16)
    pallas_conv.explain(twice, x, w)  # a plan that is already made must not outlive the tuning

    with pytest.warns(RuntimeWarning, match="its values are not XLA's"):
        plans = pallas_conv.autotune(twice, x, w)
    assert [plan.reason.endswith("from the tuning cache") for plan in plans] == [True, True]
    assert choose.plan(ran[0].problem, ran[0].epilogue, "auto", GPU, False).config == ran[2].config
    assert capsys.readouterr().err.endswith("#] 4/4 candidates\n")
    forget()
    assert pallas_conv.autotune(twice, x, w) == plans
    assert timed == [3, "cleared"]


def test_without_a_hopper_gpu_there_is_nothing_to_tune(cache, monkeypatch):
    monkeypatch.setattr(device, "current", lambda platform=None: device.Device("CPU"))
    with pytest.warns(RuntimeWarning, match="nothing to tune"):
        (plan,) = pallas_conv.autotune(pallas_conv.conv, jnp.ones((1, 4, 8)), jnp.ones((3, 8, 8)))
    assert plan.algorithm == "xla"
    assert not cache.exists()


@pytest.mark.gpu
def test_autotune_on_the_gpu(cache, monkeypatch):
    monkeypatch.setattr(autotune, "_CANDIDATES", 2)
    rng = np.random.default_rng(0)
    x, w = (harness.integers(rng, shape, BF16) for shape in [(8, 30, 30, 64), (3, 3, 64, 64)])
    relu = jax.jit(lambda x, w: pallas_conv.conv(x, w, activation="relu"))
    both = jax.value_and_grad(lambda w: relu(x, w).sum())
    assert ["tuning cache" in plan.reason for plan in pallas_conv.autotune(both, w)] == [True] * 2
    assert len(batches(cache)) == 2
    expected = np.maximum(reference.conv(x, w, padding=[(1, 1)] * 2), 0)
    harness.assert_exact(relu(x, w), expected, BF16)
