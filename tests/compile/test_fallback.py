"""A kernel that cannot be built, or a JAX that lacks a private name, is not the user's problem."""

import concurrent.futures
import os
import subprocess
import sys

import harness
import jax
import jax.numpy as jnp
import pytest

import pallas_conv
from pallas_conv._src.blocks.sm90 import wgmma
from pallas_conv._src.kernels import registry
from pallas_conv._src.planner import dry_run

H100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=132, platform="cuda")

pytestmark = pytest.mark.usefixtures("never_xla")


def lowered(batch, **options):
    """Each test has its own batch, since modules are cached."""
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((batch, 37, 24), (3, 24, 40)))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=H100)):
        found = harness.lowered_for_cuda(lambda x, w: pallas_conv.conv(x, w, **options), x, w)
    assert found.compiler_ir().operation.verify()
    return found.as_text()


def fail(monkeypatch, times, error=NotImplementedError):
    """In the middle of Mosaic's lowering."""

    def multiply(*args):
        if left:
            raise error(left.pop())
        return real(*args)

    real, left = wgmma.multiply, ["no such layout"] * times
    monkeypatch.setattr(wgmma, "multiply", multiply)


@pytest.mark.parametrize(("batch", "algorithm"), [(11, "auto"), (12, "implicit_gemm")])
def test_the_next_plan_runs_in_place_of_one_that_cannot_be_built(batch, algorithm, monkeypatch):
    fail(monkeypatch, times=1)
    with pytest.warns(
        RuntimeWarning, match=r"sm90.* runs in place of .*no such layout"
    ) as warnings:
        text = lowered(batch, algorithm=algorithm)
    assert (len(warnings), text.count("@mosaic_gpu"), "convolution" in text) == (1, 1, False)


def test_if_none_can_be_built_auto_takes_xla_and_a_named_kernel_raises(monkeypatch):
    fail(monkeypatch, times=100)
    with pytest.warns(RuntimeWarning, match="XLA runs in place of"):
        text = lowered(13)
    assert ("@mosaic_gpu" in text, "stablehlo.convolution" in text) == (False, True)
    with pytest.raises(Exception, match="no such layout"):
        lowered(13, algorithm="implicit_gemm")


def test_if_planning_fails_auto_takes_xla(monkeypatch):
    monkeypatch.setattr(dry_run, "can_launch", lambda plan: 1 / 0)
    with pytest.warns(RuntimeWarning, match="XLA runs in place of a kernel.*ZeroDivisionError"):
        assert "stablehlo.convolution" in lowered(16)


@pytest.mark.filterwarnings("error:pallas_conv")
@pytest.mark.parametrize(
    ("batch", "name", "value"),
    [
        (17, "jax_numpy_rank_promotion", "raise"),
        (18, "jax_numpy_dtype_promotion", "strict"),
        (19, "jax_check_tracer_leaks", True),
    ],
)
def test_a_callers_strict_settings_do_not_reach_the_kernels(batch, name, value):
    x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((batch, 32, 32, 64), (3, 3, 8, 64)))
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=H100)
        ):
            found = harness.lowered_for_cuda(lambda x, w: pallas_conv.conv(x, w, groups=8), x, w)
    finally:
        jax.config.update(name, before)
    assert "@mosaic_gpu" in found.as_text()


def test_a_kernel_is_built_when_python_starts_no_more_threads(monkeypatch):
    def refuse(*args):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    monkeypatch.setattr(concurrent.futures.ThreadPoolExecutor, "submit", refuse)
    assert "@mosaic_gpu" in lowered(20)


def test_a_name_that_is_missed_only_while_lowering_turns_the_kernels_off(monkeypatch):
    monkeypatch.setattr(registry, "why_off", None)
    fail(monkeypatch, times=100, error=AttributeError)
    with pytest.warns(RuntimeWarning, match="the kernels are off") as warnings:
        assert all("stablehlo.convolution" in lowered(batch) for batch in (14, 15))
    assert len(warnings) == 1


WITHOUT_EACH_NAME = """
import importlib, sys, warnings
import jax, jax.numpy as jnp, numpy as np
import pallas_conv

x, w = jnp.ones((1, 4, 8)), jnp.ones((3, 8, 8))
layout = ("NWC", "WIO", "NWC")
plain = lambda x, w: jax.lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=layout)
expected = jax.grad(lambda w: jax.nn.relu(plain(x, w)).sum())(w)
for entry in sys.argv[1:]:
    feature, path, name = entry.split(":")
    module, submodule = importlib.import_module(path), sys.modules.get(f"{path}.{name}")
    value = getattr(module, name)
    delattr(module, name)
    if submodule:
        sys.modules[f"{path}.{name}"] = None
    for loaded in [each for each in sys.modules if each.startswith("pallas_conv")]:
        del sys.modules[loaded]

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        ours = importlib.import_module("pallas_conv")
        fused = lambda w: ours.conv(x, w, activation="relu").sum()
        accelerated = ours.accelerate(lambda w: jax.nn.relu(plain(x, w)).sum())
        for loss in (fused, accelerated):
            np.testing.assert_array_equal(jax.grad(loss)(w), expected)
        [plan] = ours.explain(fused, w, device="H100")
    if feature == "kernels":
        assert [name in str(warning.message) for warning in seen] == [True], (entry, seen)
        assert plan.algorithm == "xla" and "the kernels are off" in plan.reason, entry
    else:
        named = jax.jit(lambda w: ours.conv(x, w, algorithm="implicit_gemm"))
        text = named.trace(w).lower(lowering_platforms=("cuda",)).as_text()
        assert "@mosaic_gpu" in text and not seen, (entry, seen)
        [plan] = ours.explain(lambda w: ours.conv(x, w, interpret=True), w)
        assert ("the interpreter is off" in plan.reason) == (feature == "interpreter"), entry

    setattr(module, name, value)
    if submodule:
        sys.modules[f"{path}.{name}"] = submodule
"""


@pytest.mark.slow
def test_a_missing_private_name_takes_only_its_own_feature_away():
    names = [
        "kernels:jax._src.pallas.mosaic_gpu.lowering:_as_index",
        "kernels:jax.experimental.mosaic.gpu.fragmented_array:WGMMA_LAYOUT_ACC_32BIT",
        "kernels:jax.experimental.pallas:mosaic_gpu",
        "kernels:jax.experimental.pallas.mosaic_gpu:Layout",
        "interpreter:jax._src.pallas.mosaic.interpret:thread_map",
        "interpreter:jaxlib:xla_client",
        "checkify:jax._src.checkify:error_checks",
        "jet:jax.experimental.jet:jet_rules",
        "timing:jax.experimental.mosaic.gpu.profiler:Cupti",
        "cache:jax._src.lru_cache:LRUCache",
    ]
    run_python(WITHOUT_EACH_NAME, *names)


def run_python(*arguments):
    command = [sys.executable, "-c", *arguments]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True, timeout=300)


# All that JAX's modules and classes hold, and each entry of their tables, before and after.
IMPORTS_AFTER_JAX = """
import sys
import jax.experimental.jet, jax.experimental.checkify, jax.experimental.custom_partitioning
import jax.experimental.pallas.mosaic_gpu, jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks

def contents():
    modules = [each for name, each in sys.modules.items() if name.startswith("jax")]
    held = [value for each in modules for value in vars(each).values()]
    tables = [vars(each) for each in modules + [v for v in held if isinstance(v, type)]]
    tables += [each for each in held if isinstance(each, dict)]
    return [(table, dict(table)) for table in tables]

before, listeners = contents(), jax._src.monitoring.get_event_listeners()
import pallas_conv
changed = [k for now, old in before for k, v in old.items() if now.get(k) is not v and callable(v)]
assert not changed, changed
assert jax._src.monitoring.get_event_listeners() == listeners
"""


def test_importing_the_package_replaces_nothing_in_jax():
    run_python(IMPORTS_AFTER_JAX)
