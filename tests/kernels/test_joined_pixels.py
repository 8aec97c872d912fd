"""Arrays that are joined or cut along the pixels, which a kernel reads where they lie."""

import dataclasses

import harness
import pytest
from harness import on_gpu
from input_work import GAIN, GRADIENT, LAYER_NORM, NORM, NOTHING, SKIP, Case
from plans import DIRECT, GEMM, WINOGRAD
from problems import F32, layer

from pallas_conv._src.planner import search
from pallas_conv._src.spec.joined import Part
from pallas_conv._src.spec.problem import PaddingMode

PLANES, ROWS, COLUMNS = -4, -3, -2
SAMPLES = COLUMNS
CAUSAL = [(0, 0), (1, 1), (1, 1)]


def along(axis, *sizes):
    """Parts of these sizes. Every other one lies inside a longer array."""
    return tuple(
        Part(n, 0, n, axis) if i % 2 else Part(n + 4, 3, n + 3, axis) for i, n in enumerate(sizes)
    )


def joined(axis, *sizes, work=NOTHING):
    return work.joined(*along(axis, *sizes))


def residual(axis, *sizes):
    return SKIP.joined(others=along(axis, *sizes))


def case(problem, *arguments, mode=PaddingMode.ZEROS, **options):
    return lambda: Case(dataclasses.replace(problem, padding_mode=mode), *arguments, **options)


SMALL = {
    "frames": case(layer((2, 4, 4, 5, 16), 16, padding=CAUSAL), GEMM, joined(PLANES, 2, 2)),
    "frames_dw": case(layer((2, 4, 3, 5, 16), 16, "dw"), GEMM, joined(PLANES, 1, 3, work=GAIN)),
    "frames_of_dy": case(layer((2, 4, 3, 5, 16), 16, "dw"), GEMM, rhs=joined(PLANES, 3, 1)),
    "frames_of_a_residual": case(layer((2, 3, 4, 5, 16), 16), GEMM, after=residual(PLANES, 1, 2)),
    "frames_depthwise": case(
        layer((1, 4, 4, 6, 16), 16, groups=16),
        DIRECT,
        joined(PLANES, 2, 2),
        after=residual(PLANES, 3, 1),
    ),
    "frames_dx": case(
        layer((1, 6, 4, 6, 16), 16, "dx", stride=2),
        GEMM,
        joined(PLANES, 1, 2),
        after=residual(PLANES, 3, 3),
    ),
    "frames_with_edges": case(
        layer((1, 3, 4, 5, 16), 16), GEMM, joined(PLANES, 1, 2), mode=PaddingMode.EDGE
    ),
    "samples": case(layer((2, 150, 16), 16, taps=7, padding=(0, 0)), GEMM, joined(SAMPLES, 6, 144)),
    "samples_strided_tf32": case(
        layer((2, 61, 12), 16, taps=4, stride=2, dtype=F32), GEMM, joined(SAMPLES, 3, 58)
    ),
    "samples_dw": case(layer((2, 45, 16), 16, "dw"), GEMM, joined(SAMPLES, 2, 43, work=NORM)),
    "samples_depthwise": case(layer((2, 45, 24), 24, groups=24), DIRECT, joined(SAMPLES, 2, 43)),
    "rows": case(layer((3, 9, 7, 24), 16), GEMM, joined(ROWS, 1, 5, 3, work=LAYER_NORM)),
    "columns_dx": case(
        layer((2, 8, 12, 24), 16, "dx", stride=2),
        GEMM,
        GRADIENT.joined(others=along(COLUMNS, 5, 1)),
    ),
    "columns_reflected": case(
        layer((2, 5, 9, 16), 16), GEMM, joined(COLUMNS, 1, 7, 1), mode=PaddingMode.REFLECT
    ),
    "rows_in_groups": case(layer((2, 7, 6, 128), 128, groups=2), GEMM, joined(ROWS, 4, 3)),
    "rows_depthwise_dw": case(
        layer((2, 7, 6, 24), 24, "dw", groups=24), DIRECT, joined(ROWS, 4, 3)
    ),
    "slice": case(layer((2, 7, 9, 16), 16, stride=2), GEMM, joined(COLUMNS, 9)),
    "slice_winograd": case(layer((2, 5, 6, 16), 16), WINOGRAD, joined(ROWS, 5)),
    "slices_dw": case(layer((2, 5, 7, 16), 16, "dw"), GEMM, joined(ROWS, 5), joined(COLUMNS, 7)),
    "cropped_residual": case(layer((2, 45, 16), 24), GEMM, after=residual(SAMPLES, 45)),
    "sm80": case(layer((2, 9, 7, 24), 16), GEMM, joined(ROWS, 2, 7, work=NORM), kernel="sm80"),
    "sm80_dw": case(layer((2, 5, 9, 24), 16, "dw"), GEMM, joined(COLUMNS, 6, 3), kernel="sm80"),
    "sm80_residual": case(layer((2, 5, 7, 16), 16), GEMM, after=residual(ROWS, 5), kernel="sm80"),
}


@pytest.mark.ragged
@pytest.mark.parametrize("name", harness.slow_except(SMALL, "frames", "samples", "slice"))
def test_a_kernel_reads_the_parts(name):
    each = SMALL[name]()
    each.check(each.plans(sms=2)[0])


LARGE = {
    "frames": case(layer((1, 6, 20, 24, 96), 96, padding=CAUSAL), GEMM, joined(PLANES, 2, 4)),
    "samples": case(layer((3, 1518, 64), 64, taps=7, dilation=3), GEMM, joined(SAMPLES, 18, 1500)),
    "rows_float32": case(layer((3, 27, 29, 72), 80, dtype=F32), GEMM, joined(ROWS, 13, 1, 13)),
    "columns_dw": case(layer((3, 27, 29, 136), 72, "dw"), GEMM, joined(COLUMNS, 11, 18)),
}


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("name", list(map(on_gpu, LARGE)))
def test_plans_from_the_best_to_the_worst(name, rank):
    each = LARGE[name]()
    plans = each.plans(sms=6)
    each.check(plans[(len(plans) - 1) * rank**2 // 4])


LEFT_TO_XLA = {
    "a_seam_in_a_residual": case(layer((2, 8, 8, 16), 16), GEMM, after=residual(ROWS, 3, 5)),
    "a_seam_for_winograd": case(layer((1, 4, 4, 6, 16), 16), WINOGRAD, joined(PLANES, 2, 2)),
    "many_parts": case(layer((2, 8, 8, 16), 16), GEMM, joined(ROWS, 1, 1, 1, 1, 4)),
    "ragged_channels": case(layer((2, 8, 8, 12), 16), GEMM, joined(ROWS, 8)),
    "an_axis_that_is_cut_into_rows": case(
        layer((1, 256, 16), 16, groups=16, dilation=64), DIRECT, joined(SAMPLES, 128, 128)
    ),
}


@pytest.mark.parametrize("name", harness.slow_except(LEFT_TO_XLA, "a_seam_in_a_residual"))
def test_what_no_kernel_can_read_in_place_is_left_to_xla(name):
    each = LEFT_TO_XLA[name]()
    assert not each.plans(sms=2)
    each.check(next(search.ranked(each.spec, [each.algorithm])))
