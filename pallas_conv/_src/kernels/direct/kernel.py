"""The direct kernel."""

import functools
import math
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import Redo, launch_with
from pallas_conv._src.blocks.loops import Index, minimum, nested, unravel, where
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Tile, read_only
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.sm90.output import Output
from pallas_conv._src.blocks.sm90.pipeline import pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.stats import Stats, reduce_partials
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels.direct.inputs import Inputs, Place
from pallas_conv._src.kernels.direct.tiles import COLUMN_AXIS, FEATURE_AXIS, ORDER, Config
from pallas_conv._src.kernels.taps import Taps
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem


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
    ring = Ring(*(window.box for window in windows), slots=config.slots, readers=config.consumers)
    if redo:
        redo = Redo(redo.needed, [align_channels(y.reshape(problem.y_shape)) for y in redo.outputs])
    stats = Stats.of(epilogue, _ungrouped(kernel.grid, 1), config.features, config.consumers)
    tiles, resources = math.prod(kernel.grid), (windows, output, ring, stats)
    # A redo is rarely needed, so it must be quick to skip.
    blocks = pl.cdiv(tiles, config.turns) if config.turns and not redo else min(cores, tiles)
    results = launch_with(
        kernel.run, resources, blocks, config.consumers + 1, "direct", interpret, redo=redo
    )
    if stats:
        return *output.trim(results[:-1]), reduce_partials(results[-1], problem.features)
    return output.trim(results)


def _ungrouped[T](tile: Sequence[T], group: T) -> tuple[T, ...]:
    """This kernel's features run on across the groups, so for `Stats` there is one."""
    return (*tile[:-1], group, tile[-1])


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

    def run(
        self, windows: Sequence[Window], output: Output, ring: Ring, stats: Stats | None
    ) -> None:
        def begin(tile: tuple[Index, ...], consumer: Index) -> jax.Array:
            output.prefetch(tile, consumer)
            return zeros(
                [self.config.output_block[axis] for axis in ORDER],
                self.layout,
                self.inputs.problem.acc_dtype,
            )

        def finish(tile: tuple[Index, ...], consumer: Index, acc: jax.Array) -> None:
            place = self.layout, FEATURE_AXIS
            terms = output.store(tile, consumer, [(acc, lambda whole: whole)], *place)
            if stats:
                stats.store(_ungrouped(tile, 0), consumer, terms, *place)

        pipeline(
            ring,
            windows,
            grid=self.grid,
            steps=self.steps,
            begin=begin,
            step=self.step,
            finish=finish,
            consecutive=self.config.turns > 0,
        )

    def step(self, index: tuple[Index, ...], tiles: list[Tile], acc: jax.Array) -> jax.Array:
        config, place, across = self.config, self.locate(*index), self.taps[2]
        box, weights = map(read_only, tiles)

        def add_tap_row(width: int, loop: Sequence[Index], acc: jax.Array) -> jax.Array:
            tap_row, channel = loop
            starts = [(tap_row, tap) for tap in range(width)]
            if self.inputs.problem.mirrored:
                starts = [(config.tap_rows - 1 - i, config.tap_columns - 1 - j) for i, j in starts]
            taps = [
                weights.slice((0, *i, channel, 0), config.lanes, (0, 0, 0, 0, 1)) for i in starts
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
            minimum(phase.taps - step * size, size)
            for phase, step, size in zip(
                place.phases, place.step, config.weight_block, strict=False
            )
        )
        widths = {
            min(count - first, config.tap_columns)
            for count in set(across.counts)
            for first in range(0, count, config.tap_columns)
        }
        for width in sorted(widths):
            loops = (where((planes > 0) & (columns == width), rows, 0), config.group_channels)
            acc = nested(loops, functools.partial(add_tap_row, width), acc)
        return acc

    def weight_window(self, w: jax.Array) -> Window:
        block, spacings = self.config.weight_block, [taps.spacing for taps in self.taps]
        mirrored = self.inputs.problem.mirrored

        def index_map(*index: Index) -> tuple[Index, ...]:
            place = self.locate(*index)
            taps = [
                place.phases[i].first + place.step[i] * block[i] * spacings[i] for i in range(3)
            ]
            if mirrored:  # the block then ends at its first tap, and may begin in front of `w`
                taps = [
                    size - minimum(1 + tap, size) for size, tap in zip(w.shape, taps, strict=False)
                ]
            return (*taps, place.step[-1], place.tile[-1])

        elements = (
            pl.Element(n, ((n - 1) * s * mirrored, 0))
            for n, s in zip(block, spacings, strict=False)
        )
        spec = pl.BlockSpec((*elements, *block[3:]), index_map)
        return Window(align_channels(w), spec, step=(*spacings, 1, 1))

    def output_spec(self) -> pl.BlockSpec:
        images, *extents, features = self.config.output_block

        def index_map(*index: Index) -> tuple[Index, ...]:
            offsets = unravel(index[4], self.phases)
            starts = (offsets[i] + index[1 + i] * extents[i] * self.phases[i] for i in range(3))
            return (index[0], *starts, index[5])

        return pl.BlockSpec((images, *map(pl.Element, extents), features), index_map)
