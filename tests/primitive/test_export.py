"""`jax.export`, from a machine that need not have a GPU."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformations import assert_close, normal, with_gradients

import pallas_conv
from pallas_conv._src.compile import cache
from pallas_conv._src.tools import reference

H100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=132, platform="cuda")
W, BIAS = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((3, 3, 1, 64), (64,)))


def exported_for_h100(batch, **options):
    layer = functools.partial(pallas_conv.conv, groups=64, activation="silu", **options)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 32, 32, 64"), jnp.bfloat16)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=H100)):
        return jax.export.export(with_gradients(layer), platforms=["cuda"])(x, x, W, BIAS)


@pytest.mark.parametrize(("batch", "kernels"), [("8", True), ("n", False)])
def test_auto_takes_kernels_for_a_static_batch(batch, kernels):
    text = exported_for_h100(batch).mlir_module()
    assert (text.count("custom_call @mosaic_gpu") >= 3) == kernels
    assert text.count("stablehlo.convolution") == (0 if kernels else 3)


def max_pool(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


LARGE_KERNELS = {  # a function, and its arguments' shapes
    "dense": (pallas_conv.conv, (64, 28, 28, 128), (3, 3, 128, 128)),
    "nan_fallback": (
        functools.partial(pallas_conv.conv, groups=32),
        (32, 56, 56, 128),
        (3, 3, 4, 128),
    ),
    "pool": (pallas_conv.accelerate(max_pool), (64, 112, 112, 64)),
    "block": (pallas_conv.blocks.matmul, (256, 256), (256, 256)),
}


@pytest.fixture
def on_an_l4(monkeypatch):
    def attach():
        monkeypatch.setattr(jax, "local_devices", lambda backend=None: [l4])
        monkeypatch.setattr(cache, "_modules", {})
        jax.clear_caches()

    l4 = types.SimpleNamespace(
        platform="gpu",
        device_kind="NVIDIA L4",
        compute_capability="8.9",
        core_count=58,
        shared_memory_per_block_optin=101376,
    )
    monkeypatch.delenv("PALLAS_CONV_DEVICE", raising=False)
    return attach


def exported_kernels(name):
    fn, *shapes = LARGE_KERNELS[name]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    text = jax.export.export(jax.jit(fn), platforms=["cuda"])(*arrays).mlir_module()
    return re.findall(r'kernel_hash = "(.*?)",', text)


@pytest.mark.filterwarnings("error:pallas_conv")
@pytest.mark.parametrize("name", LARGE_KERNELS)
def test_a_host_with_a_smaller_gpu_exports_the_same_kernels(name, on_an_l4):
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=H100)):
        kernels = exported_kernels(name)
        on_an_l4()
        assert exported_kernels(name) == kernels != []
    assert jax.experimental.mosaic.gpu.core.jax is jax


@pytest.mark.filterwarnings("error:pallas_conv")
def test_the_variable_names_an_exports_card_on_a_host_with_a_smaller_gpu(on_an_l4, monkeypatch):
    on_an_l4()
    monkeypatch.setenv("PALLAS_CONV_DEVICE", "H100")
    assert len(exported_kernels("dense")) == 1


def test_named_kernel_refuses_a_symbolic_batch():
    with pytest.raises(ValueError, match=r"algorithm='direct'.*symbolic"):
        exported_for_h100("n", algorithm="direct")


def test_symbolic_sizes():
    def layer(x):
        return pallas_conv.conv(x, w, bias, residual=x, precision="highest")

    x, w, bias = normal(2, 6, 7, 8), normal(3, 3, 8, 8), normal(8)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, 7, 8"), jnp.float32)
    y = jax.export.export(jax.jit(layer))(symbolic).call(x)
    assert_close(y, reference.conv(x, w, padding=[(1, 1)] * 2) + bias + x)


def test_gradients_of_each_example_of_a_symbolic_batch():
    def loss(w, x):
        return jnp.sum(pallas_conv.conv(x, w, stride=2, activation="relu", precision="highest"))

    x, w, options = normal(2, 3, 6, 8), normal(3, 8, 8), {"stride": [2], "padding": [(0, 1)]}
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n, 6, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(jax.vmap(jax.grad(loss), (None, 0))))(w, symbolic)
    expected = [
        reference.gradients(x, w, reference.conv(x, w, **options) > 0, **options)[1] for x in x
    ]
    assert_close(exported.call(w, x), np.stack(expected))
