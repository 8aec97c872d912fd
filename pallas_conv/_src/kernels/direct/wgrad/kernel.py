"""The weight gradient by a sliding window: the direct kernel with the taps as its outputs.

A row of `dy` plays the weights, and so stride and dilation change places. Each thread keeps the
taps of two features for its own pixels, and those partials are added afterwards.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.input import Input
from pallas_conv._src.blocks.joins import window_on
from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, unravel
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.registers import zeros
from pallas_conv._src.blocks.shared import Tile
from pallas_conv._src.blocks.sinks import in_lanes
from pallas_conv._src.blocks.slide import slide
from pallas_conv._src.blocks.window import Window
from pallas_conv._src.kernels import prologues
from pallas_conv._src.kernels.direct.geometry import (
    COLUMN_AXIS,
    FEATURE_AXIS,
    SMEM_ORDER,
    Allocation,
)
from pallas_conv._src.kernels.direct.inputs import (
    CP_ASYNC_BLOCKS,
    TMA_BLOCKS,
    Blocks,
    InputRows,
    Place,
    fuses_input_work,
)
from pallas_conv._src.kernels.direct.wgrad import cost, tiles
from pallas_conv._src.kernels.direct.wgrad.tiles import Config
from pallas_conv._src.kernels.kernel import DW, AnyKernel, Inputs, Kernel, Outputs
from pallas_conv._src.kernels.rewrites.adjoint import without_lhs_dilation
from pallas_conv._src.kernels.rewrites.alignment import note_alignment
from pallas_conv._src.kernels.rewrites.rewrite import Rewrite
from pallas_conv._src.kernels.taps import Phase
from pallas_conv._src.spec.joined import Source
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import round_up

_NAME = "direct.wgrad."


def rewrite(spec: Spec) -> Rewrite:
    return without_lhs_dilation(spec.problem).then(note_alignment, 1)


def run(
    blocks: Blocks,
    spec: Spec,
    config: Config,
    allocation: Allocation,
    inputs: Inputs,
    *,
    interpret: bool,
) -> Outputs:
    problem, x = spec.problem, InputRows(blocks.copies, spec.problem, config)
    (planes, rows, columns), (images, *pixel_tiles, _) = problem.axes, config.tiles(problem)
    steps = config.split_steps(problem)
    padded_rows = round_up(rows.taps, config.tap_rows)

    def locate(split: Index, *index: Index) -> Place:
        *taps, channel, feature, step = index
        # The last split may run on past the last image, where there are only zeros.
        image, *pixels = unravel(split * steps + step, (images + steps, *pixel_tiles))
        return Place(
            image, pixels, feature, taps, channel, [Phase(0, a.taps, 0) for a in problem.axes]
        )

    def dy_index(*index: Index) -> tuple[Index, ...]:
        place = locate(*index)
        return (place.image, *place.pixels, place.feature)

    def begin(tile: tuple[Index, ...], consumer: Index) -> list[jax.Array]:
        return [zeros(config.tap_row_block, x.layout)] * config.tap_rows

    def multiply_box(
        index: tuple[Index, ...], x_smem: Tile, dy_smem: Tile, accs: list[jax.Array]
    ) -> list[jax.Array]:
        place = locate(*index)
        dy = x.read(dy_smem).astype(jnp.float32)
        weights = [dy[:, column : column + 1] for column in range(config.columns)]
        spacing = {"stride": columns.dilation, "dilation": columns.stride}
        return [
            slide(acc, x.row(place, x_smem, tap_row, 0), weights, axis=COLUMN_AXIS, **spacing)
            for tap_row, acc in enumerate(accs)
        ]

    def body(x_input: Input, dy_input: Input, output: Output, ring: Any) -> None:
        def step(
            index: tuple[Index, ...], stage: list[Tile], accs: list[jax.Array]
        ) -> list[jax.Array]:
            first_of_dy = len(x_input.windows)
            x_smem = x_input.after_prologue(index, stage[:first_of_dy])
            dy_smem = dy_input.after_prologue(index, stage[first_of_dy:])
            return multiply_box(index, x_smem, dy_smem, accs)

        def epilogue(tile: tuple[Index, ...], consumer: Index, accs: list[jax.Array]) -> None:
            split, plane, row_block, column_block, channel, feature = tile
            first = ((split * problem.group_channels + channel) * planes.taps + plane) * padded_rows
            for row, acc in enumerate(accs):
                index = (first + row_block * config.tap_rows + row, column_block, feature)
                output.store(index, consumer, acc)

        grid, windows = config.grid(problem), [*x_input.windows, *dy_input.windows]
        blocks.pipeline(
            ring, windows, grid=grid, steps=[steps], begin=begin, step=step, finish=epilogue
        )

    def dy_window(dy: Source) -> Window:
        return window_on(
            blocks.copies, dy, pl.BlockSpec(config.y_block, dy_index), order=SMEM_ORDER
        )

    windows = functools.partial(x.window, locate), dy_window
    runs_on = config.split_k * steps > config.pixel_tiles(problem)
    sources = prologues.wgrad_inputs(spec, windows, inputs, config.y_block, runs_on)
    # TMA has five axes, so the partials' first is split × channel × tap plane × tap row.
    leading = (config.split_k, problem.group_channels, planes.taps, padded_rows)
    trailing = (columns.taps, config.rows, config.images, problem.features)
    output = Output(
        blocks.copies,
        jax.ShapeDtypeStruct((math.prod(leading), *trailing), jnp.float32),
        pl.BlockSpec(
            config.tap_row_block, lambda row, column, feature: (row, column, 0, 0, feature)
        ),
        consumers=config.consumers,
        arrangement=in_lanes(x.layout, FEATURE_AXIS),
    )
    ring = blocks.ring(
        [each for source in sources for each in source.windows], allocation.stages, config.consumers
    )
    resources = *sources, output, ring
    request = Launch(resources, allocation.ctas, allocation.warpgroups, blocks.copies.capability)
    [partials] = output.results(launch_with(body, request, _NAME + blocks.name, interpret))

    split_axis, thread_axes = 0, (5, 6)
    dw = partials.reshape(*leading, *trailing).sum((split_axis, *thread_axes))
    dw = jnp.moveaxis(dw[:, :, : rows.taps], 0, -2)  # the channels go behind the taps
    return Outputs(dw.astype(problem.out_dtype))


def _kernel(blocks: Blocks, **choosing: Any) -> AnyKernel:
    """`choosing` has the fields that choose and cost a configuration."""
    return Kernel(
        name=_NAME + blocks.name,
        revision=1,
        summary="it runs on a sliding window in registers",
        passes=DW,
        signal_axis=2,
        rewrite=rewrite,
        run=functools.partial(run, blocks),
        fuses_input_work=fuses_input_work,
        **choosing,
    )


SM90 = _kernel(
    TMA_BLOCKS,
    config_type=Config,
    candidates=tiles.candidates,
    allocate=tiles.allocate,
    min_cycles=cost.min_cycles,
    cycles=cost.cycles,
)
SM80 = _kernel(
    CP_ASYNC_BLOCKS,
    config_type=tiles.Sm80Config,
    candidates=tiles.sm80_candidates,
    allocate=tiles.sm80_allocate,
    min_cycles=cost.sm80_min_cycles,
    cycles=cost.sm80_cycles,
    implied={"consumers": 1},
)
