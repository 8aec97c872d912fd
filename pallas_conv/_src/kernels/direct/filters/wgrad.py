"""The filter kernel's weight gradient: the same window, with taps as outputs and `dy` as weights.

A thread has one window of taps, for one channel and its group's features. Threads with the same
taps share out a tile's columns. Each stores its own partials, which XLA adds in a fixed order.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_conv._src.blocks.loops import Index, divide, nested, repeat, unravel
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
from pallas_conv._src.util.integers import cdiv

NAME = "direct.filter_wgrad.sm80"


@dataclasses.dataclass(frozen=True, slots=True)
class Config(Tile):
    lanes: int  # threads with the same taps. They divide the runs along the columns
    split_k: int

    def windows(self, problem: Problem) -> Shape:
        return tuple(map(cdiv, self.taps, self.along(self.unrolled(problem))))

    def threads(self, problem: Problem) -> Shape:
        return problem.groups, problem.group_channels, *self.windows(problem), self.lanes

    def loops(self) -> Shape:
        """Over one thread's runs."""
        *outer, columns = self.runs
        return *outer, columns // self.lanes

    def partials(self, problem: Problem) -> Shape:
        sums = problem.group_features * self.unrolled(problem)
        return self.split_k, math.prod(self.tap_grid(problem)), sums, THREADS


class Boxes(NamedTuple):
    x: Planar
    dy: Planar


def _positions(
    problem: Problem, config: Config, thread: Sequence[Any], loop: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Where one of a thread's runs starts, in the boxes of `x` and of `dy`."""
    group, channel, *window, lane = thread
    *outer, column = loop
    output = scaled([*outer, column * config.lanes + lane], config.along(config.run))
    x = geometry.x_position(problem, output, scaled(window, config.along(config.unrolled(problem))))
    return [*x, group * problem.group_channels + channel], [*output, group * problem.group_features]


def x_box(problem: Problem, config: Config) -> Shape:
    """For whole windows. The sums of taps past the filter's end are dropped."""
    taps = scaled(config.windows(problem), config.along(config.unrolled(problem)))
    return config.x_box(problem, tuple(taps))


@functools.lru_cache(maxsize=4096)
def boxes(problem: Problem, config: Config) -> Boxes:
    x, dy = _positions(problem, config, geometry.every_thread(config.threads(problem)), (0,) * 4)
    return Boxes(
        geometry.planar(x_box(problem, config), x),
        geometry.planar((*config.outputs, problem.features), dy),
    )


def run(
    spec: Spec, config: Config, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    problem, box = spec.problem, boxes(spec.problem, config)
    along, grid = axes_of(problem)[config.axis], config.grid(problem)
    _, tap_blocks, sums, _ = config.partials(problem)

    def body(x: Any, dy: Any, partials: Any, x_shared: Buffer, dy_shared: Buffer) -> None:
        x_smem, dy_smem = box.x.view(x_shared.ref), box.dy.view(dy_shared.ref)
        thread = elements.coordinates(config.threads(problem))

        def work_tile(number: Index) -> None:
            split, tap_block = schedule[number]
            first_tap = scaled(unravel(tap_block, config.tap_grid(problem)), config.taps)

            def step(loop: Sequence[Index], accs: list[Any]) -> list[Any]:
                # The splits take turns, so that at any time they read neighbouring tiles.
                origin = scaled(unravel(loop[0] * config.split_k + split, grid), config.outputs)
                CP_ASYNC.sync()
                views.fill(
                    (x_smem, View.of(x, x.shape), geometry.x_origin(problem, origin, first_tap)),
                    (dy_smem, View.of(dy, dy.shape), (*origin, 0)),
                )
                CP_ASYNC.sync()
                return nested(config.loops(), add_run, accs)

            steps, _ = divide(math.prod(grid) + config.split_k - 1 - split, config.split_k)
            shape = config.unrolled(problem), THREADS
            accs = nested([steps], step, [zeros(shape, LAYOUT) for _ in range(problem.group_features)])
            [column] = elements.coordinates([THREADS])
            start = (split * tap_blocks + tap_block) * (sums * THREADS) + column
            offsets = range(0, sums * THREADS, THREADS)
            elements.scatter(partials, start, offsets, lax.concatenate(accs, 0))

        def add_run(loop: Sequence[Index], accs: list[Any]) -> list[Any]:
            in_x, in_dy = _positions(problem, config, thread, loop)
            read = geometry.reader(x_smem, views.offset(in_x, box.x.strides), config.axis)

            def add_feature(feature: int, acc: jax.Array) -> jax.Array:
                start = views.offset(in_dy, box.dy.strides) + feature * box.dy.strides[-1]
                dy = geometry.reader(dy_smem, start, config.axis)(0, config.run, 1)
                rows = [dy[i : i + 1] for i in range(config.run)]
                return slide(acc, read, rows, axis=0, stride=along.dilation, dilation=along.stride)

            return [add_feature(feature, acc) for feature, acc in enumerate(accs)]

        schedule = Schedule((config.split_k, tap_blocks))
        repeat(schedule.count, work_tile)

    resources = (
        inputs.lhs,
        inputs.rhs,
        jax.ShapeDtypeStruct(config.partials(problem), jnp.float32),
        Buffer(geometry.storage(box.x)),
        Buffer(geometry.storage(box.dy)),
    )
    [partials] = elements.launch(body, resources, allocation.ctas, NAME, interpret)
    return Outputs(_reduce(problem, config, partials).astype(problem.out_dtype))


def _reduce(problem: Problem, config: Config, partials: jax.Array) -> jax.Array:
    """Adds up the splits and then the lanes, and puts each thread's taps in their place."""
    threads, tap_grid = config.threads(problem), config.tap_grid(problem)
    sums = partials.sum(0)[..., : math.prod(threads)]
    sums = sums.reshape(*tap_grid, problem.group_features, config.unrolled(problem), *threads)
    # Capitals count boxes and small letters windows. Then feature, tap, group, channel and lane.
    boxes, windows = "NDHW", "ndhw"
    taps = [box + window for box, window in zip(boxes, windows, strict=True)]
    taps[config.axis] += "t"
    sums = jnp.einsum(f"{boxes}ftgc{windows}l->{''.join(taps)}cgf", sums)

    before = math.prod(tap_grid[: config.axis]) * math.prod(config.taps[: config.axis])
    after = math.prod(sums.shape[2 * config.axis + 3 :])
    sums = sums.reshape(before * tap_grid[config.axis], -1, after)[:, : config.taps[config.axis]]
    _, *padded = scaled(tap_grid, config.taps)
    sums = sums.reshape(*padded, *problem.w_shape[-2:])
    return lax.slice(sums, (0,) * sums.ndim, problem.w_shape)
