"""Direct convolution: a tile of outputs in registers, and a window that slides along its rows.

Threads are spread over rows, images and output channels, and each holds a run of columns. In a
depthwise layer an output channel reads the input channel beside it. Any other group size works
too, more slowly: each thread then gathers the channels of its own group, one after another.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import output as outputs
from pallas_conv._src.blocks import tma
from pallas_conv._src.blocks.launch import BUFFER_BYTES, Redo, launch
from pallas_conv._src.blocks.loops import Index, divide, least, nested, unravel, where
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.pipeline import consumer_registers, pipeline
from pallas_conv._src.blocks.registers import LANES, lane_layout, zeros
from pallas_conv._src.blocks.ring import MAX_BARRIERS, Ring
from pallas_conv._src.blocks.shared import Box, Tile, round_up
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.window import Window, align_channels, channel_multiple
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.kernels import rewrite, tiling
from pallas_conv._src.kernels.taps import Phase, Taps, taps_of
from pallas_conv._src.problem import Problem, span

LONE_AXIS = 2  # the window slides along a signal
# Arrays are (image, plane, row, column, channel). Tiles are (plane, column, row, image, channel),
# which puts what the threads of a warp read side by side, in different banks.
ORDER = (1, 3, 2, 0, 4)
COLUMN_AXIS, FEATURE_AXIS = 1, 4
MOST_TAP_COLUMNS = 32
ROLL = False


@dataclasses.dataclass(frozen=True)
class Config:
    images: int  # these three multiply to 256: two features for each thread
    rows: int
    features: int
    columns: int
    tap_rows: int  # one box serves so many taps, and so many channels of each group
    tap_columns: int
    group_channels: int
    consumers: int
    slots: int = 2

    @property
    def lanes(self) -> tuple[int, ...]:
        return (1, 1, self.rows, self.images, self.features)

    @property
    def output_block(self) -> tuple[int, ...]:
        return (self.images, 1, self.rows, self.columns, self.features)

    @property
    def weight_block(self) -> tuple[int, ...]:
        return (1, self.tap_rows, self.tap_columns, self.group_channels, self.features)

    def tiles(self, problem: Problem) -> tuple[int, ...]:
        spatial = (taps_of(axis).outputs for axis in problem.axes)
        return tuple(map(pl.cdiv, (problem.batch, *spatial, problem.features), self.output_block))

    def steps(self, problem: Problem) -> tuple[int, ...]:
        taps = (taps_of(axis).most for axis in problem.axes)
        return tuple(map(pl.cdiv, (*taps, problem.group_channels), self.weight_block))

    def input_box(self, problem: Problem) -> Box:
        _, rows, columns = map(taps_of, problem.axes)
        height = span(self.rows, rows.stride) + span(self.tap_rows, rows.dilation) - 1
        width = span(self.columns, columns.stride) + span(self.tap_columns, columns.dilation) - 1
        channels = self.features
        if not problem.is_depthwise:
            groups = min(problem.groups, (self.features - 2) // problem.group_features + 2)
            multiple = channel_multiple(problem.dtype)  # a box may start that much too early
            channels = round_up(groups * self.group_channels + multiple - 1, multiple)
        return Box((self.images, 1, height, width, channels), ORDER, problem.dtype, None)


def why_not(problem: Problem) -> str | None:
    return None


def prepare(problem: Problem, epilogue: Epilogue) -> rewrite.Rewrite:
    return rewrite.as_forward(problem).then(rewrite.unmirror).then(rewrite.note_alignment, 1)


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    # A step's channels divide a group's: past its end lie the next group's, which may hold a NaN.
    divisors = [n for n in range(1, 33) if problem.group_channels % n == 0]
    for config in shapes(problem, dict.fromkeys((1, divisors[-1]))):
        registers = 2 * (config.columns + config.tap_columns) + 40
        stage = [config.input_box(problem), Box(config.weight_block, (), problem.dtype, None)]
        if registers <= consumer_registers(config.consumers):
            taken = outputs.shared_bytes(
                config.output_block, problem.out_dtype, epilogue, config.consumers, False
            )
            yield from with_slots(config, stage, BUFFER_BYTES - taken)


def shapes(problem: Problem, group_channels: Iterable[int]) -> Iterator[Config]:
    """Every tile worth a thought, whether or not it fits."""
    _, rows, columns = map(taps_of, problem.axes)
    narrowest = max(
        channel_multiple(problem.dtype, problem.out_dtype), 8, min(problem.features, 32) // 2
    )
    lanes = [
        (images, LANES // (images * features), features)
        for features in (8, 16, 32, 64, 128, 256)
        for images in tiling.powers_of_two(LANES // features)
        if narrowest <= features < 2 * max(problem.features, narrowest)
    ]
    widths = tiling.even_sizes(columns.outputs, (1, 4, 8, 16, 24, 32))
    tap_rows = tiling.even_sizes(rows.most, (1, 4, 8))
    tap_columns = tiling.even_sizes(columns.most, (1, 8, MOST_TAP_COLUMNS))
    for lane, *rest in itertools.product(
        lanes, widths, tap_rows, tap_columns, group_channels, (2, 3, 4)
    ):
        yield Config(*lane, *rest)


def with_slots[C: Config](config: C, stage: Sequence[Box], room: int) -> Iterator[C]:
    """The config with the deepest ring of such stages that fits in `room` bytes, if one does."""
    if max(max(box.block) for box in stage) <= tma.MAX_EXTENT:
        slots = room // sum(box.buffer_bytes(1) for box in stage)
        if (slots := min(slots, MAX_BARRIERS // config.consumers)) >= 2:
            yield dataclasses.replace(config, slots=slots)


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    columns = taps_of(problem.axes[2])
    window = config.input_box(problem).block[3]
    reads = (min(window, config.columns * config.tap_columns) + config.tap_columns) * 3
    row = 2 * config.columns * min(config.tap_columns, columns.most) + reads + 10
    step = config.tap_rows * config.group_channels * row
    finish = 2 * config.columns * tiling.epilogue_instructions(epilogue) + 60
    results = 1 + len(epilogue.saved) + sum(o.shape[1:-1] != (1,) * 3 for o in epilogue.operands)
    stored = results * box_cycles(Box(config.output_block, ORDER, problem.out_dtype, None))
    steps = math.prod(config.steps(problem))
    tiles = math.prod(config.tiles(problem)) * math.prod(taps_of(a).phases for a in problem.axes)
    fetch = steps * box_cycles(config.input_box(problem)) + stored
    tile = tile_cycles(config, steps, step + finish / steps, fetch)
    total = (pl.cdiv(tiles, cores) + config.consumers / 2) * tile
    memory = tiling.memory_cycles(problem, epilogue)
    return tiling.soft_max(total, memory) + (2 * memory + total / 2) * (
        config.steps(problem)[-1] > 1
    )


def box_cycles(box: Box) -> float:
    width = box.block[-1] * box.dtype.itemsize
    return box.rows * (max(width, 64) + 16) / tiling.L2_BYTES_PER_CYCLE


def tile_cycles(config: Config, steps: int, instructions: float, fetch: float) -> float:
    """One scheduler issues a step's `instructions`; few consumers or slots leave it waiting."""
    issue = (instructions + 60) * (1 + 0.6 / config.consumers)
    wait = (config.consumers * issue + tiling.LATENCY_CYCLES) / config.slots
    return tiling.soft_max(steps * max(issue, wait, 350), fetch)


def run(
    problem: Problem,
    epilogue: Epilogue,
    config: Config,
    x: jax.Array,
    w: jax.Array,
    operands: Sequence[jax.Array],
    *,
    cores: int,
    interpret: bool,
    redo: Redo | None = None,
) -> tuple[jax.Array, ...]:
    kernel = _Kernel(problem, config)
    windows = (kernel.inputs.window(x, kernel.locate), kernel.weight_window(w))
    output = Output(
        jax.ShapeDtypeStruct(problem.y_shape, problem.out_dtype),
        kernel.output_spec(),
        epilogue,
        operands,
        consumers=config.consumers,
        step=(1, *kernel.phases, 1),
        order=ORDER,
    )
    results = launch(
        kernel.run,
        windows,
        output,
        Ring(*(window.box for window in windows), slots=config.slots, readers=config.consumers),
        blocks=min(cores, math.prod(kernel.grid)),
        warpgroups=config.consumers + 1,
        name="direct",
        interpret=interpret,
        redo=redo
        and Redo(redo.needed, [align_channels(y.reshape(problem.y_shape)) for y in redo.outputs]),
    )
    return output.trim(results)


@dataclasses.dataclass(frozen=True)
class Place:
    """A block of outputs and a block of weights, which together name a box of inputs."""

    tile: Sequence[Index]  # image, plane, row, column, feature
    step: Sequence[Index]  # plane, row and column of the taps, and channel of the group
    phases: Sequence[Phase]


class Inputs:
    """Boxes of `x`, and the rows of them that the window slides along."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config = problem, config
        self.taps = [taps_of(axis) for axis in problem.axes]
        self.layout = lane_layout(config.lanes)

    def window(self, x: jax.Array, locate: Callable[..., Place]) -> Window:
        config = self.config
        images, *extents, channels = config.input_box(self.problem).block

        def index_map(*index: Index) -> tuple[Index, ...]:
            place = locate(*index)
            starts = (
                place.phases[i].origin
                + place.tile[1 + i] * config.output_block[1 + i] * taps.stride
                + place.step[i] * config.weight_block[i] * taps.dilation
                for i, taps in enumerate(self.taps)
            )
            return (place.tile[0], *starts, self._first_channel(place))

        # Bring together what one step reads of each group. If that is all of it, nothing moves.
        x = x.reshape(*x.shape[:-1], self.problem.groups, -1, config.group_channels)
        x = x.swapaxes(-3, -2).reshape(self.problem.x_shape)
        spatial = (pl.Element(n, (t.low, 0)) for n, t in zip(extents, self.taps, strict=True))
        spec = pl.BlockSpec((images, *spatial, pl.Element(channels)), index_map)
        return Window(align_channels(x), spec, order=ORDER)

    def row(
        self, place: Place, box: Tile, tap_row: Index, channel: Index
    ) -> Callable[[int, int, int], jax.Array]:
        """The `read` that `slide` takes, for one row of taps and one channel of each group."""
        config, rows = self.config, self.taps[1]

        def read(first: int, length: int, step: int) -> jax.Array:
            row = box.slice(
                (0, first, tap_row * rows.dilation, 0, 0),
                (1, length, config.rows, config.images, box.shape[-1]),
                (1, step, rows.stride, 1, 1),
            )
            if self.problem.is_depthwise:
                return row.read(self.layout)
            sources = [self._source_channels(place) + channel] * length
            return row.gather(lax.concatenate(sources, COLUMN_AXIS), self.layout)

        return read

    def _first_channel(self, place: Place) -> Index:
        """Where a box starts: at its first feature's group, rounded down for TMA."""
        channel = self._group_start(place, place.tile[-1] * self.config.features)
        multiple = channel_multiple(self.problem.dtype)
        return divide(channel, multiple)[0] * multiple

    def _source_channels(self, place: Place) -> jax.Array:
        """For each feature of the tile, where its group starts in the box."""
        config = self.config
        lane = plgpu.broadcasted_iota(jnp.int32, config.lanes, FEATURE_AXIS, layout=self.layout)
        feature = jnp.minimum(place.tile[-1] * config.features + lane, self.problem.features - 1)
        return self._group_start(place, feature) - self._first_channel(place)

    def _group_start(self, place: Place, feature: Any) -> Any:
        group, _ = divide(feature, self.problem.group_features)
        return (place.step[-1] * self.problem.groups + group) * self.config.group_channels


class _Kernel:
    """An index is a tile's (image, plane, row, column, phase, feature), and then a step's."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.config, self.inputs = config, Inputs(problem, config)
        self.taps, self.layout = self.inputs.taps, self.inputs.layout
        self.phases = [taps.phases for taps in self.taps]
        *pixels, features = config.tiles(problem)
        self.grid, self.steps = (*pixels, math.prod(self.phases), features), config.steps(problem)

    def locate(self, *index: Index) -> Place:
        phases = list(map(Taps.phase, self.taps, unravel(index[4], self.phases)))
        return Place((*index[:4], index[5]), index[6:], phases)

    def run(self, windows: Sequence[Window], output: Output, ring: Ring) -> None:
        def begin(tile: tuple[Index, ...], consumer: Index) -> jax.Array:
            output.prefetch(tile, consumer)
            return zeros(
                [self.config.output_block[axis] for axis in ORDER],
                self.layout,
                self.inputs.problem.sum_dtype,
            )

        def finish(tile: tuple[Index, ...], consumer: Index, acc: jax.Array) -> None:
            output.store(tile, consumer, [(acc, lambda whole: whole)], self.layout, FEATURE_AXIS)

        pipeline(
            ring,
            windows,
            grid=self.grid,
            steps=self.steps,
            begin=begin,
            step=self.step,
            finish=finish,
        )

    def step(self, index: tuple[Index, ...], tiles: list[Tile], acc: jax.Array) -> jax.Array:
        config, place, across = self.config, self.locate(*index), self.taps[2]
        box, weights = tiles

        def add_tap_row(width: int, loop: Sequence[Index], acc: jax.Array) -> jax.Array:
            tap_row, channel = loop
            taps = [
                weights.slice((0, tap_row, tap, channel, 0), config.lanes, (0, 0, 0, 0, 1))
                for tap in range(width)
            ]
            return slide(
                acc,
                self.inputs.row(place, box, tap_row, channel),
                [tap.read(self.layout) for tap in taps],
                axis=COLUMN_AXIS,
                stride=across.stride,
                dilation=across.dilation,
            )

        # The last step of an axis, or of a phase, may have fewer taps. A row of taps is unrolled,
        # so each width that can occur has its own loop, and all but one of them run zero times.
        planes, rows, columns = (
            least(phase.taps - step * size, size)
            for phase, step, size in zip(
                place.phases, place.step, config.weight_block, strict=False
            )
        )
        widths = {
            min(count - first, config.tap_columns)
            for count in across.counts
            for first in range(0, count, config.tap_columns)
        }
        for width in sorted(widths):
            loops = (where((planes > 0) & (columns == width), rows, 0), config.group_channels)
            acc = nested(loops, functools.partial(add_tap_row, width), acc, ROLL)
        return acc

    def weight_window(self, w: jax.Array) -> Window:
        block, spacings = self.config.weight_block, [taps.spacing for taps in self.taps]

        def index_map(*index: Index) -> tuple[Index, ...]:
            place = self.locate(*index)
            taps = (
                place.phases[i].first + place.step[i] * block[i] * spacings[i] for i in range(3)
            )
            return (*taps, place.step[-1], place.tile[-1])

        spec = pl.BlockSpec((*map(pl.Element, block[:3]), *block[3:]), index_map)
        return Window(align_channels(w), spec, step=(*spacings, 1, 1))

    def output_spec(self) -> pl.BlockSpec:
        images, *extents, features = self.config.output_block

        def index_map(*index: Index) -> tuple[Index, ...]:
            offsets = unravel(index[4], self.phases)
            starts = (offsets[i] + index[1 + i] * extents[i] * self.phases[i] for i in range(3))
            return (index[0], *starts, index[5])

        return pl.BlockSpec((images, *map(pl.Element, extents), features), index_map)
