"""`jax.export`, from a machine that need not have a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformations import assert_close, normal, with_gradients

import pallas_conv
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
