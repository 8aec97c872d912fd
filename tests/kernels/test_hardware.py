"""Every candidate of the planner against Hopper's limits, as NVIDIA's documents give them.

The numbers are written out here, so that a wrong constant in the package cannot pass.
"""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from plans import BROADCAST, DIRECT, GEMM, PLAIN, REQUANTISE, RESIDUAL, SAVING, WINOGRAD
from problems import F8, F32, I8, layer

from pallas_conv._src.blocks import launch
from pallas_conv._src.blocks.sm90 import pipeline
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels import implicit_gemm, implicit_gemm_dw, winograd
from pallas_conv._src.kernels.direct import kernel as direct_kernel
from pallas_conv._src.planner import choose

SHARED_BYTES = 227 * 1024
REGISTERS = 65_536
WARPGROUP = 128


class Launched(Exception):
    """Ends a kernel's `run` at its launch, before the costly tracing of its body."""


def stop(body, resources, blocks, warpgroups, name, interpret, **options):
    raise Launched(resources, blocks, warpgroups)


def check_windows(resources):
    leaves = jax.tree.leaves(resources, is_leaf=lambda leaf: isinstance(leaf, Window))
    for box in (leaf.box for leaf in leaves if isinstance(leaf, Window)):
        row = box.part_width * box.dtype.itemsize
        assert max(*box.block[:-1], box.part_width) <= 256
        assert row % 16 == 0
        assert box.swizzle in (None, row)
        assert sum(size > 1 for size in box.block[:-1]) + (1 in box.block[:-1]) + 1 <= 5
        assert box.part_size * box.dtype.itemsize % (8 * box.swizzle if box.swizzle else 128) == 0


def check_shared_memory(resources, reserved):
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
    assert reserved + 2048 < total <= SHARED_BYTES


def product(problem, config):
    """A consumer's product, the number of such tiles that it holds, and the converters."""
    if isinstance(config, implicit_gemm.Config):
        sums = implicit_gemm.tiles.accumulator_type(problem)
        return config.product_shape(problem), sums.tiles, int(problem.dtype == F32)
    if isinstance(config, implicit_gemm_dw.Config):
        shape = config.features, config.stacked * config.tap_columns * config.channels
        assert config.pixels % 16 == 0  # the depth of an instruction
        return (
            shape,
            implicit_gemm_dw.tiles.accumulator_type(problem).tiles,
            int(problem.dtype == F32),
        )
    if isinstance(config, winograd.Config):
        return (64, config.pixels), 2, 1
    return None, 0, 0


def check_registers(problem, config, warpgroups):
    shape, tiles, converters = product(problem, config)
    consumers = warpgroups - converters - 1
    first, later = REGISTERS // (WARPGROUP * warpgroups) // 8 * 8, 255
    assert WARPGROUP * warpgroups <= 1024
    if warpgroups > 2:  # `setmaxnreg` moves registers within the block, and only upwards here
        later = pipeline.consumer_registers(consumers, converters)
        assert later % 8 == 0
        assert first <= later <= 256
        helpers = pipeline._PRODUCER_REGISTERS + converters * pipeline._TRANSFORM_REGISTERS
        assert consumers * later + helpers <= first * warpgroups
    if shape:
        rows, columns = shape
        assert rows % 64 == 0
        assert columns in range(8, 257, 8)
        assert problem.dtype.itemsize > 1 or columns % 16 == 0
        assert columns // 2 < first  # one instruction's sums
        assert tiles * rows * columns // WARPGROUP < later


def check_every_candidate(problem, algorithm, fused, cores=132):
    arrays = fused.arrays(problem.result_shape, np.random.default_rng(0))
    program = fused.program(problem.result_shape, arrays)
    setups = choose._setups(problem, program, algorithm)
    assert setups
    for setup in setups:
        check_every_config(setup, cores)


def check_every_config(setup, cores):
    kernel, prepared, epilogue = setup.kernel, setup.prepared, setup.lifted
    problem, configs = prepared.problem, list(setup.configs(cores))
    assert configs

    def check_all(a, b, *operands):
        for config in configs:
            with pytest.raises(Launched) as launched:
                arguments = prepared.problem, epilogue, config, a, b, operands
                kernel.run(*arguments, cores=cores, interpret=False)
            print(config)  # pytest shows it if the test fails
            resources, blocks, warpgroups = launched.value.args
            assert 0 < blocks < 2**31
            check_windows(resources)
            check_shared_memory(resources, reserved=2048 * prepared.problem.spreads_nan)
            check_registers(prepared.problem, config, warpgroups)

    def transformed(w, *, transpose, **options):  # by a kernel that has no configuration
        w = jnp.concatenate([w, w[:, :1]], 1)
        return align_channels(w.swapaxes(3, 5) if transpose else w)

    inputs = [jax.ShapeDtypeStruct(s, problem.dtype) for s in prepared.problem.input_shapes]
    operands = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in epilogue.operands]
    with (
        mock.patch.object(launch, "launch_with", stop),
        mock.patch.object(implicit_gemm.kernel, "launch_with", stop),
        mock.patch.object(direct_kernel, "launch_with", stop),
        mock.patch.object(winograd.kernel, "transform_weights", transformed),
    ):
        jax.eval_shape(check_all, *inputs, *operands)


EXACT = {"dtype": F32, "exact": True}
LAYERS = {
    "gemm": (layer((9, 30, 29, 136), 136), GEMM, SAVING),
    "gemm_dx": (layer((3, 57, 55, 64), 72, "dx", taps=5, stride=2), GEMM, PLAIN),
    "gemm_exact": (layer((4, 20, 21, 72), 136, dilation=9, **EXACT), GEMM, BROADCAST),
    "gemm_swapped": (layer((4, 3000, 24), 11, taps=33, dtype=F32), GEMM, RESIDUAL),
    "gemm_merged": (layer((8, 28, 28, 128), 128, groups=32), GEMM, RESIDUAL),
    "gemm_int8": (layer((2, 40, 41, 144), 24, dtype=I8), GEMM, REQUANTISE),
    "gemm_float8": (layer((2, 40, 41, 144), 136, dtype=F8), GEMM, RESIDUAL),
    "gemm_dw": (layer((1, 30, 29, 264), 200, "dw", taps=[4, 5]), GEMM, PLAIN),
    "gemm_dw_few_features": (layer((1, 9, 29, 72), 3, "dw", taps=5), GEMM, PLAIN),
    "gemm_dw_float32": (layer((2, 900, 72), 264, "dw", taps=7, dtype=F32), GEMM, PLAIN),
    "gemm_dw_exact": (layer((2, 30, 29, 72), 72, "dw", stride=2, **EXACT), GEMM, PLAIN),
    "winograd": (layer((2, 400, 136), 136), WINOGRAD, SAVING),
    "winograd_float32": (layer((1, 37, 9, 72), 40, taps=[3, 7], dtype=F32), WINOGRAD, RESIDUAL),
    "direct": (layer((9, 30, 70, 264), 264, groups=264, taps=[9, 31]), DIRECT, SAVING),
    "direct_groups": (layer((2, 300, 96), 36, groups=3, stride=7, dtype=F32), DIRECT, BROADCAST),
    "direct_dw": (layer((9, 30, 70, 72), 72, "dw", groups=72, taps=7), DIRECT, PLAIN),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_every_candidate_fits(name):
    check_every_candidate(*LAYERS[name])
