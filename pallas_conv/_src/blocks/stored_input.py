"""Writes a prologue's result to global memory too, straight from the registers that hold it.

A box in shared memory would not do: it may be rounded to TF32, it has a halo that TMA cannot leave
out, and a copy from it would keep its stage from the producer.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_conv._src.blocks import threads
from pallas_conv._src.blocks.launch import Resource, interpreting
from pallas_conv._src.blocks.loops import divide
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.shared import Layout
from pallas_conv._src.blocks.threads import Unsigned, ptx
from pallas_conv._src.blocks.window import Window, origin
from pallas_conv._src.util.integers import round_up

type Writer = Callable[[Matrix, Layout, jax.Array], None]


class Core(NamedTuple):
    """A core is the part of a box that it stores. The cores cover the array, and do not overlap."""

    start: Sequence[int]  # in the box
    shape: Sequence[int]


class StoredInput(Resource):
    """This is an array like the one that `window` loads, which must have no step."""

    parts = ("ref",)

    def __init__(self, window: Window, core: Core) -> None:
        def array() -> jax.ShapeDtypeStruct:
            in_cores = tuple(map(round_up, window.shape, core.shape))
            shape = in_cores if interpreting() else window.shape
            return jax.ShapeDtypeStruct(shape, window.box.dtype)

        self._window, self._core = window, core
        self.ref: Any = array

    def result(self, launched: jax.Array) -> jax.Array:
        return launched[tuple(map(slice, self._window.shape))]

    def writer(self, index: Sequence[Any], is_due: Any) -> Writer:
        """Returns what stores the values of a chunk of block `index`, if that block `is_due`."""
        window, core = self._window, self._core
        corner = list(map(operator.add, origin(window, index), core.start))
        first: Any = sum(map(operator.mul, corner, window.strides))
        counts = list(map(jnp.minimum, core.shape, map(operator.sub, window.shape, corner)))
        # Along the axes that are one element thick, one test serves the whole box.
        is_due = functools.reduce(operator.and_, (count > 0 for count in counts), is_due)

        def write(chunk: Matrix, layout: Layout, values: jax.Array) -> None:
            @pl.when(is_due)
            def _() -> None:
                offsets, tests = first, []
                for axis, position in _positions(chunk, layout).items():
                    position -= core.start[axis]
                    offsets += position * window.strides[axis]
                    tests.append(position.astype(jnp.uint32) < jnp.uint32(counts[axis]))
                mask = functools.reduce(operator.and_, tests)
                if interpreting():
                    self._write_core(corner, offsets, mask, values)
                else:
                    _scatter(self.ref, offsets, mask, values, layout)

        return write

    def _write_core(
        self, corner: Sequence[Any], offsets: jax.Array, mask: jax.Array, values: jax.Array
    ) -> None:
        """Stands in for `_scatter`. The interpreter writes only slices, and its chunk is a box."""
        shape = self._core.shape
        first, *others = map(operator.sub, jnp.unravel_index(offsets, self._window.shape), corner)
        places = jnp.where(mask, first, shape[0]), *others
        core = jnp.full(shape, jnp.nan, values.dtype).at[places].set(values, mode="drop")
        self.ref[tuple(map(pl.ds, corner, shape))] = core


def _positions(chunk: Matrix, layout: Layout) -> dict[int, jax.Array]:
    """Returns each element's position in the box, along the axes where there is more than one."""
    box = chunk.slot.box
    rows, columns = (
        plgpu.broadcasted_iota(jnp.int32, chunk.shape, axis, layout=layout) for axis in range(2)
    )
    *row_axes, column_axis = box.order
    outermost, *others = [axis for axis in row_axes if box.block[axis] > 1] or row_axes[:1]
    positions: dict[int, Any] = {column_axis: columns + chunk.first_column}
    rest: Any = rows + chunk.first_row
    for axis in reversed(others):
        rest, positions[axis] = divide(rest, box.block[axis])
    return positions | {outermost: rest}  # the rows that only fill up a chunk lie past its end


def _scatter(
    ref: Any, offsets: jax.Array, mask: jax.Array, values: jax.Array, layout: Layout
) -> None:
    """Stores into the flat array. A thread's neighbours are neighbours there, and masked alike."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout, layout))
    def store(_: Any, ref: ir.Value, *tiles: mgpu.FragmentedArray) -> None:
        array, word = threads.address(ref), ir.IntegerType.get_signless(32)
        for *place, register in zip(*(tile.registers.flat for tile in tiles), strict=True):
            offset, is_wanted = (Unsigned(vector.extract(each, [], [0])) for each in place)
            count = mgpu.bitwidth(register.type) // word.width
            packed = vector.bitcast(ir.VectorType.get([count], word), register)
            words = [vector.extract(packed, [], [i]) for i in range(count)]
            names = ", ".join(f"${2 + i}" for i in range(count))
            address = array + offset.widened() * values.dtype.itemsize
            ptx(f"@$1 st.global.v{count}.b32 [$0], {{{names}}};", address, is_wanted, *words)

    store(ref, *(plgpu.layout_cast(tile, layout) for tile in (offsets, mask, values)))
