"""Copies as Ampere does: by `cp.async` with zero fill into shared memory, and plain stores out.

Pallas's own `cp.async` has no zero fill and no predicate. This takes a primitive of its own,
because `inline_mgpu` counts as a write, which an input does not allow.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir

from pallas_conv._src.blocks import threads
from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sm80.pieces import WHOLE, Share, Transfer, can_copy, moves
from pallas_conv._src.blocks.threads import Unsigned, ptx
from pallas_conv._src.blocks.window import Copies, Window
from pallas_conv._src.jax_compat.private import gpu_lowering, state
from pallas_conv._src.spec.problem import ALIGNMENT

# Each takes the two addresses, and whether the piece lies in the array. Only a load reads $3,
# which says whether to run at all.
_ASYNC = "@$3 cp.async.cg.shared.global.L2::128B [$0], [$1], 16"  # the next steps want that line
_LOAD = f"{{ .reg .pred zeros; not.pred zeros, $2; {_ASYNC}, zeros; }}"
_LOAD_PART = f"{{ .reg .b32 n; selp.b32 n, $4, 0, $2; {_ASYNC}, n; }}"
_STORE = "{ .reg .v4 .b32 data; ld.shared.v4.b32 data, [$0]; @$2 st.global.v4.b32 [$1], data; }"


class _CpAsync(Copies):
    """Loads land in the order of their groups, so only the interpreter needs barriers."""

    capability = "8.0"

    def check(self, window: Window) -> None:
        if not can_copy(window.box):
            raise ValueError(f"the threads cannot cover a row of the block {window.box.block}")

    def barriers(self, loads: int, count: int) -> Any:
        def scratch() -> Any:
            return plgpu.Barrier(num_arrivals=loads, num_barriers=count) if interpreting() else None

        return scratch

    def load(
        self, window: Window, starts: Sequence[Index], tile: Tile, barriers: Any, barrier: Index
    ) -> None:
        _copy(window, starts, tile, loads=True)

    def store(self, window: Window, starts: Sequence[Index], tile: Tile) -> None:
        _copy(window, starts, tile, loads=False)

    def end_group(self) -> None:
        if not interpreting():
            _instructions("cp.async.commit_group;")

    def wait_for_loads(self, barriers: Any, barrier: Index, later_groups: int = 0) -> None:
        """Waits for all but the `later_groups`, and then does what `sync` does."""
        if interpreting():
            plgpu.barrier_wait(barriers.at[barrier])
        else:
            wait = f"wait_group {later_groups}" if later_groups else "wait_all"
            _instructions(f"cp.async.{wait};")
        self.sync()

    def wait_for_stores(self) -> None:
        if interpreting():
            plgpu.wait_smem_to_gmem(0)
        self.sync()

    def sync(self) -> None:
        if interpreting():
            plgpu.commit_smem()
        else:
            _instructions("bar.sync 0;")


CP_ASYNC = _CpAsync()


def _instructions(text: str) -> None:
    def emit(_: Any) -> None:
        ptx(text)

    plgpu.inline_mgpu()(emit)()


def load_share(
    window: Window, starts: Sequence[Index], tile: Tile, share: Share, wanted: jax.Array
) -> None:
    """Starts part of a load. It has no branch, so the compiler can put it among products."""
    if share.of(range(moves(window.box))):
        _copy(window, starts, tile, loads=True, share=share, wanted=wanted)


def _copy(
    window: Window,
    starts: Sequence[Index],
    tile: Tile,
    loads: bool,
    share: Share | None = None,
    wanted: bool | jax.Array = True,
) -> None:
    slot = tile.slot
    transfer = Transfer(slot.box, window.shape, window.strides, window.step, window.offset)
    scalars = map(jnp.int32, (wanted, slot.offset, *starts))
    _copy_p.bind(window.ref, slot.ref, *scalars, transfer=transfer, loads=loads, share=share)


_copy_p = Primitive("thread_copy")
_copy_p.multiple_results = True


@_copy_p.def_effectful_abstract_eval
def _copy_effects(*_: Any, loads: bool, **__: Any) -> tuple[tuple[()], set[Any]]:
    return (), {state.ReadEffect(0 if loads else 1), state.WriteEffect(1 if loads else 0)}


@gpu_lowering.register_lowering_rule(_copy_p, plgpu.LoweringSemantics.Lane)
def _lower_copy(
    ctx: Any,
    array: ir.Value,
    shared: ir.Value,
    *scalars: Any,
    transfer: Transfer,
    loads: bool,
    share: Share | None,
) -> tuple[()]:
    wanted, offset, *starts = (Unsigned.of(gpu_lowering._as_index(scalar)) for scalar in scalars)
    itemsize = transfer.box.dtype.itemsize
    # Or a store would keep the residual's addresses in registers, all through the mainloop.
    thread = threads.thread() if loads else threads.thread_anew()
    element, first = transfer.first_element(starts, thread), threads.address(array)
    if transfer.offset:
        first += transfer.offset * itemsize
    for coordinate, stride in zip(element, transfer.strides, strict=True):
        first += coordinate.widened() * (stride * itemsize)

    text, size = _LOAD if loads else _STORE, []
    if (row := transfer.shape[-1] * itemsize) % ALIGNMENT:  # its last piece is short
        text, size = _LOAD_PART, [(element[-1] * -itemsize + row).clip(max=ALIGNMENT)]
    box = threads.address(shared) + offset * itemsize
    for group in transfer.pieces(starts, thread, box, share or WHOLE):
        runs = (wanted > 0) & group.in_box
        with contextlib.nullcontext() if share else mgpu.when(group.in_box.value):
            for piece in group.pieces:
                source = first + piece.offset * itemsize
                ptx(text, piece.address, source, piece.in_array, runs, *size)
    return ()
