"""Runs TMA on any strided view of an array.

Pallas's own copies take plain slices only. The hardware takes any strides, which is what lets a
strided convolution and a broadcast operand be read in place. It takes a primitive of its own,
because `inline_mgpu` cannot be handed a barrier.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_conv._src.blocks.shared import restride
from pallas_conv._src.blocks.window import MAX_RANK
from pallas_conv._src.jax_compat.private import gpu_lowering, state
from pallas_conv._src.spec import device
from pallas_conv._src.spec.problem import ALIGNMENT

MAX_EXTENT = 256  # of a box, along any axis
_SMALL_BYTES = 128 * 1024
# Mosaic cannot ask the driver for a TF32 descriptor. ptxas compiles `tensormap.replace` with that
# type to setting this bit, in the word at this byte, so no driver can move it.
_TF32_BIT, _TF32_WORD = 1 << 16, 8


class DescriptorError(ValueError):
    """The driver would refuse a descriptor."""


@dataclasses.dataclass(frozen=True)
class TensorMap(mgpu.MemRefTransform):
    """A TMA descriptor holds this: a strided view of an array, and the box that one copy moves."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int | None
    to_tf32: bool = False  # a load rounds float32 to the nearest TF32 number, and ties to even
    offset: int = 0  # in elements, from the start of the array

    def check(self, itemsize: int) -> None:
        """Applies the rules of `cuTensorMapEncodeTiled`. A driver that refuses aborts."""
        row = self.box[-1] * itemsize
        *outer, inner = (stride * itemsize for stride in self.strides)
        fits = all(0 < size <= MAX_EXTENT for size in self.box)
        rules = {
            f"up to {MAX_RANK} axes": len(self.box) <= MAX_RANK,
            "extents of 1 to 2³²": all(0 < extent <= 2**32 for extent in self.extents),
            f"a box of 1 to {MAX_EXTENT} along each axis": fits,
            f"rows that are a multiple of {ALIGNMENT} bytes": row % ALIGNMENT == 0,
            "rows no wider than the swizzle": row <= (self.swizzle or row),
            "a contiguous last axis": inner == itemsize,
            f"strides that are multiples of {ALIGNMENT} bytes, under 2⁴⁰": all(
                0 <= stride < 2**40 and stride % ALIGNMENT == 0 for stride in outer
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise DescriptorError(f"TMA needs {rule}; got {self}, of {itemsize}-byte elements")

    def is_small_and_irregular(self, itemsize: int) -> bool:
        """Says whether it spans under 128 KiB, with gaps or overlaps.

        Blackwell's driver encodes such a descriptor wrongly, which gives sporadic illegal accesses.
        NVIDIA lists that as a known issue of release 595.71.05.
        """
        axes = sorted(pair for pair in zip(self.strides, self.extents, strict=True) if pair[1] > 1)
        span, is_dense = 1, True
        for stride, extent in axes:
            is_dense &= stride == span
            span += (extent - 1) * stride
        return span * itemsize < _SMALL_BYTES and not is_dense

    def apply(self, ref: ir.Value) -> ir.Value:
        return restride(ref, self.offset, self.extents, self.strides)

    def transform_gmem_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.extents

    def transform_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.box

    def transform_strides(self, strides: Sequence[int]) -> tuple[int, ...]:
        return self.strides

    def transform_index(self, idx: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
        return tuple(idx[-len(self.box) :])


def copy(
    array: Any,
    view: TensorMap,
    start: Sequence[Any],
    shared: Any,
    offset: Any,
    parts: tuple[int, int, int],
    barrier: tuple[Any, Any] | None,
) -> None:
    """Starts to load the box at `start` into `shared` at `offset`; with no barrier, to store it.

    `parts` is a count of boxes, their spacing in `shared`, and their pitch along the last axis.
    `barrier` is an array of barriers and an index. It gets one arrival, complete with the data.
    """
    if view.is_small_and_irregular(array.dtype.itemsize):
        _refuse_on_blackwell(view)
    scalars = [jax.numpy.int32(value) for value in (offset, *start)]
    signal = (barrier[0], jax.numpy.int32(barrier[1])) if barrier else ()
    _copy_p.bind(array, shared, *scalars, *signal, view=view, parts=parts)


def _refuse_on_blackwell(view: TensorMap) -> None:
    """Guards the public blocks. The planner never picks a kernel with such a descriptor."""
    target = device.current("cuda")
    if target.architecture and target.architecture.misencodes_descriptors:
        raise DescriptorError(
            f"the driver of {target.name} encodes a Window wrongly if it covers under 128 KiB and "
            f"has gaps or overlaps, as from a step or a broadcast shape; got {view}"
        )


_copy_p = Primitive("tma_copy")
_copy_p.multiple_results = True


@_copy_p.def_effectful_abstract_eval
def _copy_effects(*avals: Any, view: TensorMap, parts: Any) -> tuple[tuple[()], set[Any]]:
    loads = isinstance(avals[-2], state.AbstractRef)
    return (), {state.ReadEffect(0 if loads else 1), state.WriteEffect(1 if loads else 0)}


@gpu_lowering.register_lowering_rule(_copy_p, plgpu.LoweringSemantics.Lane)
def _lower_copy(
    ctx: Any,
    array: ir.Value,
    shared: ir.Value,
    offset: Any,
    *rest: Any,
    view: TensorMap,
    parts: Any,
) -> tuple[()]:
    if mgpu.utils.get_arch().major < 9:  # the compiler would abort the process
        raise ValueError(
            "a Window's copies need a GPU with TMA, such as an H100, or interpret=True"
        )
    as_index = gpu_lowering._as_index
    start, signal = [*map(as_index, rest[: len(view.box)])], rest[len(view.box) :]
    count, spacing, pitch = parts
    leader = ctx.module_ctx.single_lane_predicate
    barrier = signal[0][as_index(signal[1])] if signal else None
    if barrier is not None:
        # Pallas's barriers count every thread of the warpgroup.
        size = count * math.prod(view.box) * ctx.avals_in[0].dtype.itemsize
        i32 = ir.IntegerType.get_signless(32)
        barrier.arrive_expect_tx(arith.select(leader, mgpu.c(size, i32), mgpu.c(0, i32)))
    unused = [start[0]] * (ctx.avals_in[0].ndim - len(start))
    contiguous = [math.prod(view.box[axis + 1 :]) for axis in range(len(view.box))]
    scratch = ctx.launch_ctx.scratch  # Mosaic adds a descriptor to it on its first use
    descriptor = scratch.next_offset
    for part in range(count):
        last = arith.addi(start[-1], as_index(part * pitch))
        tile = restride(
            shared, arith.addi(as_index(offset), as_index(part * spacing)), view.box, contiguous
        )
        ctx.launch_ctx.async_copy(
            src_ref=array if signal else tile,
            dst_ref=tile if signal else array,
            gmem_slice=tuple(mgpu.ds(index, 1) for index in (*unused, *start[:-1], last)),
            gmem_transform=view,
            swizzle=view.swizzle,
            barrier=barrier,
            arrive=not signal and part == count - 1,
            predicate=leader,
        )
    if view.to_tf32 and scratch.next_offset > descriptor:
        scratch.host_init.append(functools.partial(_set_tf32_bit, descriptor))
    return ()


def _set_tf32_bit(descriptor: int, scratch: ir.Value) -> None:
    """Emits the host's code that amends the descriptor at this offset, once it is encoded."""
    i8, i32 = map(ir.IntegerType.get_signless, (8, 32))
    word = mgpu.utils.getelementptr(scratch, [descriptor + _TF32_WORD], i8)
    llvm.store(arith.ori(llvm.load(i32, word), mgpu.c(_TF32_BIT, i32)), word)
