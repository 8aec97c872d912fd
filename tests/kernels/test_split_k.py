"""Split-K in the implicit GEMM's forward kernel: its values, when it is offered, and its name."""

import dataclasses
import math

import harness
import numpy as np
import problems
import pytest
from harness import on_gpu
from input_work import GRADIENT, NORM, NOTHING, SKIP, THREE, TWO, Case
from launches import check_launches
from plans import (
    BROADCAST,
    GEMM,
    INTEGER,
    PLAIN,
    REQUANTISE,
    RESIDUAL,
    SAVING,
    call_of,
    check,
    kernel,
    plan_for,
    ranked,
    spec_of,
    with_stats,
)
from problems import F8, F16, F32, I8, I32, layer

from pallas_conv._src.kernels.implicit_gemm import geometry
from pallas_conv._src.kernels.implicit_gemm.geometry import Config, Halo
from pallas_conv._src.planner import choose, inputs, search, stored
from pallas_conv._src.planner.entries import Choice
from pallas_conv._src.primitive.run import run

DEEP = layer((2, 8, 8, 1280), 1280)


def split(plans):
    found = [plan for plan in plans if plan.decisions.get("split_k", 1) > 1]
    if not found:  # on the other cards, the splits must divide the steps of channels
        harness.needs_hopper()
    assert found, "no plan has split-K"
    return found


def from_best_to_worst(plans, rank):
    return plans[(len(plans) - 1) * rank**2 // 4]


def assert_stores_partials(plan):
    """The kernel's one result holds an accumulator for each split."""
    call = lambda *arrays: run(plan, ["cuda"], call_of(plan), *arrays)  # noqa: E731
    text = harness.lowered_for_cuda(call, *inputs.flat(inputs.types(plan.spec))).as_text()
    [launch] = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    *_, partials, _, dtype = launch.rpartition("->")[2].strip(" ()>").split("x")
    problem = plan.setup.spec.problem
    assert plan.config.split_k > 1
    assert int(partials) == plan.config.split_k * problem.groups
    assert dtype == ("i32" if problem.acc_dtype == I32 else "f32")


def tile(pixels, tile_k, split_k, halo=Halo.ROWS, features=64, **rest):
    return Config(features, *pixels, tile_k, halo, split_k=split_k, **rest)


SMALL = {
    "even": (layer((2, 4, 4, 128), 72), tile((2, 4, 4), 32, 2, Halo.ROWS_AND_COLUMNS), RESIDUAL),
    "ragged_with_a_channel_tail": (
        layer((1, 6, 7, 136), 21, taps=[3, 1], dtype=F16),
        tile((1, 4, 8), 32, 3, epilogue_subtiles=2),
        SAVING,
    ),
    "strided_groups": (
        layer((2, 7, 7, 96), 40, taps=2, stride=2, groups=2),
        tile((2, 4, 4), 16, 2),
        BROADCAST,
    ),
    "strided_dx": (layer((1, 7, 6, 24), 80, "dx", stride=2), tile((1, 4, 4), 32, 2), RESIDUAL),
    "swap_ab": (layer((1, 8, 8, 96), 16, taps=1), tile((1, 8, 8), 32, 3, features=16), RESIDUAL),
    "tf32": (layer((2, 9, 48), 16, dtype=F32), tile((2, 12, 1), 16, 2), PLAIN),
    "exact_float32": (layer((2, 9, 48), 16, dtype=F32, exact=True), tile((2, 12, 1), 16, 2), PLAIN),
    "int8": (layer((2, 8, 96), 32, dtype=I8), tile((2, 8, 1), 32, 2), REQUANTISE),
    "float8": (layer((2, 8, 96), 32, dtype=F8, out=F16), tile((2, 8, 1), 32, 2), RESIDUAL),
}


@pytest.mark.ragged
@pytest.mark.parametrize("name", harness.slow_except(SMALL, "even"))
def test_the_partials_add_up(name):
    (problem, config, fused), rng = SMALL[name], np.random.default_rng(0)
    arrays = fused.arrays(problem.result_shape, rng)
    plan = plan_for(problem, config, fused, arrays)
    assert_stores_partials(plan)
    check(plan, fused, *problems.inputs(problem, rng), arrays)


LARGE = {
    "unet": (DEEP, RESIDUAL),
    "unet_dx": (layer((2, 16, 16, 320), 1280, "dx"), PLAIN),
    "ragged": (layer((1, 7, 7, 1096), 203, dtype=F16), SAVING),
    "pointwise": (layer((1, 7, 7, 2048), 512, taps=1), RESIDUAL),
    "strided_groups": (layer((2, 14, 14, 1408), 256, stride=2, groups=2), BROADCAST),
    "strided_dx": (layer((1, 14, 13, 256), 712, "dx", stride=2), RESIDUAL),
    "volume": (layer((1, 4, 4, 4, 320), 320), PLAIN),
    "few_features": (layer((2, 16, 16, 640), 4), RESIDUAL),
    "tf32": (layer((1, 7, 7, 520), 256, dtype=F32), RESIDUAL),
    "exact_float32": (layer((1, 7, 7, 232), 256, dtype=F32, exact=True), PLAIN),
    "int8": (layer((1, 7, 7, 1168), 256, dtype=I8, out=I32), INTEGER),
    "float8": (layer((1, 7, 7, 1168), 256, dtype=F8, out=F16), RESIDUAL),
}


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("name", list(map(on_gpu, LARGE)))
def test_plans_from_the_best_to_the_worst(name, rank):
    (problem, fused), rng = LARGE[name], np.random.default_rng(0)
    arrays = fused.arrays(problem.result_shape, rng)
    plans = split(ranked(problem, GEMM, fused.program(problem.result_shape, arrays)))
    plan = from_best_to_worst(plans, rank)
    assert_stores_partials(plan)
    check(plan, fused, *problems.inputs(problem, rng), arrays)


@pytest.mark.gpu
@pytest.mark.repeats
def test_the_same_inputs_give_the_same_bits():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(DEEP.dtype) for shape in DEEP.input_shapes)
    plan = split(ranked(dataclasses.replace(DEEP, out_dtype=F32), GEMM))[0]
    harness.run_repeatedly(20, kernel(plan), x, w)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("problem", "before", "after"),
    [
        on_gpu(layer((2, 3, 4, 264), 16), NORM, NOTHING),
        (layer((1, 4, 4, 128), 88), NORM.joined(*THREE), SKIP.joined(others=TWO)),
        on_gpu(layer((2, 8, 8, 1288), 640), NORM, SKIP),
        on_gpu(layer((2, 14, 14, 128), 712, "dx", stride=2), GRADIENT, NOTHING),
    ],
)
@pytest.mark.slow
def test_prologues_and_joins_stay_in_the_kernel(problem, before, after):
    each = Case(problem, GEMM, before, after=after)
    plan = split(each.plans(sms=132))[0]
    assert_stores_partials(plan)
    each.check(plan)


@pytest.mark.parametrize(
    "problem", [layer((1, 4, 4, 192), 24, out=F32), on_gpu(layer((2, 8, 8, 704), 320, out=F32))]
)
@pytest.mark.slow
def test_stats_are_those_of_the_whole_sum(problem):
    rng = np.random.default_rng(0)
    # So small that the sums of squares are exact too.
    shapes = *problem.input_shapes, problem.features, problem.y_shape
    dtypes = problem.dtype, problem.dtype, F32, F32
    x, w, bias, skip = map(harness.integers, [rng] * 4, shapes, dtypes, [1] * 4)
    plan = split(search.ranked(with_stats(problem), [GEMM]))[0]
    assert_stores_partials(plan)

    def call(*arrays, interpret):
        return run(plan.replace(interpret=interpret), ["cuda"], call_of(plan), *arrays)

    y, stats = harness.run(call, x, w, bias.reshape(1, 1, 1, -1), skip)
    expected = np.maximum(problems.expected(problem, x, w) + bias + skip, 0)
    harness.assert_exact(y, expected, F32)
    harness.assert_exact(stats, [term.sum((0, 1, 2)) for term in (expected, expected**2)], F32)


@pytest.mark.hopper
def test_auto_splits_a_deep_layer_on_few_pixels():
    assert choose.modelled(spec_of(DEEP), "auto", may_fall_back=True).decisions["split_k"] > 1


@pytest.mark.parametrize("problem", [layer((32, 28, 28, 1280), 256), layer((1, 8, 8, 64), 64)])
@pytest.mark.hopper
def test_neither_a_large_layer_nor_a_shallow_one_is_split(problem):
    assert {plan.config.split_k for plan in ranked(problem, GEMM)} == {1}


@pytest.mark.hopper
def test_every_split_fits_one_wave_and_keeps_to_the_lower_bound():
    plans = split(ranked(DEEP, GEMM))
    check_launches(plans[::20])
    for plan in plans:
        spec = plan.setup.spec
        assert math.prod(geometry.grid(spec.problem, plan.config)) <= spec.device.sms
        assert plan.kernel.min_cycles(spec, plan.config) <= plan.cycles


@pytest.mark.hopper
def test_a_name_or_a_stored_choice_without_split_k_means_one():
    plans = ranked(DEEP, GEMM)
    best = split(plans)[0]
    unsplit = next(p for p in plans if p.config == dataclasses.replace(best.config, split_k=1))
    assert best.cycles < unsplit.cycles
    assert str(best) == f"{unsplit} split_k={best.config.split_k}"
    assert "split_k" not in Choice.of(unsplit).as_json()["decisions"]
    for plan in (best, unsplit):
        assert stored.plan(plan.spec, [GEMM], [Choice.of(plan)]) == plan
    outdated = dataclasses.replace(Choice.of(unsplit), revision=0)
    assert stored.plan(unsplit.spec, [GEMM], [outdated]) == unsplit
