"""`accelerate(f)` beside `jit(f)`, on random programs. `make programs` runs thousands on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_programs import Program

from pallas_conv import accelerate, explain

pytestmark = pytest.mark.filterwarnings("error:pallas_conv")


def on_the_cpu(program, dtype):
    """The plain function's results, without waiting for cuDNN to tune itself."""
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(dtype == "float64"):
        results = jax.jit(program.function())(*(a.astype(dtype) for a in program.arguments()))
        return [np.asarray(each, np.float64) for each in jax.tree.leaves(results)]


def accelerated(program, on_kernels, interpret):
    arguments, fast = program.arguments(), accelerate(program.function(), interpret=interpret)
    if on_kernels:
        on_xla = [plan for plan in explain(fast, *arguments) if plan.algorithm == "xla"]
        assert all("nothing to gain" in plan.reason for plan in on_xla)  # a bare Dense layer
    x, flat = jax.device_put(arguments)
    results = jax.tree.leaves(fast(x, flat))
    assert x.is_deleted() == program.donates
    assert all(result.dtype == program.dtype for result in results)
    return [np.asarray(each, np.float64) for each in results]


def check(program, on_kernels, interpret=False):
    """A program can magnify any rounding, so the measure is `jit`'s own error against float64."""
    print(program)  # pytest shows it if the test fails
    sides = (on_the_cpu(program, dtype) for dtype in (program.dtype, "float64"))
    for ours, plain, exact in zip(accelerated(program, on_kernels, interpret), *sides, strict=True):
        assert ours.shape == exact.shape
        finite = np.isfinite(plain) & np.isfinite(exact)
        if on_kernels and ours.ndim == 1:  # in `dw`, a NaN that is read may reach the other taps
            finite &= np.isfinite(ours) | ~program.over_all_taps(~finite)
        assert np.isfinite(ours[finite]).all()
        assert not np.isfinite(ours[np.isnan(plain) & np.isnan(exact)]).any()
        error, jits = (np.linalg.norm(each[finite] - exact[finite]) for each in (ours, plain))
        roundings = 2 * float(jnp.finfo(program.dtype).eps) * np.linalg.norm(exact[finite])
        assert error <= 3 * jits + roundings


@pytest.mark.parametrize("seed", range(48))
def test_a_program(seed):
    with jax.default_device(jax.devices("cpu")[0]):
        check(Program.draw(seed, channels=[8, 16]), on_kernels=False)


@pytest.mark.slow
def test_a_program_in_the_interpreter():
    steps = (("in_chunks", "pointwise", "silu"), ("batch_norm", "depthwise", "guarded"))
    check(Program(steps, (4, 2, 4, 16), "bfloat16", True, False), on_kernels=True, interpret=True)


@pytest.mark.slow
def test_a_nan_stays_in_its_channel_and_feature_of_a_weight_gradient():
    program = Program(
        (("plain", "dense", "guarded"),), (4, 3, 3, 8), "bfloat16", False, True, "nan"
    )
    check(program, on_kernels=True, interpret=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("never_xla")
@pytest.mark.sweep(usual=30, share=1)
def test_a_program_on_the_kernels(seed):
    check(Program.draw(seed, channels=[16, 64]), on_kernels=True)
