"""The kernels' errors on real numbers, and float32's extreme values."""

import dataclasses
import functools

import harness
import jax
import numpy as np
import problems
import pytest
from harness import on_gpu
from jax import lax
from plans import GEMM, PLAIN, WINOGRAD, kernel, plan_for
from problems import BF16, F8, F16, F32, layer

import pallas_conv

HIGHEST = {"dtype": F32, "exact": True}


def normal(problem):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(problem.dtype) for shape in problem.input_shapes]


def run(problem, algorithm, a, b):
    return harness.run(kernel(plan_for(problem, algorithm, PLAIN, [])), a, b)[0]


def rms_error(result, expected):
    return np.linalg.norm(np.float64(result) - expected) / np.linalg.norm(expected)


def error_of(problem, algorithm):
    a, b = normal(problem)
    return rms_error(run(problem, algorithm, a, b), problems.expected(problem, a, b))


def sequential_error(length):
    """Of sums of so many products of normal numbers, each added in turn in float32."""
    a, b = np.random.default_rng(0).standard_normal((2, length, 1000), np.float32)
    return rms_error(np.cumsum(a * b, axis=0)[-1], (np.float64(a) * b).sum(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        layer((1, 24, 32), 16, **HIGHEST),
        layer((1, 48, 8), 8, "dw", **HIGHEST),
        *(on_gpu(layer((4, 20, 20, 256), 256, each, **HIGHEST)) for each in ("y", "dx", "dw")),
    ],
)
def test_highest_is_within_twice_the_error_of_float32_sums(problem):
    length = problem.multiply_adds // np.prod(problem.result_shape)
    assert error_of(problem, GEMM) <= 2 * sequential_error(length)


@pytest.mark.parametrize("computes", ["y", on_gpu("dx"), "dw"])
def test_highest_keeps_extreme_values(computes):
    """Each result has one term, so it is that product in float32, as from lax."""
    huge, tiny = np.finfo(F32).max, np.finfo(F32).tiny
    values = np.float32([np.inf, -np.inf, np.nan, huge, -huge, 1e38, 1.2345678e-30, tiny, 0])
    factors = np.float32([1, -1, 0, 2, np.inf])
    x_shape = (1, 1, len(values)) if computes == "dw" else (1, len(values), 1)
    problem = layer(x_shape, len(factors), computes, taps=1, **HIGHEST)
    if computes == "dx":
        problem = dataclasses.replace(problem, channels=len(factors), features=1)
    a, b = map(np.reshape, (values, factors), problem.input_shapes)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = np.outer(values, factors).reshape(problem.result_shape)
    np.testing.assert_allclose(run(problem, GEMM, a, b), expected, rtol=2**-21)


@pytest.mark.parametrize(
    "problem",
    [
        layer((1, 24, 32), 16, dtype=F32),
        *(on_gpu(layer((4, 20, 20, 256), 256, each, dtype=F32)) for each in ("y", "dx", "dw")),
    ],
)
def test_tf32_is_as_accurate_as_rounding_its_inputs(problem):
    """Tensor cores alone would truncate them, which doubles the error."""
    a, b = normal(problem)
    rounded = (np.asarray(jax.lax.reduce_precision(array, 8, 10)) for array in (a, b))
    exact = problems.expected(problem, a, b)
    assert error_of(problem, GEMM) <= 1.1 * rms_error(problems.expected(problem, *rounded), exact)


@pytest.mark.hopper
@pytest.mark.parametrize("computes", ["y", "dx"])
@pytest.mark.parametrize("rounded", ["pixels", "weights"])
def test_tma_gives_the_nearest_tf32_number(rounded, computes):
    problem = layer((1, 32, 32), 32, computes, taps=1, dtype=F32)
    values, identity = normal(problem)[0], np.eye(32, dtype=F32)[None]
    values[0, 0] = 1 + np.arange(32) * 2.0**-11  # every other one is a tie
    a, b = (values, identity) if rounded == "pixels" else (identity, values)
    expected = problems.expected(
        problem, *(np.asarray(lax.reduce_precision(v, 8, 10)) for v in (a, b))
    )
    np.testing.assert_array_equal(run(problem, GEMM, a, b), expected)


@pytest.mark.hopper
def test_tma_keeps_what_is_special_as_it_rounds():
    """The first two are NaNs, whose bits a careless rounding would carry away."""
    bits = [0x7FFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000, 0x7F7FE000, 0x00402000]
    problem, values = layer((1, 6, 32), 32, taps=1, dtype=F32), np.zeros((1, 6, 32), F32)
    values[0, :, 0] = np.uint32(bits).view(F32)
    found = run(problem, GEMM, values, np.eye(32, dtype=F32)[None])
    count = len(bits) if harness.ON_GPU else len(bits) - 1  # a CPU flushes the subnormal
    np.testing.assert_array_equal(found[0, :count, 0], values[0, :count, 0])


@pytest.mark.gpu
def test_float8_sums_do_not_lose_bits_as_they_grow():
    """Tensor cores keep about 14 bits. Over thousands of positive terms they would drift."""
    problem = layer((2, 12, 12, 1024), 64, dtype=F8, out=F32)
    a, b = map(np.abs, normal(problem))
    assert rms_error(run(problem, GEMM, a, b), problems.expected(problem, a, b)) < 2**-8


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        layer((1, 32, 32), 32, dtype=F16),
        *(on_gpu(layer((2, 20, 20, 256), 256, dtype=dtype)) for dtype in (BF16, F16, F32)),
    ],
)
def test_winograd_is_within_two_and_a_half_times_the_direct_error(problem):
    assert error_of(problem, WINOGRAD) <= 2.5 * error_of(problem, GEMM)


def test_auto_takes_winograd_only_under_fast_math_and_never_in_float16():
    def algorithms(dtype, fast_math):
        shapes = (4, 128, 128, 512), (3, 3, 512, 512)
        both = jax.value_and_grad(lambda x, w: pallas_conv.conv(x, w).sum())
        fast = pallas_conv.accelerate(both, fast_math=fast_math)
        arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        return {plan.algorithm for plan in pallas_conv.explain(fast, *arrays, device="H100")}

    assert WINOGRAD in algorithms(BF16, fast_math=True)
    assert WINOGRAD not in algorithms(BF16, fast_math=False) | algorithms(F16, fast_math=True)


PRESETS = lax.DotAlgorithmPreset


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("precision", "exact"),
    [
        *((p, True) for p in ("F32_F32_F32", PRESETS.TF32_TF32_F32_X3, PRESETS.BF16_BF16_F32_X6)),
        *((p, False) for p in ("BF16_BF16_F32", PRESETS.TF32_TF32_F32, PRESETS.DEFAULT)),
        (lax.DotAlgorithm(np.float32, np.float32, np.float32), True),
        (lax.DotAlgorithm(np.float16, np.float16, np.float32), False),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_dot_algorithm_means_the_same_to_a_kernel_and_to_xla(precision, exact):
    def gradients(x, w, **options):
        layer = functools.partial(pallas_conv.conv, precision=precision, **options)
        y, pull_back = jax.vjp(layer, x, w)
        return y, pull_back(y)

    x, w = np.ones((1, 8, 16), F32), np.ones((3, 16, 16), F32)
    plans = pallas_conv.explain(gradients, x, w, algorithm="implicit_gemm", device="H100")
    assert [plan._problem.exact_float32 for plan in plans] == [exact] * 3
    on_xla = harness.lowered_for_cuda(functools.partial(gradients, algorithm="xla"), x, w).as_text()
    assert on_xla.count("precision HIGHEST") == (6 if exact else 0)


@pytest.fixture
def tf32_is_off(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


def lax_layer(convolve, x, w):
    return convolve(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


FLOAT32_LAYERS = {
    "conv": functools.partial(pallas_conv.conv, activation="silu"),
    "named_precision": functools.partial(pallas_conv.conv, precision="tensorfloat32"),
    "drop_in": functools.partial(lax_layer, pallas_conv.conv_general_dilated),
    "transposed": functools.partial(lax_layer, pallas_conv.conv_transpose),
    "accelerate": lambda x, w: pallas_conv.accelerate(
        functools.partial(lax_layer, lax.conv_general_dilated), fast_math=True
    )(x, w),
}


def all_passes(layer, x, w):
    y, pull_back = jax.vjp(layer, x, w)
    return y, *pull_back(y)


@pytest.mark.usefixtures("tf32_is_off")
@pytest.mark.parametrize("name", FLOAT32_LAYERS)
def test_nvidias_override_keeps_tf32_out_of_every_pass(name):
    arrays = [jax.ShapeDtypeStruct(shape, F32) for shape in ((64, 784, 128), (3, 128, 128))]
    step = functools.partial(all_passes, FLOAT32_LAYERS[name])
    on_hopper, on_ampere = (pallas_conv.explain(step, *arrays, device=d) for d in ("H100", "A100"))
    assert [plan._problem.exact_float32 for plan in on_hopper] == [True] * 3
    assert WINOGRAD not in {plan.algorithm for plan in on_hopper}
    assert GEMM not in {plan.algorithm for plan in on_ampere}


@pytest.mark.usefixtures("tf32_is_off")
def test_nvidias_override_covers_the_float32_gradients_of_a_16_bit_layer():
    step = functools.partial(all_passes, functools.partial(pallas_conv.conv, out_dtype=F32))
    plans = pallas_conv.explain(step, np.ones((1, 8, 16), BF16), np.ones((3, 16, 16), BF16))
    assert [plan._problem.exact_float32 for plan in plans] == [False, True, True]


@pytest.mark.hopper
@pytest.mark.usefixtures("tf32_is_off")
def test_nvidias_override_gives_float32s_accuracy():
    def layer_on_kernel(x, w, interpret):
        return pallas_conv.conv(x, w, algorithm=GEMM, interpret=interpret)

    problem = layer((1, 9, 24), 16, dtype=F32)
    x, w = normal(problem)
    assert rms_error(harness.run(layer_on_kernel, x, w), problems.expected(problem, x, w)) < 1e-6
    with pytest.raises(ValueError, match="NVIDIA_TF32_OVERRIDE"):
        pallas_conv.conv(x, w, algorithm=WINOGRAD, interpret=True)
