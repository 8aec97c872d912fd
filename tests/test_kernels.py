"""Every kernel against NumPy in float64. The data are small integers, so the results are exact."""

import dataclasses

import harness
import jax
import jax.numpy as jnp
import numpy as np
import problems
import pytest
from absl.testing import parameterized
from problems import BF16, F16, F32, layer

from pallas_conv._src import accuracy, device, epilogue, planner
from pallas_conv._src.kernels import direct, direct_dw, implicit_gemm, implicit_gemm_dw

GEMM, DIRECT = "implicit_gemm", "direct"


@dataclasses.dataclass(frozen=True)
class Fused:
    """`fn(xp, y, *arrays)` in NumPy or JAX: the result, and then the values to save.

    A kind is an array's dtype, and whether it spans the batch, the pixels and the channels.
    """

    fn: object = lambda xp, y: [y]
    kinds: tuple = ()

    def arrays(self, shape, rng):
        def sizes(batch, spatial, channels):
            whole = [batch, *[spatial] * (len(shape) - 2), channels]
            return np.where(whole, shape, 1) if any(whole) else ()

        return [harness.integers(rng, sizes(*whole), dtype) for dtype, whole in self.kinds]

    def trace(self, shape, arrays):
        sums = jax.ShapeDtypeStruct(shape, F32)
        return epilogue.from_jaxpr(jax.make_jaxpr(lambda y: self.fn(jnp, y, *arrays))(sums))

    def program(self, shape, arrays):
        """As it is under `jit`, where a scalar is an operand and not a constant."""
        found = []
        jax.eval_shape(lambda arrays: found.append(self.trace(shape, arrays)[0]), arrays)
        return found[0]


CHANNEL, IMAGE, PIXEL, FULL, SCALAR = (0, 0, 1), (1, 0, 1), (0, 1, 0), (1, 1, 1), (0, 0, 0)
PLAIN = Fused()
RESIDUAL = Fused(
    lambda xp, y, bias, skip: [xp.maximum(y + bias + skip, 0)], ((BF16, CHANNEL), (BF16, FULL))
)
BROADCAST = Fused(
    lambda xp, y, gate, mask, gain: [(y * gate + mask) * gain],
    ((F32, IMAGE), (F16, PIXEL), (F32, SCALAR)),
)
SAVING = Fused(
    lambda xp, y, scale, skip: [abs(y * scale) + skip, y, (y * scale).astype(BF16)],
    ((F32, CHANNEL), (F16, FULL)),
)


def gemm(features, pixels, depth, halo, **rest):
    return implicit_gemm.Config(features, *pixels, depth=depth, halo=halo, **rest)


def gemm_dw(features, taps, channels, pixels, splits):
    return implicit_gemm_dw.Config(*features, *taps, channels, *pixels, splits=splits)


def sliding(lanes, columns, taps, channels=1, consumers=2):
    return direct.Config(*lanes, columns, *taps, channels, consumers)


def sliding_dw(lanes, columns, taps, splits, consumers=2):
    return direct_dw.Config(*lanes, columns, *taps, 1, consumers, splits=splits)


def plan_for(problem, how, fused, arrays, cores=device.H100.cores):
    """`how` is a config, or an algorithm whose best config is taken."""
    program = fused.program(problem.result_shape, arrays)
    if isinstance(how, str):
        return planner.candidates(problem, program, how, cores)[0]
    algorithm = DIRECT if isinstance(how, direct.Config) else GEMM
    # Two blocks on the GPU too, so that each takes several tiles and its rings wrap.
    return planner.Plan(algorithm, "", how, problem, program, cores=2)


def kernel(plan, fused=PLAIN):
    def call(a, b, *arrays, interpret):
        _, operands = fused.trace(plan.problem.result_shape, arrays)
        return planner.run(dataclasses.replace(plan, interpret=interpret), a, b, *operands)

    return call


def check(plan, fused, a, b, arrays):
    problem = plan.problem
    print(problem, plan.config, plan.cores)  # pytest shows it if the test fails
    results = harness.run(kernel(plan, fused), a, b, *arrays)
    expected = fused.fn(np, problems.expected(problem, a, b), *map(np.float64, arrays))
    dtypes = (problem.out_dtype, *plan.epilogue.saved_dtypes)
    for result, wanted, dtype in zip(results, expected, dtypes, strict=True):
        harness.assert_exact(result, wanted, dtype)


def check_layer(problem, how, fused=PLAIN):
    rng = np.random.default_rng(0)
    arrays = fused.arrays(problem.result_shape, rng)
    check(plan_for(problem, how, fused, arrays), fused, *problems.inputs(problem, rng), arrays)


def named(cases):
    return parameterized.named_parameters((name, *case) for name, case in cases.items())


TRANSPOSED = {"taps": [4, 1], "lhs_dilation": [2, 3], "stride": [1, 2]}
TRANSPOSED |= {"padding": [(2, -1), (1, 2)]}  # and two of the columns' three phases have no taps
CROPPED = {"taps": [2, 3, 2], "dilation": [1, 2, 1], "padding": [(1, 0), (-1, 3), (2, -1)]}

SMALL = {
    "gemm_halo_on_both_axes": (layer((1, 9, 10, 72), 72), gemm(64, (1, 5, 8), 64, 2), RESIDUAL),
    "gemm_halo_on_rows_wide_tile": (
        layer((3, 7, 5, 24), 136, taps=[3, 2], dilation=[2, 1], dtype=F16),
        gemm(128, (2, 7, 5), 32, 1),
        SAVING,
    ),
    "gemm_strided_groups": (
        layer((2, 11, 7, 48), 72, stride=2, groups=2, out=F32),
        gemm(64, (2, 4, 4), 32, 2),
        BROADCAST,
    ),
    "gemm_3d_float32_no_halo": (
        layer((1, 3, 5, 6, 12), 21, dtype=F32, **CROPPED),
        gemm(64, (1, 3, 6), 16, 0),
    ),
    "gemm_transposed": (layer((2, 5, 4, 16), 24, **TRANSPOSED), gemm(64, (2, 4, 4), 16, 1), SAVING),
    "gemm_resident_weights_stored_in_bands": (
        layer((3, 7, 8, 40), 72, taps=[3, 2]),
        gemm(64, (1, 4, 8), 32, 2, weight_slots=0, stores=2),
        RESIDUAL,
    ),
    "gemm_exact_float32": (layer((2, 19, 20), 9, dtype=F32, exact=True), GEMM),
    "gemm_thin_stem": (layer((2, 12, 11, 3), 16, taps=[5, 4], stride=2), GEMM, RESIDUAL),
    "gemm_dx_strided_merged_groups": (
        layer((2, 11, 9, 48), 40, "dx", taps=[3, 4], stride=2, groups=2),
        gemm(64, (2, 6, 5), 32, 1),
    ),
    "gemm_dx_1d_float32": (
        layer((3, 41, 10), 19, "dx", taps=4, dilation=2, stride=3, padding=(-1, 4), dtype=F32),
        GEMM,
    ),
    "gemm_dw_nine_taps_split": (
        layer((3, 5, 7, 72), 24, "dw"),
        gemm_dw((64, 1), (3, 3), 64, (2, 6, 4), splits=3),
    ),
    "gemm_dw_strided_wide_tile": (
        layer((2, 9, 7, 136), 136, "dw", taps=[3, 2], stride=2, dtype=F16),
        gemm_dw((128, 1), (2, 1), 128, (2, 6, 4), splits=1),
    ),
    "gemm_dw_1d_groups": (
        layer((2, 40, 24), 272, "dw", taps=5, dilation=2, padding=(-1, 6), groups=2, out=F32),
        gemm_dw((64, 3), (1, 5), 16, (1, 1, 32), splits=2),
    ),
    "gemm_dw_transposed_thin_float32": (
        layer((2, 5, 4, 24), 3, "dw", taps=[4, 3], lhs_dilation=2, dtype=F32),
        GEMM,
    ),
    "direct_depthwise": (
        layer((2, 9, 13, 40), 40, groups=40),
        sliding((1, 8, 32), 7, (3, 3)),
        RESIDUAL,
    ),
    "direct_strided_with_ragged_steps": (
        layer((3, 7, 13, 68), 68, groups=68, stride=2, taps=[3, 5], dtype=F16),
        sliding((2, 2, 64), 7, (2, 3), consumers=3),
        SAVING,
    ),
    "direct_3d_groups_exact_float32": (
        layer((1, 2, 5, 6, 6), 15, groups=3, dtype=F32, exact=True, **CROPPED),
        sliding((1, 8, 32), 6, (3, 2), channels=2),
    ),
    "direct_transposed_multiplier": (
        layer((2, 5, 4, 5), 15, groups=5, out=F32, **TRANSPOSED),
        sliding((2, 8, 16), 3, (2, 1)),
        BROADCAST,
    ),
    "direct_dx_strided": (layer((2, 9, 12, 24), 24, "dx", groups=24, stride=2), DIRECT),
    "direct_dw_depthwise": (
        layer((3, 9, 13, 40), 40, "dw", groups=40, taps=[3, 5], padding=[(2, 0), (-1, 3)]),
        sliding_dw((1, 8, 32), 7, (3, 3), splits=3, consumers=3),
    ),
    "direct_dw_groups_exact_float32": (
        layer((2, 9, 7, 6), 9, "dw", groups=3, stride=2, dilation=[1, 2], dtype=F32, exact=True),
        sliding_dw((2, 8, 16), 4, (2, 3), splits=1),
    ),
}

LARGE = {
    f"{name}_{computes}": (layer(x_shape, features, computes, **options), algorithm, fused)
    for name, algorithm, x_shape, features, options in [
        ("resnet", GEMM, (16, 28, 28, 128), 128, {}),
        ("deep", GEMM, (33, 7, 7, 512), 520, {"dtype": F16}),
        ("downsample", GEMM, (8, 57, 55, 64), 128, {"stride": 2}),
        ("stem", GEMM, (4, 224, 224, 3), 64, {"taps": 7, "stride": 2}),
        ("upsample", GEMM, (8, 16, 16, 128), 64, {"taps": 4, "lhs_dilation": 2, "padding": (2, 2)}),
        ("video", GEMM, (1, 9, 30, 30, 64), 96, {}),
        ("audio_float32", GEMM, (4, 1500, 80), 256, {"dtype": F32}),
        ("convnext", DIRECT, (8, 28, 28, 192), 192, {"groups": 192, "taps": 7}),
        ("mobilenet", DIRECT, (8, 56, 56, 144), 144, {"groups": 144, "stride": 2}),
        ("mamba", DIRECT, (2, 2048, 768), 768, {"groups": 768, "taps": 4, "padding": (3, 0)}),
        ("conformer", DIRECT, (4, 500, 256), 256, {"groups": 256, "taps": 31}),
        ("exact_float32", DIRECT, (4, 20, 20, 32), 48, {"dtype": F32, "exact": True}),
    ]
    for computes, fused in [("y", RESIDUAL), ("dx", PLAIN), ("dw", PLAIN)]
}


class SmallTest(parameterized.TestCase):
    @named(SMALL)
    def test_layer(self, *case):
        check_layer(*case)


def random_case(seed, pixels):
    """A geometry, an epilogue, and any of the plans: the cost model's winners are few of them."""
    rng = np.random.default_rng(seed)
    algorithm, computes = (GEMM, DIRECT)[seed % 2], ("y", "dx", "y", "dw", "dw")[seed % 5]
    depthwise = algorithm == DIRECT and rng.random() < 0.7
    problem = problems.random_problem(rng, computes, pixels=pixels, depthwise=depthwise)
    fused = rng.choice([PLAIN, RESIDUAL, BROADCAST, SAVING]) if computes == "y" else PLAIN
    arrays = fused.arrays(problem.result_shape, rng)
    program = fused.program(problem.result_shape, arrays)
    cores, count = int(rng.choice([3, device.H100.cores])), int(rng.choice([5, 50, 500]))
    plan = rng.choice(planner.candidates(problem, program, algorithm, cores, count))
    return plan, fused, *problems.inputs(problem, rng), arrays


CAUSAL = {"taps": 4, "padding": (3, 0)}


class LocalityTest(parameterized.TestCase):
    @named(
        {
            # Each step is wider than a group, and each tile holds both images and both sides.
            "gemm": (layer((2, 21, 24), 80, groups=2, **CAUSAL), gemm(64, (2, 11, 1), 16, 1)),
            "merged": (layer((2, 21, 24), 16, groups=2, **CAUSAL), gemm(64, (2, 12, 1), 32, 1)),
            "direct": (
                layer((2, 21, 12), 8, groups=4, **CAUSAL),
                sliding((2, 16, 8), 11, (1, 3), channels=3),
            ),
        }
    )
    def test_a_nan_reaches_only_the_outputs_that_read_it(self, problem, config):
        x, w = problems.inputs(problem, np.random.default_rng(0))
        x[1, 8, problem.group_channels] = x[0, 20, problem.group_channels - 1] = np.nan
        self.assertEqual(
            np.isnan(problems.expected(problem, x, w)).sum(), 5 * problem.group_features
        )
        check(plan_for(problem, config, PLAIN, []), PLAIN, x, w, [])

    @parameterized.parameters(GEMM, DIRECT)
    def test_a_nan_stays_in_its_channel_of_the_weight_gradient(self, algorithm):
        problem = layer((2, 21, 16), 6, "dw", groups=2, **CAUSAL)
        x, dy = problems.inputs(problem, np.random.default_rng(0))
        x[1, 8, 8] = dy[0, 20, 2] = np.nan
        check(plan_for(problem, algorithm, PLAIN, []), PLAIN, x, dy, [])


def check_repeats(problem, how, tolerance, repeats):
    """On real numbers, whose sums depend on their order and whose products on every bit."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(problem.dtype) for shape in problem.input_shapes)
    call = harness.compiled(kernel(plan_for(problem, how, PLAIN, [])), a, b)
    first, *others = (np.asarray(call(a, b)[0]) for _ in range(repeats))
    assert accuracy.worst_error(first, problems.expected(problem, a, b)) < tolerance
    assert all(each.tobytes() == first.tobytes() for each in others)


def test_float32_weight_gradient_keeps_more_bits_than_tf32_and_repeats():
    problem = layer((2, 30, 8), 8, "dw", dtype=F32)
    check_repeats(problem, gemm_dw((64, 1), (1, 3), 16, (1, 1, 32), 3), 2**-11, repeats=2)


@pytest.mark.gpu  # on the class, because `parameterized` drops a method's marks
class LargeTest(parameterized.TestCase):
    @named(LARGE)
    def test_layer(self, *case):
        check_layer(*case)

    @parameterized.parameters(range(100))
    def test_random_geometry_and_config(self, seed):
        check(*random_case(seed, pixels=6000))

    @named({name: case for name, case in LARGE.items() if name.startswith(("resnet", "convnext"))})
    def test_same_bits_every_time(self, problem, algorithm, _):
        problem = dataclasses.replace(problem, out_dtype=F32)
        check_repeats(problem, algorithm, accuracy.tolerance(F32, "highest"), repeats=20)
