"""The filter kernel's forward pass and input gradient.

A thread has one run of outputs, for all the features of one group.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from pallas_conv._src.blocks import pointwise
from pallas_conv._src.blocks.loops import Index, divide, minimum, nested, repeat, where
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import Buffer
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.sm80 import elements, views
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC
from pallas_conv._src.blocks.sm80.elements import LAYOUT
from pallas_conv._src.blocks.sm80.threads import THREADS
from pallas_conv._src.blocks.sm80.views import Shape, View
from pallas_conv._src.kernels.direct.filters import geometry
from pallas_conv._src.kernels.direct.filters.geometry import Planar, Tile, axes_of, scaled
from pallas_conv._src.kernels.kernel import Allocation, Inputs, Outputs
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import round_up

NAME = "direct.filter.sm80"
_VECTOR = 4  # weights that one instruction reads, if they are aligned


class Boxes(NamedTuple):
    x: Planar
    w: Planar  # (channel, group, 1, tap plane, tap row, tap column, feature)
    y: Planar  # it takes the place of `x`


def threads(problem: Problem, tile: Tile) -> Shape:
    return problem.groups, *tile.runs


@functools.lru_cache(maxsize=4096)
def boxes(problem: Problem, tile: Tile) -> Boxes:
    group, *run = geometry.every_thread(threads(problem, tile))
    output = scaled(run, tile.along(tile.run))
    x = [*geometry.x_position(problem, output, (0,) * 4), group * problem.group_channels]
    y = [*output, group * problem.group_features]

    # A window's weights lie together, so that they are read as vectors.
    features, across = problem.group_features, list(tile.taps)
    window, across[tile.axis] = round_up(across[tile.axis] * features, _VECTOR), 1
    w_strides = list(views.row_major((problem.group_channels, problem.groups, *across, window)))
    w_strides[2 + tile.axis] = features
    return Boxes(
        geometry.planar(tile.x_box(problem, tile.taps), x),
        Planar((problem.group_channels, problem.groups, *tile.taps, features), tuple(w_strides)),
        geometry.planar((*tile.outputs, problem.features), y),
    )


def _weights(problem: Problem, ref: Any) -> View:
    """With the axes of `Boxes.w`. Those of the adjoint are read as they lie."""
    channels, features, groups = problem.group_channels, problem.group_features, problem.groups
    shape = (channels, groups, *(axis.taps for axis in axes_of(problem)), features)
    *taps, row, _ = views.row_major((1, *ref.shape))
    if not problem.mirrored:
        return View(ref, shape, (row, features, *taps, 1))
    last_tap = math.prod(ref.shape) - taps[-1]
    return View(ref, shape, (1, channels, *(-stride for stride in taps), row), last_tap)


def run(
    spec: Spec, tile: Tile, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    problem, box = spec.problem, boxes(spec.problem, tile)
    along, features = axes_of(problem)[tile.axis], problem.group_features

    def body(x: Any, w: Any, operands: Any, results: Any, shared: Buffer, w_shared: Buffer) -> None:
        x_smem, y_smem = box.x.view(shared.ref), box.y.view(shared.ref)
        w_smem = box.w.view(w_shared.ref)
        group, *run = elements.coordinates(threads(problem, tile))
        output = scaled(run, tile.along(tile.run))  # this thread's first, in the tile

        def work_tile(number: Index) -> None:
            origin = scaled(schedule[number], tile.outputs)
            accs = [zeros((tile.run, THREADS), LAYOUT) for _ in range(features)]
            finish(origin, nested(tile.tap_grid(problem), functools.partial(step, origin), accs))

        def step(origin: list[Index], index: Sequence[Index], accs: list[Any]) -> list[Any]:
            first_tap = scaled(index, tile.taps)
            CP_ASYNC.sync()
            views.fill(
                (x_smem, View.of(x, x.shape), geometry.x_origin(problem, origin, first_tap)),
                (w_smem, _weights(problem, w), (0, 0, *first_tap, 0)),
            )
            CP_ASYNC.sync()

            # Only real taps are multiplied, as a zero would spread a NaN. So the last box of an
            # axis has shorter loops, and a row may end in a shorter window.
            axes = zip(axes_of(problem), first_tap, tile.taps, strict=True)
            counts = [minimum(axis.taps - first, size) for axis, first, size in axes]
            width, in_row = tile.unrolled(problem), counts[tile.axis]
            whole, rest = divide(in_row, width)
            windows = [(width, 0, whole)]
            for short in {tile.taps[tile.axis] % width, along.taps % tile.taps[tile.axis] % width}:
                if short:
                    windows.append((short, whole * width, where(rest == short, 1, 0)))
            for taps, first, counts[tile.axis] in windows:
                add = functools.partial(add_window, taps, first)
                accs = nested((problem.group_channels, *counts), add, accs)
            return accs

        def add_window(taps: int, first: Index, loop: Sequence[Index], accs: list[Any]) -> list[Any]:
            channel, *tap = loop
            tap[tile.axis] = first + tap[tile.axis] * taps
            position = geometry.x_position(problem, output, tap)
            start = views.offset([*position, group * problem.group_channels + channel], box.x.strides)
            read = geometry.reader(x_smem, start, tile.axis)
            start = views.offset([channel, group, *tap], box.w.strides)
            weights = elements.gather(w_smem.ref, start, range(taps * features))
            rows = [weights[i : i + 1] for i in range(taps * features)]
            return [
                slide(acc, read, rows[i::features], axis=0, stride=along.stride, dilation=along.dilation)
                for i, acc in enumerate(accs)
            ]

        def finish(origin: list[Index], accs: list[Any]) -> None:
            """Through shared memory, back to the order in which neighbouring threads can store."""
            strides, corner = box.y.strides, (*origin, 0)
            start = views.offset([*output, group * features], strides)
            places = itertools.product(range(features), range(tile.run))
            offsets = [feature * strides[-1] + i * strides[tile.axis] for feature, i in places]
            CP_ASYNC.sync()
            elements.scatter(y_smem.ref, start, offsets, lax.concatenate(accs, 0))
            CP_ASYNC.sync()
            for strip in views.strips(box.y.shape):
                tiles = [View.of(each, problem.y_shape).load(strip, corner) for each in operands]
                values = pointwise.apply(spec.epilogue, LAYOUT, y_smem.load(strip), *tiles)
                for result, value in zip(results, values, strict=True):
                    View.of(result, problem.y_shape).store(strip, value, corner)

        schedule = Schedule(tile.grid(problem))
        repeat(schedule.count, work_tile)

    dtypes = problem.out_dtype, *spec.epilogue.saved_dtypes
    resources = (
        inputs.lhs,
        inputs.rhs,
        list(inputs.operands),
        [jax.ShapeDtypeStruct(problem.y_shape, dtype) for dtype in dtypes],
        Buffer(geometry.storage(box.x, box.y)),
        Buffer(geometry.storage(box.w)),
    )
    y, *saved = elements.launch(body, resources, allocation.ctas, NAME, interpret)
    return Outputs(y, saved)
