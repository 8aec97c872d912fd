"""A NaN in a pixel that no output reads stays out of the weight gradient."""

import dataclasses

import harness
import hypothesis
import numpy as np
import plans
import problems
import pytest
from plans import DIRECT, GEMM, Having
from problems import F32, layer

from pallas_conv._src.kernels.rewrites import unread
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec.problem import PaddingMode

VALID = {"padding": (0, 0)}
REMAINDER = layer((1, 8, 8, 16), 16, "dw", stride=2, **VALID)
DEPTHWISE = dataclasses.replace(REMAINDER, groups=16)
THIN = layer((1, 12, 12, 1), 1, "dw", stride=2, dtype=F32, **VALID)
CASES = {
    "remainder": (REMAINDER, Having(GEMM)),
    "remainder_sm80": (REMAINDER, Having(GEMM, "sm80")),
    "depthwise": (DEPTHWISE, Having(DIRECT)),
    "filter": (THIN, Having(DIRECT, "filter")),
    "stem": (layer((1, 15, 15, 3), 16, "dw", taps=4, stride=4, **VALID), Having(GEMM)),
    "gaps": (layer((1, 9, 9, 16), 16, "dw", taps=1, stride=2), Having(GEMM)),
    "dilated": (layer((1, 19, 16), 16, "dw", dilation=8, **VALID), Having(GEMM)),
    "dilated_stride": (layer((1, 13, 16), 16, "dw", dilation=3, stride=2, **VALID), Having(GEMM)),
    "cropped": (layer((1, 12, 64), 16, "dw", padding=(-2, -2)), Having(GEMM, "adjoint")),
    "transposed": (layer((1, 9, 16), 16, "dw", lhs_dilation=2, padding=(-3, -3)), Having(GEMM)),
    "upsampled": (layer((1, 9, 16), 16, "dw", upsampling=2, padding=(-2, -3)), Having(GEMM)),
    "circular": (
        dataclasses.replace(
            layer((1, 19, 1), 1, "dw", taps=2, stride=3, padding=(1, 0), dtype=F32),
            padding_mode=PaddingMode.CIRCULAR,
        ),
        Having(DIRECT, "filter"),
    ),
}


def check(problem, how):
    x, dy = problems.inputs(problem, np.random.default_rng(0))
    adjoint = dataclasses.replace(problem, computes="dx")
    is_unread = problems.expected(adjoint, np.ones(problem.y_shape), np.ones(problem.w_shape)) == 0
    assert is_unread.any()
    expected = problems.expected(problem, x, dy)
    x[is_unread] = np.nan
    plan = plans.plan_for(problem, how, plans.PLAIN, [])

    def gradient(x, dy, interpret):
        return run(plan.replace(interpret=interpret), ["cuda"], plans.call_of(plan), x, dy)[0]

    harness.assert_exact(harness.run(gradient, x, dy), expected, problem.out_dtype)


@pytest.mark.parametrize("name", harness.slow_except(CASES, "remainder"))
def test_an_unread_nan_does_not_reach_the_weight_gradient(name):
    check(*CASES[name])


@problems.quick(300)
@hypothesis.given(problems.axes(size=30, taps=5, step=4, padding=6))
def test_every_unread_pixel_that_a_tile_can_meet_is_found(axis):
    def pixels(outputs):
        taps = range(axis.taps)
        positions = {o * axis.stride + t * axis.dilation - axis.low for o in outputs for t in taps}
        return {i for i in range(axis.size) if i * axis.lhs_dilation in positions}

    read = pixels(range(axis.outputs))
    exposed = pixels(range(axis.outputs + 200)) - read
    kept = set(np.flatnonzero(unread._is_read(axis)))
    assert read <= kept
    assert not exposed & kept
    if exposed:
        assert unread.exposes_unread(axis)
    elif axis.low >= 0 and axis.lhs_dilation == 1:
        assert not unread.exposes_unread(axis)


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2}, {"taps": 1, "stride": 2}, {"taps": 7, "stride": 2}, {"dilation": 36}],
)
def test_the_usual_layers_need_no_copy(options):
    assert not unread.zero_unread(layer((8, 28, 28, 64), 64, "dw", **options)).copies
