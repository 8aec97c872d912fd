"""A prologue whose result the kernel stores too."""

import dataclasses

import harness
import numpy as np
import pytest
from harness import on_gpu
from input_work import ACTIVATION, GAIN, GRADIENT, NORM, NOTHING, SKIP, THREE, TWO, Case
from plans import GEMM
from problems import F16, F32, layer

from pallas_conv._src.planner import search
from pallas_conv._src.spec.problem import PaddingMode


def case(problem, lhs, after=NOTHING, mode=PaddingMode.ZEROS, **decisions):
    problem = dataclasses.replace(problem, padding_mode=mode)
    return lambda: Case(problem, GEMM, lhs, after=after, decisions=decisions, is_stored=True)


SMALL = {
    "pointwise": case(layer((3, 5, 7, 136), 72, taps=1), SKIP, features=64),
    "both_halos": case(layer((3, 9, 11, 24), 16), NORM, halo="rows_and_columns", images=1),
    "row_halo": case(layer((3, 5, 7, 16), 72, dtype=F16), GRADIENT, halo="rows", images=2),
    "no_halo": case(layer((2, 5, 7, 12), 16, dilation=2, dtype=F32), GAIN, halo="none"),
    "exact_float32": case(layer((2, 4, 5, 16), 16, dtype=F32, exact=True), NORM),
    "dx": case(layer((2, 6, 5, 24), 40, "dx"), GRADIENT, after=SKIP),
    "causal": case(layer((2, 21, 16), 16, taps=4, padding=(3, 0)), ACTIVATION),
    "larger_output": case(layer((1, 2, 3, 4, 16), 16, padding=(2, 2)), ACTIVATION),
    "groups": case(layer((2, 4, 5, 48), 32, groups=2), GAIN),
    "joined": case(layer((2, 5, 6, 88), 16), NORM.joined(*TWO)),
    "reflected": case(layer((1, 3, 4, 5, 16), 16), NORM, mode=PaddingMode.REFLECT),
}


@pytest.mark.ragged
@pytest.mark.parametrize("name", harness.slow_except(SMALL, "pointwise", "both_halos"))
def test_the_kernel_stores_every_element(name):
    harness.needs_hopper()
    each = SMALL[name]()
    each.check(each.plans(sms=2)[0])


@pytest.mark.slow
def test_each_split_of_k_stores_its_own_channels():
    each = case(layer((1, 3, 4, 256), 16), GAIN, split_k=2)()
    harness.needs_hopper()
    each.check(each.plans(sms=4)[0])


@pytest.mark.slow
def test_float32_is_stored_with_all_its_bits():
    harness.needs_hopper()
    each = case(layer((2, 5, 7, 16), 16, dtype=F32), ACTIVATION)()
    x = np.random.default_rng(0).uniform(1, 2, each.problem.x_shape).astype(F32)
    x[0, 0, 0, :2] = np.inf, np.nan
    _, stored = each.results(each.plans(sms=2)[0], x, *each.arrays[1:])
    np.testing.assert_array_equal(stored, x + 1, strict=True)


LARGE = {
    "pointwise": case(layer((6, 28, 28, 256), 64, taps=1), SKIP),
    "wide": case(layer((6, 14, 14, 328), 264, taps=1, dtype=F32), SKIP),
    "small_images": case(layer((37, 9, 9, 128), 128), NORM),
    "dx": case(layer((4, 27, 29, 136), 72, "dx", dtype=F32), GRADIENT),
    "joined": case(layer((4, 20, 20, 128), 64), NORM.joined(*THREE), mode=PaddingMode.CIRCULAR),
}


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("name", list(map(on_gpu, LARGE)))
def test_plans_from_the_best_to_the_worst(name, rank):
    harness.needs_hopper()
    each = LARGE[name]()
    plans = each.plans(sms=6)
    each.check(plans[(len(plans) - 1) * rank**2 // 4])


UNCOVERED = {
    "strided": layer((2, 8, 8, 16), 16, stride=2),
    "strided_dx": layer((2, 8, 8, 16), 16, "dx", stride=2),
    "smaller_output": layer((2, 8, 8, 16), 16, padding=(1, 0)),
    "between_taps": layer((2, 8, 8, 16), 16, taps=2, dilation=2),
    "cropped": layer((2, 8, 8, 16), 16, padding=(-1, 3)),
}


@pytest.mark.parametrize("name", harness.slow_except(UNCOVERED, "strided"))
def test_xla_stores_it_if_the_boxes_do_not_cover_x(name):
    each = case(UNCOVERED[name], GAIN)()
    assert not each.plans(sms=2)
    each.check(next(search.ranked(each.spec, [GEMM])))
