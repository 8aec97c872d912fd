"""How a test runs a kernel: on the GPU if it has kernels, else lowered and interpreted."""

import functools

import jax
import numpy as np
import pytest

from pallas_conv._src.spec import device

ON_GPU = device.current().architecture is not None
TARGET = device.current() if ON_GPU else device.interpreted()  # PALLAS_CONV_DEVICE changes it


def needs_hopper():
    if not TARGET.hopper:
        pytest.skip("only Hopper has this kernel")


def on_gpu(*values):
    """Parameters of a test that are too large to interpret."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def slow_except(names, *quick):
    """Parameters of which the oldest jax needs to run only a few."""
    assert set(quick) <= set(names)
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]


def lowered_for_cuda(fn, *args):
    """Lowering for CUDA finds layout errors and overflows that the interpreter does not."""
    traced = jax.jit(fn).trace(*args)
    return traced.lower(lowering_platforms=None if jax.default_backend() == "gpu" else ("cuda",))


def assert_lowers_to_a_kernel(fn, *args):
    lowered = lowered_for_cuda(fn, *args)
    text = lowered.as_text()
    has_kernel, has_xla = "custom_call @mosaic_gpu" in text, "stablehlo.convolution" in text
    assert has_kernel, "there is no Mosaic GPU kernel"
    assert not has_xla, "XLA's convolution is there"
    return lowered


def compiled(fn, *args):
    """`fn(*args, interpret=...)` as this machine can run it, once it is known to be a kernel."""
    lowered = assert_lowers_to_a_kernel(functools.partial(fn, interpret=False), *args)
    if ON_GPU:
        return lowered.compile()
    return jax.jit(functools.partial(fn, interpret=True))


def run(fn, *args):
    return jax.device_get(compiled(fn, *args)(*args))


def run_repeatedly(repeats, fn, *args):
    """The results of `run`, once they have had the same bits so many times."""
    call, args = compiled(fn, *args), jax.device_put(args)

    def bits(results):
        return [np.asarray(result).tobytes() for result in jax.tree.leaves(results)]

    first = jax.device_get(call(*args))
    assert sum(bits(call(*args)) != bits(first) for _ in range(repeats - 1)) == 0
    return first


def integers(rng, shape, dtype, most=3):
    """Products and float32 sums of these are exact in any order, so results can be too."""
    return rng.integers(-most, most + 1, shape).astype(np.float32).astype(dtype)


def assert_exact(result, expected, dtype):
    """`result` is `expected`, rounded once to `dtype`."""
    assert result.dtype == dtype
    rounded = np.asarray(expected).astype(dtype)
    np.testing.assert_array_equal(np.float64(result), np.float64(rounded), strict=True)
