"""The addresses that each thread computes. The interpreter has no threads, so NumPy runs them."""

import functools
import itertools
import math

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from plans import GEMM, PLAIN, Having, kernel, plan_for
from problems import BF16, F32, layer, quick

from pallas_conv._src.blocks.joins import window_on
from pallas_conv._src.blocks.matrix import Matrix, repeated
from pallas_conv._src.blocks.shared import Box, Slot, Stages
from pallas_conv._src.blocks.sm80 import pipeline
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC
from pallas_conv._src.blocks.sm80.mma import Fragments
from pallas_conv._src.blocks.sm80.pieces import Share, Transfer
from pallas_conv._src.spec.joined import Joined, Part

LANES = np.arange(32)


def stored(box, values):
    """Shared memory as TMA would write a box: in parts, with each row's 16-byte pieces permuted."""
    rows, width = values.reshape(box.rows, -1), box.part_width
    memory = np.zeros(box.parts * box.part_size, values.dtype)
    for (row, column), value in np.ndenumerate(rows):
        byte = (column // width * box.part_size + row * width + column % width) * box.dtype.itemsize
        if box.swizzle:
            byte ^= (byte // 128 % (box.swizzle // 16)) * 16
        memory[byte // box.dtype.itemsize] = value
    return memory


@quick(150)
@hypothesis.given(
    st.lists(
        st.tuples(*(st.integers(*n) for n in [(1, 9), (1, 7), (1, 3), (-3, 6)])),
        min_size=3,
        max_size=3,
    ),
    st.permutations(range(3)),
    st.sampled_from([(4, None), (12, None), (8, 32), (24, 32), (16, 64), (64, 128)]),
    st.sampled_from([0, 8]),
    st.integers(1, 5),
)
def test_the_threads_copy_each_piece_of_the_padded_strided_box_once(
    axes, order, row, channel, total
):
    (width, swizzle), channels = row, 20
    shape, block, step, starts = zip(*axes, (channels, width, 1, channel), strict=True)
    array = np.arange(1, 1 + math.prod(shape)).reshape(shape)
    box = Box(block, (*order, 3), F32, swizzle)
    transfer = Transfer(box, shape, tuple(n // array.itemsize for n in array.strides), step)

    threads, wrapped = np.arange(128, dtype=np.uint32), np.int32(starts).view(np.uint32)
    first = np.int32(transfer.first_element(wrapped, threads)).T @ transfer.strides
    memory = np.zeros(box.parts * box.part_size, int)
    writes = 0
    shares = (transfer.pieces(wrapped, threads, 1024, Share(i, total)) for i in range(total))
    groups = itertools.chain(*shares)
    for in_box, piece in ((group.in_box, piece) for group in groups for piece in group.pieces):
        writes += in_box.sum()
        for thread in threads[in_box & piece.in_array]:
            source, target = first[thread] + piece.offset, (piece.address[thread] - 1024) // 4
            memory[target : target + 4] = array.ravel()[source : source + 4]

    places = [start + by * np.arange(n) for start, by, n in zip(starts, step, block, strict=True)]
    places = [np.where((p >= 0) & (p < n), p, -1) for p, n in zip(places, shape, strict=True)]
    expected = np.pad(array, [(0, 1)] * 4)[np.ix_(*places)].transpose(box.order)
    np.testing.assert_array_equal(memory, stored(box, expected))
    assert writes == expected.size // 4


@pytest.mark.parametrize("step", [2**29, 2**30, 2**31 - 1])
def test_a_coordinate_that_wraps_around_is_outside_the_array(step):
    transfer = Transfer(Box((32, 128), (0, 1), F32, None), (30, 128), (128, 1), (step, 1))
    groups = transfer.pieces(np.uint32([0, 0]), np.arange(128, dtype=np.uint32), 0)
    inside = [group.in_box & piece.in_array for group in groups for piece in group.pieces]
    assert np.sum(inside) == 128 // 4  # the first row's


@pytest.mark.parametrize(("taps", "stages"), [(1, 2), (3, 2), (3, 3)])
def test_a_step_starts_every_share_of_its_refill_before_the_commit(taps, stages, monkeypatch):
    events = []
    monkeypatch.setattr(pipeline.Refill, "start_share", lambda _, share: events.append(share))
    monkeypatch.setattr(type(CP_ASYNC), "end_group", lambda _: events.append("commit"))
    problem = layer((2, 8, 8, 256), 64, taps=taps)
    halo = "rows_and_columns" if taps > 1 else "none"
    how = Having(GEMM, "sm80", tile_k=16, halo=halo, stages=stages)
    call = functools.partial(kernel(plan_for(problem, how, PLAIN, [])), interpret=False)
    jax.eval_shape(call, *(jax.ShapeDtypeStruct(shape, BF16) for shape in problem.input_shapes))
    total = math.ceil(taps * taps / 2)
    assert events == ["commit", *(Share(i, total) for i in range(total)), "commit"]


@pytest.mark.parametrize(("block", "wanted"), [(0, True), (1, True), (2, True), (1, False)])
def test_a_share_of_a_joined_block_is_loaded_from_its_own_part_alone(block, wanted, monkeypatch):
    loads = []
    monkeypatch.setattr(pipeline, "load_share", lambda *given: loads.append(given))
    joined = Joined(
        (np.zeros((4, 8), F32), np.zeros((4, 16), F32)), (Part(8, 0, 8), Part(16, 0, 16))
    )
    window = window_on(CP_ASYNC, joined, pl.BlockSpec((4, 8), lambda i: (0, i)))
    ring = pipeline.Ring(Stages((window.box,), 2))
    pipeline.Refill(ring, 1, [window], lambda: [block], np.bool_(wanted)).start_share(Share(0, 1))
    taken = [(source.shape, starts) for source, starts, _, _, runs in loads if runs]
    expected = ((4, 16), [0, 8 * (block - 1)]) if block else ((4, 8), [0, 0])
    assert taken == [expected] * wanted


def registers(operand, memory, first, outer, k):
    """What each lane's four registers hold, by PTX's description of the loads."""
    matrix, box = operand.matrix, operand.box
    start = box.offset(matrix.first_row, 0) * box.dtype.itemsize
    lanes = [start + offset for offset in operand.lane_offsets(first, LANES)]
    elements = np.array(operand.addresses(lanes, outer, k)) // box.dtype.itemsize
    if operand.by_words:
        return memory[elements][..., None]
    quarters = memory[elements.reshape(4, 8, 1) + np.arange(16 // box.dtype.itemsize)]
    return (quarters.swapaxes(1, 2) if matrix.transposed else quarters).reshape(4, 32, -1)


def multiplied(a, b):
    """One `mma.sync` for each half of `b`: lane `4 * i + j` holds part `j` of row or column `i`."""
    a, b = a.reshape(2, 2, 8, -1), b.reshape(2, 2, 8, -1)
    left = np.block([[a[0, 0], a[1, 0]], [a[0, 1], a[1, 1]]])
    right = np.block([[b[0, 0], b[0, 1]], [b[1, 0], b[1, 1]]])
    return left @ right.T


def matrix_of(rows, columns, dtype, swizzle, rng):
    box = Box((rows, columns), (0, 1), dtype, swizzle)
    values = rng.integers(-9, 10, box.block)
    return Matrix(Slot(None, box, 0), 0, rows, 0, columns), values, stored(box, values)


def assert_product(a, a_memory, b, b_memory, expected):
    left, right = Fragments(a, is_left=True), Fragments(b.T, is_left=False)
    for m, n in itertools.product(range(0, a.shape[0], 16), range(0, b.shape[1], 16)):
        total = sum(
            multiplied(registers(left, a_memory, m, 0, k), registers(right, b_memory, 0, n, k))
            for k in range(0, a.shape[1], left.k_step)
        )
        wanted = expected[m : m + 16, n : n + 16]
        np.testing.assert_array_equal(total[: len(wanted)], wanted)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(("dtype", "features_lead"), [(BF16, False), (BF16, True), (F32, True)])
def test_a_tap_of_a_box_with_a_halo_times_its_weights(dtype, features_lead, swizzle):
    rng, tile_k = np.random.default_rng(0), swizzle // dtype.itemsize
    x, pixels, x_memory = matrix_of(7 * 9, tile_k, dtype, swizzle, rng)
    tap = Matrix(x.slot, 10, 5 * 7, 0, tile_k, pitch=9, run=7)
    if features_lead:
        w, weights, w_memory = matrix_of(2 * 48, tile_k, dtype, swizzle, rng)
        w, weights = w.rows(48, 48).T, weights[48:].T
    else:
        w, weights, w_memory = matrix_of(2 * tile_k, 48, dtype, 32, rng)
        w, weights = w.rows(tile_k, tile_k), weights[tile_k:]
    pixels = pixels.reshape(7, 9, -1)[1:6, 1:8].reshape(35, -1)
    assert_product(tap, x_memory, w, w_memory, pixels @ weights)


@pytest.mark.parametrize(
    ("dtype", "channels", "taps"),
    [(BF16, 16, 3), (BF16, 64, 2), (BF16, 128, 1), (F32, 16, 3), (F32, 32, 2), (F32, 64, 1)],
)
def test_taps_side_by_side_times_dy(dtype, channels, taps):
    rng = np.random.default_rng(0)
    x, pixels, x_memory = matrix_of(
        6 * 10, channels, dtype, min(128, channels * dtype.itemsize), rng
    )
    dy, gradients, dy_memory = matrix_of(4 * 8, 96, dtype, 64, rng)
    side_by_side = repeated(repeated(x.rows(0, 32, pitch=10), taps, 1), taps, 10)
    shifts = itertools.product(range(taps), repeat=2)
    windows = [pixels.reshape(6, 10, -1)[i : i + 4, j : j + 8].reshape(32, -1) for i, j in shifts]
    assert_product(side_by_side.T, x_memory, dy, dy_memory, np.hstack(windows).T @ gradients)
