"""What a pooling kernel does with one work tile, from shared memory to shared memory."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Layout, Tile
from pallas_conv._src.blocks.slide import tap_windows
from pallas_conv._src.blocks.sm90 import bitmasks
from pallas_conv._src.kernels.pooling import geometry
from pallas_conv._src.kernels.pooling.geometry import ROW_AXIS, Config
from pallas_conv._src.spec.pooling import Pooling
from pallas_conv._src.spec.problem import Axis, span


class _Partial(NamedTuple):
    """What a run of consecutive taps comes to."""

    result: jax.Array  # its maximum or its sum
    argmax: Any = None  # counted from the run's first tap
    leading_value: Any = None  # the result, unless the run has a NaN


def forward(
    pooling: Pooling,
    config: Config,
    index: Sequence[Index],
    inputs: Sequence[Tile],
    outputs: Sequence[Tile],
) -> None:
    """Reduces along the columns first, so that a row's partial serves every window that has it."""
    [x_smem], layout, (planes, rows, columns) = inputs, config.layout, pooling.axes

    join = functools.partial(_reduce, pooling, layout)

    def one_tap(start: tuple[int, ...], count: int, step: int) -> _Partial:
        shape = (config.images, 1, count, config.columns, config.channels)
        steps = (1, 1, step, columns.stride, 1)
        x = x_smem.slice(start, shape, steps).read(layout)
        if pooling.operation == "sum":
            return _Partial(x.astype(jnp.float32))
        for i, axis in enumerate(pooling.axes, 1):
            if _meets_padding(axis, start[i], shape[i] - config.shape[i]):
                first = index[i] * (config.shape[i] * axis.stride) + (start[i] - axis.low)
                place = first + steps[i] * plgpu.broadcasted_iota(
                    jnp.int32, shape, i, layout=layout
                )
                # TMA gave zeros. A sum takes two elements at a time, and a selection only one.
                inside = (place >= 0) & (place < axis.size)
                x += jnp.where(inside, x.dtype.type(-0.0), x.dtype.type(-jnp.inf))
        if not pooling.has_argmax:
            return _Partial(x)
        return _Partial(x, zeros(shape, layout, bitmasks.mask_dtype(x.dtype)), x)

    def row_of_taps(plane: int, first: int, count: int, step: int) -> _Partial:
        taps = (one_tap((0, plane, first, tap, 0), count, step) for tap in range(columns.taps))
        return join(taps, 1)

    def plane_of_taps(plane: int) -> _Partial:
        read = functools.partial(row_of_taps, plane)
        by_tap = dict(tap_windows(read, config.rows, rows.taps, ROW_AXIS, rows.stride))
        return join((by_tap[tap] for tap in range(rows.taps)), columns.taps)

    whole = join(map(plane_of_taps, range(planes.taps)), rows.taps * columns.taps)
    outputs[0].write(_scaled(pooling, whole.result), layout)
    if whole.argmax is not None:
        outputs[1].write(whole.argmax, layout)


def _meets_padding(axis: Axis, tap: int, later_strides: int) -> bool:
    """Says whether any output has this tap, or one so many strides further on, in the padding."""
    last = span(axis.outputs + later_strides, axis.stride) - 1 + tap - axis.low
    return tap < axis.low or last >= axis.size


def _reduce(pooling: Pooling, layout: Layout, runs: Iterable[_Partial], taps_each: int) -> _Partial:
    """Joins runs of taps, in order.

    As in lax, a tap leads while it is at least as large as the next one. So the first of equal
    values wins, and a NaN both ends a tap's lead and loses its own to the next tap.
    """
    combine = jnp.maximum if pooling.operation == "max" else jnp.add
    numbered = enumerate(runs)
    _, total = next(numbered)
    for number, run in numbered:
        result = combine(total.result, run.result)
        if total.argmax is None:
            total = _Partial(result)
            continue
        stays = bitmasks.compare("ge", total.leading_value, run.result, layout)
        total = _Partial(
            result,
            bitmasks.select(stays, total.argmax, run.argmax + number * taps_each),
            bitmasks.select(stays, total.leading_value, run.leading_value),
        )
    return total


def backward(
    pooling: Pooling,
    config: Config,
    index: Sequence[Index],
    inputs: Sequence[Tile],
    outputs: Sequence[Tile],
) -> None:
    """Gathers each input's gradient from the outputs whose windows hold it, in a fixed order."""
    [dx_smem], layout, (_, rows, columns) = outputs, config.layout, pooling.axes
    shape = (config.images, 1, inputs[0].shape[ROW_AXIS], config.columns, config.channels)

    @functools.cache
    def read(plane: int, column: int) -> list[jax.Array]:
        tiles = (tile.slice((0, plane, 0, column, 0), shape).read(layout) for tile in inputs)
        return list(map(jnp.astype, tiles, (pooling.dtype, bitmasks.mask_dtype(pooling.dtype))))

    for phases in itertools.product(*(range(axis.stride) for axis in pooling.axes)):
        terms = []
        for sources in itertools.product(*map(_sources, pooling.axes, phases)):
            (plane_tap, row_tap, column_tap), (plane, row, column) = zip(*sources, strict=True)
            dy, *argmax = (tile[:, :, row : row + config.rows] for tile in read(plane, column))
            tap = (plane_tap * rows.taps + row_tap) * columns.taps + column_tap
            if argmax:
                taps = zeros(config.shape, layout, argmax[0].dtype) + tap
                dy = bitmasks.select(bitmasks.compare("eq", argmax[0], taps, layout), dy)
            terms.append(dy)
        if len(terms) > 1:
            terms = [term.astype(jnp.float32) for term in terms]
        dx = functools.reduce(jnp.add, terms) if terms else zeros(config.shape, layout)
        phase = dx_smem.slice((0, *phases, 0), config.shape, geometry.strides(pooling))
        phase.write(_scaled(pooling, dx), layout)


def _sources(axis: Axis, phase: int) -> list[tuple[int, int]]:
    """Returns the taps that meet a phase's inputs, and where their outputs start in the box."""
    before, _ = geometry.reach(axis)
    taps = range((phase + axis.low) % axis.stride, axis.taps, axis.stride)
    return [(tap, before + (phase + axis.low - tap) // axis.stride) for tap in taps]


def _scaled(pooling: Pooling, tile: jax.Array) -> jax.Array:
    return tile if pooling.divisor == 1 else tile.astype(jnp.float32) * (1 / pooling.divisor)
