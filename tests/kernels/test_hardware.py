"""Every kernel's candidates against its GPU's limits, as NVIDIA's documents give them.

The numbers are written out here, so that a wrong constant in the package cannot pass.
"""

import dataclasses
import math

import harness
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from plans import BROADCAST, L4, PLAIN, REQUANTISE, RESIDUAL, SAVING, call_of, spec_of
from problems import BF16, F8, F16, F32, I8, axes, layer, quick

from pallas_conv._src.blocks.launch import listed_launches
from pallas_conv._src.blocks.sm90 import roles, tma
from pallas_conv._src.blocks.sm90.window import TMA, _descriptors
from pallas_conv._src.blocks.window import OverlappingWindow, Window
from pallas_conv._src.kernels import registry
from pallas_conv._src.kernels.implicit_gemm.fprop_sm90 import tiles as fprop_tiles
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90 import tiles as wgrad_tiles
from pallas_conv._src.planner import choose, inputs, search
from pallas_conv._src.planner.plan import setups
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec import device, elementwise
from pallas_conv._src.spec.problem import Problem

SMEM_BYTES = {"9.0": 227 * 1024, "8.0": 99 * 1024 - 16}  # by instruction set, on the least card
REGISTERS = 65_536
WARPGROUP = 128


def check_windows(resources):
    leaves = jax.tree.leaves(resources, is_leaf=lambda leaf: isinstance(leaf, Window))
    for window in (leaf for leaf in leaves if isinstance(leaf, Window)):
        box, itemsize = window.box, window.box.dtype.itemsize
        assert box.part_size * itemsize % (8 * box.swizzle if box.swizzle else 128) == 0
        for _, view, _ in _descriptors(window, [0] * len(window.shape)):
            assert len(view.box) <= 5
            assert max(view.box) <= 256
            assert view.box[-1] * itemsize % 16 == 0
            assert view.swizzle in (None, view.box[-1] * itemsize)
            assert all(stride * itemsize % 16 == 0 for stride in view.strides[:-1])


def check_shared_memory(resources, reserved, limit):
    leaves = [leaf for leaf in jax.tree.leaves(resources) if not isinstance(leaf, jax.Array)]
    total = reserved
    for leaf in leaves:
        if isinstance(leaf, plgpu.Barrier):
            count = int(np.prod(leaf.num_barriers))
            assert count <= 32  # Pallas keeps an array's phases in one register
            total += 8 * count
        elif getattr(leaf, "__name__", None) == "storage":
            buffer = leaf()
            size = math.prod(buffer.shape) * buffer.dtype.itemsize
            assert size % 1024 == 0  # so that the next starts a swizzle's pattern
            total += size
    assert reserved + 2048 < total <= limit


def fprop_product(spec, config):
    held = fprop_tiles.accumulator_type(spec.problem).tiles
    return fprop_tiles.product_shape(spec.problem, config), held, fprop_tiles.helpers(spec)


def wgrad_product(spec, config):
    assert config.tile_k % 16 == 0  # the K of an instruction
    held = wgrad_tiles.accumulator_type(spec.problem).tiles
    return (config.features, config.tile_n), held, wgrad_tiles.helpers(spec)


# A consumer's M and N, how many such tiles it holds, and the registers of the other warpgroups.
PRODUCTS = {
    "implicit_gemm.fprop.sm90": fprop_product,
    "implicit_gemm.wgrad.sm90": wgrad_product,
    "implicit_gemm.wgrad_adjoint.sm90": wgrad_product,
    "implicit_gemm.channels_first.sm90": lambda spec, config: ((64, 256), 1, roles.PRODUCER),
    "winograd.fprop.sm90": lambda _, config: ((64, config.pixels), 2, roles.PRODUCER_AND_TRANSFORM),
    "direct.fprop.sm90": lambda spec, config: (None, 0, roles.PRODUCER),
    "direct.wgrad.sm90": lambda spec, config: (None, 0, roles.PRODUCER),
}


def check_registers(spec, plan, warpgroups):
    shape, tiles, helpers = PRODUCTS[plan.kernel.name](spec, plan.config)
    problem, consumers = spec.problem, warpgroups - len(helpers)
    first, later = REGISTERS // (WARPGROUP * warpgroups) // 8 * 8, 255
    assert WARPGROUP * warpgroups <= 1024
    if warpgroups > 2:  # `setmaxnreg` moves registers within the CTA, and only upwards here
        later = roles.consumer_registers(consumers, helpers)
        assert later % 8 == 0
        assert first <= later <= 256
        assert max(helpers) <= first
        assert consumers * later + sum(helpers) <= first * warpgroups
    if shape:
        rows, columns = shape
        assert rows % 64 == 0
        assert columns in range(8, 257, 8)
        assert problem.dtype.itemsize > 1 or columns % 16 == 0
        assert columns // 2 < first  # one instruction's accumulators
        assert tiles * rows * columns // WARPGROUP < later


def check_launches(plans):
    def dry_run(arrays):
        for plan in plans:
            print(plan)  # pytest shows it if the test fails
            with listed_launches() as launches:
                plan.launch(inputs.after(plan.separate_inputs, plan.spec.prologues, arrays))
            problem, launch = plan.setup.spec.problem, launches[-1]
            assert 0 < launch.ctas < 2**31
            reserved, capability = 2048 if problem.spreads_nan else 0, launch.capability or "9.0"
            check_shared_memory(launch.resources, reserved, SMEM_BYTES[capability])
            if capability == "9.0":
                check_windows(launch.resources)
                check_registers(plan.setup.spec, plan, launch.warpgroups)

    jax.eval_shape(dry_run, inputs.types(plans[0].spec))


def spec_with(problem, fused):
    arrays = fused.arrays(problem.result_shape, np.random.default_rng(0))
    return spec_of(problem, fused.program(problem.result_shape, arrays))


def plans_of(kernel, spec):
    spec = spec.replace(device=L4 if kernel.name.endswith("sm80") else device.H100)
    return [plan for plan in search.ranked(spec, [kernel.algorithm]) if plan.kernel is kernel]


EXACT = {"dtype": F32, "exact": True}
POINTWISE = dataclasses.replace(layer((2, 16, 24, 40), 24, taps=1), channels_first=True)
LAYERS = {
    "implicit_gemm.fprop.sm90": [
        (layer((9, 30, 29, 136), 136), SAVING),
        (layer((3, 57, 55, 64), 72, "dx", taps=5, stride=2), PLAIN),
        (layer((4, 20, 21, 72), 136, dilation=9, **EXACT), BROADCAST),
        (layer((4, 3000, 24), 11, taps=33, dtype=F32), RESIDUAL),
        (layer((8, 28, 28, 128), 128, groups=32), RESIDUAL),
        (layer((2, 40, 41, 144), 24, dtype=I8), REQUANTISE),
        (layer((2, 40, 41, 144), 136, dtype=F8), RESIDUAL),
    ],
    "implicit_gemm.wgrad.sm90": [
        (layer((1, 30, 29, 264), 200, "dw", taps=[4, 5]), PLAIN),
        (layer((2, 900, 72), 264, "dw", taps=7, dtype=F32), PLAIN),
        (layer((2, 30, 29, 72), 72, "dw", stride=2, **EXACT), PLAIN),
    ],
    "implicit_gemm.wgrad_adjoint.sm90": [(layer((1, 9, 29, 72), 3, "dw", taps=5), PLAIN)],
    "implicit_gemm.channels_first.sm90": [(POINTWISE, PLAIN)],
    "winograd.fprop.sm90": [
        (layer((2, 400, 136), 136), SAVING),
        (layer((1, 37, 9, 72), 40, taps=[3, 7], dtype=F32), RESIDUAL),
    ],
    "direct.fprop.sm90": [
        (layer((9, 30, 70, 264), 264, groups=264, taps=[9, 31]), SAVING),
        (layer((2, 300, 96), 36, groups=3, stride=7, dtype=F32), BROADCAST),
    ],
    "direct.wgrad.sm90": [(layer((9, 30, 70, 72), 72, "dw", groups=72, taps=7), PLAIN)],
}
LAYERS |= {
    "implicit_gemm.fprop.sm80": [
        (layer((9, 30, 29, 136), 136), SAVING),
        (layer((4, 3000, 24), 11, "dx", taps=33, stride=2, dtype=F32), PLAIN),
        (layer((8, 28, 28, 128), 128, groups=32), RESIDUAL),
    ],
    "implicit_gemm.wgrad.sm80": [(layer((1, 30, 29, 72), 72, "dw", taps=[4, 5]), PLAIN)],
    "direct.fprop.sm80": [(layer((9, 30, 70, 72), 72, groups=72, taps=[9, 31]), SAVING)],
    "direct.wgrad.sm80": LAYERS["direct.wgrad.sm90"],
    "direct.filter_fprop.sm80": [(layer((2, 90, 70, 4), 3, taps=[9, 31], stride=[1, 2]), SAVING)],
    "direct.filter_wgrad.sm80": [(layer((2, 3000, 4), 4, "dw", taps=301), PLAIN)],
}
EVERY_KERNEL = pytest.mark.parametrize("kernel", registry.CONV_KERNELS, ids=repr)


@pytest.mark.slow
@EVERY_KERNEL
def test_every_candidate_fits(kernel):
    for problem, fused in LAYERS[kernel.name]:
        plans = plans_of(kernel, spec_with(problem, fused))
        check_launches(plans[::7] if kernel.name.endswith("sm80") else plans)  # many are alike


@EVERY_KERNEL
def test_the_lower_bound_that_cuts_the_search_short_is_one(kernel):
    for problem, fused in LAYERS[kernel.name]:
        for plan in plans_of(kernel, spec_with(problem, fused)):
            bound = plan.setup.min_cycles(plan.config)
            assert bound <= plan.cycles * (1 + 1e-9), plan


@pytest.mark.slow
@quick(60)
@hypothesis.given(
    st.lists(axes(size=3, taps=3, step=3, padding=2), min_size=1, max_size=3),
    st.tuples(st.integers(1, 2), st.integers(1, 4), st.sampled_from([1, 3, 16])),
    st.sampled_from([F16, F32]),
    st.sampled_from(["y", "dx", "dw"]),
)
def test_the_driver_would_take_the_descriptors_of_tiny_thin_layers(spatial, sizes, dtype, computes):
    batch, channels, features = sizes
    problem = Problem(batch, tuple(spatial), channels, features, 1, dtype, dtype, computes=computes)
    for setup in setups(spec_of(problem)):
        check_launches(plans_of(setup.kernel, setup.original)[:2])


def test_a_window_refuses_a_stride_that_would_abort_the_process():
    spec = pl.BlockSpec((2, 8), lambda: (0, 0))
    with pytest.raises(tma.DescriptorError, match="strides that are multiples of 16 bytes"):
        OverlappingWindow(TMA, np.zeros(64, BF16), (4, 8), (4, 1), spec)


@pytest.mark.hopper
def test_the_planner_passes_over_a_plan_that_the_driver_would_refuse(monkeypatch):
    def check(view, itemsize):
        if not refused:
            refused.append(view)
            raise tma.DescriptorError("a bad stride")

    spec, refused = spec_of(layer((3, 11, 13, 24), 40)), []
    first, second, *_ = search.ranked(spec, ["implicit_gemm"])
    monkeypatch.setattr(tma.TensorMap, "check", check)
    with pytest.warns(RuntimeWarning, match=f"leaving out {first}: a bad stride"):
        assert choose.plan(spec, "implicit_gemm") == second


def with_stats(problem):
    """A residual, a bias and a ReLU, and then a batch norm's two sums."""

    def traced(skip, bias):
        acc = jax.ShapeDtypeStruct(problem.result_shape, F32)
        functions = lambda y: jax.nn.relu(y + bias + skip), lambda y: [y, y * y]
        programs = [elementwise.from_jaxpr(jax.make_jaxpr(fn)(acc)) for fn in functions]
        found.append(elementwise.tracing.with_stats(*programs[0], *programs[1])[0])

    found, shapes = [], (problem.result_shape, problem.result_shape[-1:])
    jax.eval_shape(traced, *(jax.ShapeDtypeStruct(shape, problem.out_dtype) for shape in shapes))
    return spec_of(problem, found[0])


# Between them, their candidates have every width of tile, on which the register layouts depend.
WITH_STATS = {
    "implicit_gemm.fprop.sm90": [(16, 16, 1), (16, 24, 1), (16, 136, 1)],
    "implicit_gemm.fprop.sm80": [(16, 16, 1), (16, 24, 1), (16, 48, 1), (16, 128, 1)],
    "direct.fprop.sm90": [(8, 8, 8), (1, 16, 1), (264, 264, 264)],
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    "kernel", [k for k in registry.CONV_KERNELS if k.name in WITH_STATS], ids=repr
)
def test_every_width_of_tile_lowers_with_an_epilogue_and_stats(kernel, dtype):
    by_width = {}
    for channels, features, groups in WITH_STATS[kernel.name]:
        problem = layer((32, 4, 4, channels), features, groups=groups, taps=1, dtype=dtype)
        for plan in plans_of(kernel, with_stats(problem)):
            if not plan.separate_stats:
                by_width.setdefault(plan.config.features, plan)
    assert by_width.keys() >= {16, 32, 64, 128}
    for plan in by_width.values():
        call = lambda *arrays: run(plan, ["cuda"], call_of(plan), *arrays)  # noqa: E731
        harness.assert_lowers_to_a_kernel(call, *inputs.flat(inputs.types(plan.spec)))
