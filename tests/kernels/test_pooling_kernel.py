"""The pooling kernel against lax, on values full of ties, NaNs and infinities."""

import dataclasses
import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_conv._src.planner import search
from pallas_conv._src.primitive.pooling import primitive, xla
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.spec import device
from pallas_conv._src.spec.problem import Axis


def call_of(operation, dtype, batch, axes, channels):
    """Each of the `axes` is a size, taps, a stride and two paddings."""
    pooled = (Axis(size, taps, stride, 1, low, high) for size, taps, stride, low, high in axes)
    whole = (Axis(batch), *pooled, Axis(channels))
    computes = "y_and_argmax" if operation == "max" else "y"
    return PoolCall(operation, computes, whole, jnp.dtype(dtype), interpret=False)


def check(call, choose=lambda plans: plans[0]):
    """The forward pass and the gradient. Sums of these small integers are exact."""
    rng = np.random.default_rng(0)
    x, dy = (harness.integers(rng, shape, call.dtype, 2) for shape in (call.x_shape, call.y_shape))
    for special in (np.nan, np.inf, -np.inf):
        x[rng.random(x.shape) < 0.03] = special
    x[..., 0] = -np.inf  # which ties with the padding
    dy[rng.random(dy.shape) < 0.01] = np.inf  # only the argmax may get it

    def on_kernel(call, *arrays, interpret):
        plan = choose(list(search.ranked(call.spec(device.H100), ["direct"])))
        print(call, plan)
        return primitive.run(plan.replace(interpret=interpret), ["cuda"], call, *arrays)

    def compare(call, *arrays):
        results = harness.run(functools.partial(on_kernel, call), *arrays)
        expected = jax.jit(functools.partial(xla.run, call))(*arrays)
        for result, wanted in zip(results, expected, strict=True):
            harness.assert_exact(result, wanted, wanted.dtype)
        return results

    _, *argmax = compare(call, x)
    compare(dataclasses.replace(call, computes="dx"), dy, *([x, *argmax] if argmax else []))


CASES = {
    "overlapping": ("max", "bfloat16", 2, [(7, 3, 2, 1, 1), (8, 3, 2, 1, 3)], 16),
    "volume": ("max", "float32", 1, [(3, 2, 2, 0, 0), (4, 2, 2, 0, 0), (5, 2, 2, 0, 1)], 5),
    "signal_with_gaps": ("sum", "float16", 3, [(11, 2, 3, 1, 0)], 24),
}


@pytest.mark.ragged
@pytest.mark.parametrize("name", CASES)
def test_equals_lax(name):
    check(call_of(*CASES[name]))


@pytest.mark.gpu
@pytest.mark.sweep(usual=24, share=0.05)
def test_random_poolings_on_random_tiles(seed):
    rng = np.random.default_rng(seed)

    def axis(rank):
        taps, stride = (int(rng.integers(1, most + 1)) for most in ((7, 4, 3)[rank - 1], 3))
        size, (low, high) = int(rng.integers(taps, 200 // rank**2)), rng.integers(0, taps, 2)
        return size, taps, max(stride, 3 - taps), int(low), int(high)

    rank = int(rng.integers(1, 4))
    operation, dtype = (
        rng.choice(["max", "max", "sum"]),
        rng.choice(["bfloat16", "float16", "float32"]),
    )
    channels = int(rng.choice([3, 8, 16, 24, 32, 64, 100, 272]))
    axes = [axis(rank) for _ in range(rank)]
    call = call_of(str(operation), str(dtype), int(rng.integers(1, 6)), axes, channels)
    check(call, lambda plans: plans[seed // 2 % len(plans) if seed % 2 else 0])
