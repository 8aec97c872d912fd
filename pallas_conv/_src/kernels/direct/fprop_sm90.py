"""The direct kernel's forward pass and input gradient on Hopper."""

import functools
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, minimum, nested, unravel, where
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Tile, read_only
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.sm90.input import Input
from pallas_conv._src.blocks.sm90.output import Output
from pallas_conv._src.blocks.sm90.pipeline import pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.stats import Stats, reduce_partials
from pallas_conv._src.blocks.sm90.window import Window, align_channels
from pallas_conv._src.kernels import nan_fallback, prologues, tiling
from pallas_conv._src.kernels.direct import fprop_tiles as tiles
from pallas_conv._src.kernels.direct.fprop_tiles import Config
from pallas_conv._src.kernels.direct.geometry import (
    COLUMN_AXIS,
    FEATURE_AXIS,
    SMEM_ORDER,
    Allocation,
)
from pallas_conv._src.kernels.direct.inputs import (
    InputRows,
    Place,
    after_prologue,
    fuses_input_work,
)
from pallas_conv._src.kernels.kernel import FORWARD_AND_DX, Inputs, Kernel, Outputs
from pallas_conv._src.kernels.rewrites.adjoint import (
    as_forward,
    unmirror,
)
from pallas_conv._src.kernels.rewrites.alignment import note_alignment
from pallas_conv._src.kernels.rewrites.rewrite import Rewrite
from pallas_conv._src.kernels.taps import Taps
from pallas_conv._src.spec.problem import Problem, span
from pallas_conv._src.spec.spec import Spec


class _Body:
    """An index is a work tile's (image, plane, row, column, phase, feature), and then a step's."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.problem, self.config, self.x = problem, config, InputRows(problem, config)
        self.taps, self.layout = self.x.taps, self.x.layout
        self.phase_counts = [taps.phases for taps in self.taps]
        self.grid = tiles.grid(problem, config)

    def run(self, x: Input, w: Window, output: Output, ring: Ring, stats: Stats | None) -> None:
        def step(index: tuple[Index, ...], stage: list[Tile], acc: jax.Array) -> jax.Array:
            *x_smem, w_smem = stage
            return self.multiply_box(
                index, after_prologue(x, index, x_smem), read_only(w_smem), acc
            )

        def begin(tile: tuple[Index, ...], consumer: Index) -> jax.Array:
            output.prefetch(tile, consumer)
            shape = [self.config.y_block[axis] for axis in SMEM_ORDER]
            return zeros(shape, self.layout, self.problem.acc_dtype)

        def epilogue(tile: tuple[Index, ...], consumer: Index, acc: jax.Array) -> None:
            whole = [(acc, lambda tile: tile)]
            terms = output.store(tile, consumer, whole, self.layout, FEATURE_AXIS)
            if stats:
                stats.store(_in_one_group(tile, 0), consumer, terms, self.layout, FEATURE_AXIS)

        pipeline(
            ring,
            [*x.windows, w],
            grid=self.grid,
            steps=self.config.steps(self.problem),
            begin=begin,
            step=step,
            finish=epilogue,
            consecutive=self.config.tiles_per_cta > 0,
        )

    def multiply_box(
        self, index: tuple[Index, ...], x_smem: Tile, w_smem: Tile, acc: jax.Array
    ) -> jax.Array:
        config, place, across = self.config, self.locate(*index), self.taps[-1]

        def add_tap_row(width: int, loop: Sequence[Index], acc: jax.Array) -> jax.Array:
            tap_row, channel = loop
            starts = [(tap_row, tap) for tap in range(width)]
            if self.problem.mirrored:
                starts = [(config.tap_rows - 1 - i, config.tap_columns - 1 - j) for i, j in starts]
            # A step of 0 gives every pixel's thread the same weights.
            taps = [
                w_smem.slice((0, *i, channel, 0), config.lanes, (0, 0, 0, 0, 1)) for i in starts
            ]
            return slide(
                acc,
                self.x.row(place, x_smem, tap_row, channel),
                [tap.read(self.layout) for tap in taps],
                axis=COLUMN_AXIS,
                stride=across.stride,
                dilation=across.dilation,
            )

        # The last step of an axis, or of a phase, may have fewer taps. A row of taps is unrolled,
        # so each width that can occur has its own loop, and all but one of them run zero times.
        planes, rows, columns = (
            minimum(phase.taps - block * size, size)
            for phase, block, size in zip(place.phases, place.taps, config.w_block[:3], strict=True)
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

    def locate(self, *index: Index) -> Place:
        image, plane, row, column, phase, feature, *taps, channel = index
        phases = list(map(Taps.phase, self.taps, unravel(phase, self.phase_counts)))
        return Place(image, (plane, row, column), feature, taps, channel, phases)

    def w_window(self, w: jax.Array) -> Window:
        *counts, channels, features = self.config.w_block
        spacings, mirrored = [taps.spacing for taps in self.taps], self.problem.mirrored

        def index_map(*index: Index) -> tuple[Index, ...]:
            place = self.locate(*index)
            axes = zip(place.phases, place.taps, counts, spacings, strict=True)
            starts = [
                phase.first + block * count * spacing for phase, block, count, spacing in axes
            ]
            if mirrored:  # the block then ends at its first tap, and may begin in front of `w`
                ends = zip(w.shape[:3], starts, strict=True)
                starts = [size - minimum(1 + start, size) for size, start in ends]
            return (*starts, place.channel, place.feature)

        elements = (
            pl.Element(count, (span(count, spacing) - 1 if mirrored else 0, 0))
            for count, spacing in zip(counts, spacings, strict=True)
        )
        spec = pl.BlockSpec((*elements, channels, features), index_map)
        return Window(align_channels(w), spec, step=(*spacings, 1, 1))

    def y_spec(self) -> pl.BlockSpec:
        images, *sizes, features = self.config.y_block

        def index_map(*index: Index) -> tuple[Index, ...]:
            image, *pixels, phase, feature = index
            first_outputs = unravel(phase, self.phase_counts)
            axes = zip(first_outputs, pixels, sizes, self.phase_counts, strict=True)
            return (image, *(first + tile * size * n for first, tile, size, n in axes), feature)

        return pl.BlockSpec((images, *map(pl.Element, sizes), features), index_map)


def _in_one_group[T](tile: Sequence[T], group: T) -> tuple[T, ...]:
    """This kernel's features run on across the groups, so for `Stats` there is one."""
    *pixels, feature = tile
    return (*pixels, group, feature)


def rewrite(spec: Spec) -> Rewrite:
    forward = as_forward(spec.problem)
    if not spec.problem.is_depthwise:  # those weights are only reversed, and read as they lie
        forward = forward.then(unmirror)
    return forward.then(note_alignment, 1, spec.epilogue)


def run(
    spec: Spec, config: Config, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    problem, body = spec.problem, _Body(spec.problem, config)
    x = Input(
        functools.partial(body.x.window, body.locate),
        inputs.lhs,
        spec.prologues[0].program,
        inputs.prologue_operands[0],
        masked=prologues.padded_axes(problem),
    )
    w = body.w_window(inputs.rhs)
    output = Output(
        jax.ShapeDtypeStruct(problem.y_shape, problem.out_dtype),
        body.y_spec(),
        spec.epilogue,
        inputs.operands,
        consumers=config.consumers,
        ragged=tiling.ragged_axes(problem, config.y_block),
        step=(1, *body.phase_counts, 1),
        order=SMEM_ORDER,
    )
    ring = Ring.for_windows([*x.windows, w], allocation.stages, readers=config.consumers)
    stats = Stats.of(spec.epilogue, _in_one_group(body.grid, 1), config.features, config.consumers)
    request = Launch((x, w, output, ring, stats), allocation.ctas, allocation.warpgroups)
    overwrite = inputs.first_attempt and nan_fallback.overwriting(
        inputs.first_attempt, problem.y_shape
    )
    results = iter(launch_with(body.run, request, KERNEL.name, interpret, overwrite=overwrite))
    y, *saved = output.take(results)
    if not stats:
        return Outputs(y, saved)
    return Outputs(y, saved, reduce_partials(next(results), spec.epilogue, problem.features))


KERNEL: Kernel[Config, Allocation] = Kernel(
    name="direct.fprop.sm90",
    revision=1,
    summary="it runs on a sliding window in registers",
    passes=FORWARD_AND_DX,
    signal_axis=2,  # the window slides along a signal
    config_type=Config,
    rewrite=rewrite,
    candidates=tiles.candidates,
    allocate=tiles.allocate,
    min_cycles=tiles.min_cycles,
    cycles=tiles.cycles,
    run=run,
    fuses_input_work=fuses_input_work,
)
