"""Reads the GPU's own clock, in a kernel that runs in order with the GPU's other work."""

from typing import Any

import jax
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.spec.dtypes import INT32

_MICROSECONDS = "{ .reg .u64 t; mov.u64 t, %globaltimer; div.u64 t, t, 1000; cvt.u32.u64 $0, t; }"


@jax.jit
def pause(microseconds: jax.Array) -> jax.Array:
    """Holds the GPU up for `microseconds[0]`, and returns when that began and when it ended.

    The clock counts microseconds in an int32 that wraps around, so only differences have meaning.
    """

    def kernel(length: Any, moments: Any) -> None:
        began, wanted = _now(), length[0]
        moments[0] = began
        moments[1] = lax.while_loop(lambda now: now - began < wanted, lambda _: _now(), began)

    result = jax.ShapeDtypeStruct((2,), INT32)
    request = Launch((microseconds, result), ctas=1, warpgroups=1, capability="8.0")
    return launch_with(kernel, request, "clock", interpret=False)[0]


def _now() -> jax.Array:
    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), INT32, plgpu.Layout.WG_SPLAT(())))
    def read(_: Any) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        now = llvm.inline_asm(i32, [], _MICROSECONDS, "=r", has_side_effects=True)
        return mgpu.FragmentedArray.splat(now, (), is_signed=True)

    return read()
