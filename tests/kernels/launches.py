"""Checks a plan's launches against its GPU's limits, as NVIDIA's documents give them.

The numbers are written out here, so that a wrong constant in the package cannot pass.
"""

import math

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.launch import listed_launches
from pallas_conv._src.blocks.sm90 import roles
from pallas_conv._src.blocks.sm90.window import _descriptors
from pallas_conv._src.blocks.window import Window
from pallas_conv._src.kernels.implicit_gemm.fprop_sm90 import tiles as fprop_tiles
from pallas_conv._src.kernels.implicit_gemm.wgrad_sm90 import tiles as wgrad_tiles
from pallas_conv._src.planner import inputs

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
        elif getattr(getattr(leaf, "func", leaf), "__name__", None) == "storage":
            buffer = leaf()
            size = math.prod(buffer.shape) * buffer.dtype.itemsize
            assert size % 1024 == 0  # so that the next starts a swizzle's pattern
            total += size
    assert reserved + 2048 < total <= limit


def fprop_product(spec, config):
    held = fprop_tiles.accumulator_type(spec.problem).tiles
    return fprop_tiles.product_shape(spec.problem, config), held, fprop_tiles.helpers(spec)


def wgrad_product(spec, config):
    assert config.tile_k * spec.problem.dtype.itemsize % 32 == 0  # the K of an instruction
    held = wgrad_tiles.accumulator_type(spec.problem).tiles
    return wgrad_tiles.product_shape(spec.problem, config), held, wgrad_tiles.helpers(spec, config)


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
