"""The kernels' index arithmetic against brute force: phases, rewrites and TMA's descriptors."""

import dataclasses
import math
from unittest import mock

import hypothesis
import jax
import numpy as np
import problems
import pytest
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from problems import BF16, F32, axes, layer, quick

from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.kernels.rewrites import adjoint, fold, rewrite
from pallas_conv._src.kernels.taps import Taps
from pallas_conv._src.spec.problem import Axis, Problem
from pallas_conv.blocks import Buffer, Window, slide


@quick(300)
@hypothesis.given(axes(size=9, taps=9, step=6, padding=9))
def test_phases_list_exactly_the_taps_that_miss_the_inserted_zeros(axis):
    taps = Taps(axis)
    for output in range(axis.outputs):
        places = output * axis.stride + np.arange(axis.taps) * axis.dilation - axis.low
        inputs, missed = np.divmod(places, axis.lhs_dilation)
        i, offset = divmod(output, taps.phases)
        phase = taps.phase(offset)
        listed = [
            (
                phase.first + j * taps.spacing,
                phase.origin + i * taps.stride + j * taps.dilation - taps.low,
            )
            for j in range(phase.taps)
        ]
        assert listed == [(tap, inputs[tap]) for tap in np.flatnonzero(missed == 0)]
        assert i < taps.outputs
        assert taps.counts[offset] == phase.taps <= taps.most


@pytest.mark.parametrize("stride", [1, 1003, 100_003])
def test_a_kernel_finds_its_phase_without_overflowing_int32(stride):
    taps = Taps(Axis(size=400_000, taps=3, stride=stride, lhs_dilation=4095))
    in_int32 = jax.jit(taps.phase)(np.arange(taps.phases, dtype=np.int32))
    np.testing.assert_array_equal(np.transpose(in_int32), list(map(taps.phase, range(taps.phases))))


def forward(problem):
    return adjoint.as_forward(problem).then(adjoint.unmirror)


def thin(problem):
    return adjoint.as_forward(problem).then(fold.fold_thin_input).then(adjoint.unmirror)


@pytest.mark.parametrize(
    ("computes", "step"),
    [
        ("y", fold.fold_thin_input),
        ("dx", forward),
        ("dx", thin),
        ("dw", fold.fold_thin_input),
        ("dw", adjoint.without_lhs_dilation),
    ],
)
@quick(10)
@hypothesis.given(
    spatial=st.lists(axes(size=5, taps=3, step=2, padding=2), min_size=1, max_size=3),
    groups=st.integers(1, 3),
    signal_axis=st.integers(1, 2),
)
def test_rewrites_keep_the_result(computes, step, spatial, groups, signal_axis):
    problem = Problem(2, tuple(spatial), 2 * groups, 3 * groups, groups, F32, F32, False, computes)
    a, b = problems.inputs(problem, np.random.default_rng(0))
    np.testing.assert_array_equal(
        through(rewrite.three_axes(problem, signal_axis).then(step), a, b),
        problems.expected(problem, a, b),
    )


def as_pixels(problem, x):
    """What a kernel's window reads from rows in which the pixels overlap."""
    outer = max(axis for axis in range(4) if x.shape[axis] > 1)
    rows = np.lib.stride_tricks.sliding_window_view(
        x.reshape(*x.shape[:outer], -1), problem.channels, -1
    )
    return rows[..., :: problem.pixel_pitch, :].reshape(problem.x_shape)


def through(rewritten, a, b):
    inputs = jax.jit(rewritten.inputs)(a, b)
    if rewritten.problem.pixel_pitch:
        inputs = as_pixels(rewritten.problem, np.asarray(inputs[0])), inputs[1]
    assert tuple(array.shape for array in inputs) == rewritten.problem.input_shapes
    result = problems.expected(rewritten.problem, *inputs)
    return np.asarray(jax.jit(rewritten.result)(np.float32(result)))


@quick(30)
@hypothesis.given(
    axes(size=20, taps=7, step=4, padding=4), st.integers(1, 7), st.sampled_from(["y", "dw"])
)
@pytest.mark.slow
def test_overlapping_pixels_keep_the_result(axis, channels, computes):
    axis = dataclasses.replace(axis, dilation=1, lhs_dilation=1)
    hypothesis.assume(axis.outputs > 0)
    problem = Problem(2, (Axis(3, 2), axis), channels, 3, 1, BF16, F32, False, computes)
    rewritten = rewrite.three_axes(problem, 1).then(fold.fold_thin_input)
    hypothesis.assume(rewritten.problem.pixel_pitch)
    assert rewritten.problem.pixel_pitch * BF16.itemsize % 16 == 0
    a, b = problems.inputs(problem, np.random.default_rng(0))
    np.testing.assert_array_equal(through(rewritten, a, b), problems.expected(problem, a, b))


def test_overlapping_pixels_are_not_folded_again():
    problem = layer((2, 6, 4, 1), 16, taps=[3, 4], stride=[1, 8], padding=(0, 0))
    once = rewrite.three_axes(problem, 1).then(fold.fold_thin_input).problem
    assert (once.pixel_pitch, once.channels) == (8, 4)
    assert fold.fold_thin_input(once).problem == once


def test_a_transposed_layers_weight_gradient_inserts_no_zeros():
    problem = layer((2, 5, 4, 4), 6, "dw", taps=[4, 3], lhs_dilation=[2, 3], groups=2)
    rewritten = adjoint.without_lhs_dilation(problem)
    a, b = problems.inputs(problem, np.random.default_rng(0))
    assert rewritten.problem.input_shapes == problem.input_shapes[::-1]
    np.testing.assert_array_equal(through(rewritten, a, b), problems.expected(problem, a, b))


@dataclasses.dataclass
class Cut:
    """How a window cuts one axis."""

    size: int
    block: int
    step: int
    low: int
    start: int


cuts = st.builds(
    Cut, *(st.integers(*limits) for limits in [(1, 9), (1, 4), (1, 4), (-3, 5), (0, 12)])
)


def copied_by_tma(memory, view, start):
    """What the hardware loads: a box of a strided view, with zeros outside its extents."""
    assert len(view.box) <= 5
    assert all(stride * memory.itemsize % 16 == 0 for stride in view.strides[:-1])
    index = np.moveaxis(np.indices(view.box), 0, -1) + start
    inside = ((index >= 0) & (index < view.extents)).all(axis=-1)
    return np.where(inside, memory[np.where(inside, index @ view.strides, 0)], 0)


@quick(300)
@hypothesis.given(st.lists(cuts, min_size=3, max_size=3), st.permutations(range(4)), st.data())
def test_descriptors_load_the_padded_strided_box(spatial, order, data):
    """The interpreter uses no descriptors, so nothing else checks them without a GPU."""
    flat = dataclasses.replace(data.draw(cuts), block=1)
    every = [flat, *spatial, Cut(8, 8, 1, 0, data.draw(st.sampled_from([0, 4])))]
    shape = [cut.size for cut in every]
    stored = [data.draw(st.sampled_from([size, size, 1])) for size in shape[:-1]] + [8]
    array = np.arange(1, 1 + math.prod(stored), dtype=F32).reshape(stored)
    spec = pl.BlockSpec(
        [pl.Element(cut.block, (cut.low, 0)) for cut in every], lambda: [c.start for c in every]
    )
    window = Window(array, spec, step=[cut.step for cut in every], order=(*order, 4), shape=shape)

    with mock.patch.object(tma, "copy") as copy:
        window.load((), Buffer(window.box)[0], None, 0)
    [(_, view, start, *_)] = [call.args for call in copy.call_args_list]

    padded = np.pad(np.broadcast_to(array, shape), [(0, 1)] * 5)  # index -1 is now a zero
    places = [cut.start - cut.low + cut.step * np.arange(cut.block) for cut in every]
    places = [np.where((p >= 0) & (p < n), p, -1) for p, n in zip(places, shape, strict=True)]
    expected = padded[np.ix_(*places)].transpose(*order, 4)
    np.testing.assert_array_equal(
        copied_by_tma(array.ravel(), view, start).ravel(), expected.ravel()
    )


def test_a_huge_stride_costs_no_time():
    assert Taps(Axis(size=1, taps=3, low=2, high=4, lhs_dilation=2**30)).counts == [1, 1, 1, 0, 0]
    row, weights = np.float32([2, 3, 5]), np.float32([[1], [10], [100]])
    total = slide(np.zeros(1, F32), lambda i, n, _: row[i : i + n], weights, axis=0, stride=2**30)
    assert total.tolist() == [532]
