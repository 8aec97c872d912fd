"""Convolutions on several devices. JAX fixes their number at start-up, hence the subprocess."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import pallas_conv
from pallas_conv._src import reference

AxisType, P = jax.sharding.AxisType, jax.P
RNG = np.random.default_rng(0)
X, W, SKIP = (RNG.normal(size=s).astype(np.float32) for s in ((2, 8, 8), (3, 1, 8), (2, 8, 8)))
EXPECTED = np.maximum(reference.conv(X, W, padding=[(1, 1)], groups=8) + SKIP, 0)


def layer(x, w, skip, **options):
    return pallas_conv.conv(x, w, groups=8, residual=skip, activation="relu", **options)


def on_mesh(axis_type):
    return jax.set_mesh(jax.make_mesh((2,), ("batch",), (axis_type,)))


def check(y):
    np.testing.assert_allclose(y, EXPECTED, atol=1e-5)


def check_auto_goes_to_xla(axis_type):
    auto = functools.partial(layer, interpret=True)
    with on_mesh(axis_type):
        x = jax.device_put(X, P("batch"))
        for y in (auto(x, W, SKIP), jax.jit(auto)(x, W, SKIP)):
            check(y)
            assert y.sharding.is_equivalent_to(x.sharding, 3)
        assert "all-gather" not in jax.jit(auto).lower(x, W, SKIP).compile().as_text()
        [plan] = pallas_conv.explain(auto, x, W, SKIP)
        assert plan.algorithm == "xla"
        assert "several devices" in plan.reason
        with pytest.raises(ValueError, match="shard_map"):
            layer(x, W, SKIP, algorithm="direct", interpret=True)


def check_sharded_input_without_a_mesh_context():
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, P("batch")))
    check(layer(x, W, SKIP))
    [plan] = pallas_conv.explain(layer, x, W, SKIP, device="H100")
    assert "several devices" in plan.reason


def check_out_sharding():
    with on_mesh(AxisType.Explicit):
        skip = jax.device_put(SKIP, P("batch"))
        y = jax.jit(functools.partial(layer, out_sharding=P(None, None, "batch")))(X, W, skip)
    check(y)
    assert y.sharding.spec == P(None, None, "batch")


def check_kernel_runs_inside_shard_map():
    def sharded(**options):
        specs = {"in_specs": (P("batch"), P(), P("batch")), "out_specs": P("batch")}
        return jax.jit(jax.shard_map(functools.partial(layer, **options), **specs))

    with on_mesh(AxisType.Auto):
        check(sharded(algorithm="xla")(X, W, SKIP))
        check(sharded(algorithm="direct", interpret=True)(X, W, SKIP))
        traced = sharded(algorithm="direct").trace(X, W, SKIP)
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
        [plan] = pallas_conv.explain(sharded(), X, W, SKIP, device="H100")
        assert "several devices" not in plan.reason


def test_two_devices():
    changes = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    changes["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=os.environ | changes, check=True, timeout=300)


if __name__ == "__main__":
    check_auto_goes_to_xla(AxisType.Auto)
    check_auto_goes_to_xla(AxisType.Explicit)
    check_sharded_input_without_a_mesh_context()
    check_out_sharding()
    check_kernel_runs_inside_shard_map()
