"""`accelerate(f)` against `f`, on random programs. `make programs` runs thousands on a GPU."""

import jax
import numpy as np
import pytest
from random_programs import Program

from pallas_conv import accelerate, explain

pytestmark = pytest.mark.filterwarnings("error:pallas_conv")

# Of each result's norm. An overwritten input or a misplaced slice is wrong by a third or more.
TOLERANCES = {"bfloat16": 0.06, "float16": 0.008, "float32": 1e-4}


def check(program, on_kernels, interpret=False):
    print(program)  # pytest shows it if the test fails
    arguments, cpu = program.arguments(), jax.devices("cpu")[0]
    with jax.default_device(cpu):  # in float32, and without waiting for cuDNN to tune itself
        expected = jax.jit(program.function())(*map(np.float32, arguments))

    fast = accelerate(program.function(), interpret=interpret)
    if on_kernels:
        assert "xla" not in [plan.algorithm for plan in explain(fast, *arguments)]
    x, flat = jax.device_put(arguments)
    results = fast(x, flat)
    assert x.is_deleted() == program.donates
    for result, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, program.dtype)
        error = np.linalg.norm(np.float32(result) - np.asarray(wanted)) / np.linalg.norm(wanted)
        assert error < TOLERANCES[program.dtype]


@pytest.mark.parametrize("seed", range(24))
def test_a_program(seed):
    with jax.default_device(jax.devices("cpu")[0]):
        check(Program.draw(seed, channels=[8, 16]), on_kernels=False)


@pytest.mark.slow
def test_a_program_in_the_interpreter():
    steps = (("in_chunks", "pointwise", "silu"), ("batch_norm", "depthwise", "guarded"))
    check(Program(steps, (4, 2, 4, 16), "bfloat16", True, False), on_kernels=True, interpret=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("never_xla")
@pytest.mark.sweep(usual=30, share=1)
def test_a_program_on_the_kernels(seed):
    check(Program.draw(seed, channels=[16, 64]), on_kernels=True)
