"""Runs the implicit GEMM's forward pass and input gradient on `mma.sync`.

    for each work tile:                 # pixels × features of y
        for each stage:                 # a box of x with a halo, and the weights of its taps
            for each of those taps:
                acc += box[shifted by tap] @ w[tap]
        y = epilogue(acc)

`ldmatrix` takes an address for each pixel, so a tile may have any width and any halo.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.input import Input
from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, ceil_divide, minimum, nested, where
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.shared import Box, Tile, read_only
from pallas_conv._src.blocks.sinks import PIXELS_BY_FEATURES
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC
from pallas_conv._src.blocks.sm80.mma import accumulator, gemm, gemm_result
from pallas_conv._src.blocks.sm80.pipeline import Refill, Ring, TileIndex, refilling_pipeline
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.kernels import prologues, sinks
from pallas_conv._src.kernels.implicit_gemm import fprop_split_k, geometry, rewrites, sm80
from pallas_conv._src.kernels.implicit_gemm.fprop_arrays import Arrays, BoxIndex, Spatial, WorkTile
from pallas_conv._src.kernels.implicit_gemm.fprop_sm80 import cost, tiles
from pallas_conv._src.kernels.implicit_gemm.fprop_sm80.tiles import Config
from pallas_conv._src.kernels.kernel import FORWARD_AND_DX, ConvKernel, Inputs, Outputs
from pallas_conv._src.kernels.resources_sm80 import Allocation
from pallas_conv._src.kernels.rewrites.groups import by_group
from pallas_conv._src.kernels.taps import WeightBlocks
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec


class _Body(Arrays):
    """An index is a work tile's, and then a step's: (channels, *the box along each axis)."""

    config: Config

    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__(CP_ASYNC, problem, config, used_k=config.tile_k)
        self.grid, self.steps = tiles.grid(problem, config), tiles.steps(problem, config)
        axes = list(zip(self.taps, self.boxes.axes, strict=True))
        spacings = [taps.spacing * sharing.period for taps, sharing in axes]
        self.w_blocks = WeightBlocks(problem, [sharing.served for _, sharing in axes], spacings)

    def run(self, x: Input, w: Window, output: Output, ring: Ring) -> None:
        def begin(index: TileIndex, consumer: Index) -> jax.Array:
            output.prefetch([self.locate_tile(index)], consumer)  # the residual, and the like
            return accumulator(self.config.pixels, self.config.features)

        def multiply(
            index: TileIndex, stage: list[Tile], acc: jax.Array, refill: Refill | None
        ) -> jax.Array:
            (work, step), (*loaded, w_smem) = self.locate(index), stage
            x_smem = x.after_prologue((work, step), loaded)
            taps = self.taps_served(work, step)
            return self.multiply_box(taps, x_smem, read_only(w_smem), acc, refill)

        def epilogue(index: TileIndex, consumer: Index, acc: jax.Array) -> None:
            output.store([self.locate_tile(index)], consumer, gemm_result(acc))

        refilling_pipeline(
            ring,
            [*x.windows, w],
            grid=self.grid,
            steps=self.steps,
            begin=begin,
            step=multiply,
            finish=epilogue,
            consecutive=True,
            locate=self.locate,
        )

    def multiply_box(
        self, taps: Spatial, x_smem: Tile, w_smem: Tile, acc: jax.Array, refill: Refill | None
    ) -> jax.Array:
        def operands(index: Sequence[Index]) -> tuple[Matrix, Matrix]:
            tap = Spatial(*index)
            return self.x_matrix(x_smem, tap), self.w_matrix(w_smem, tap)

        if all(isinstance(count, int) for count in taps):  # unrolled, so that loads pass products
            return gemm(acc, list(map(operands, itertools.product(*map(range, taps)))), refill)
        if refill:
            refill.start()
        return nested(taps, lambda tap, acc: gemm(acc, [operands(tap)]), acc)

    def x_matrix(self, x_smem: Tile, tap: Spatial) -> Matrix:
        """Returns one tap's `pixels × tile_k`."""
        matrix = Matrix.of(x_smem).rows(self.first_pixel(tap), self.config.pixels, self.box_row)
        return dataclasses.replace(matrix, run=self.config.images * self.config.columns)

    def w_matrix(self, w_smem: Tile, tap: Spatial) -> Matrix:
        """Returns one tap's `tile_k × features`."""
        _, row, column = self.w_blocks.position(tap)
        *_, rows, _, _ = w_smem.shape
        matrix = Matrix.of(w_smem).rows((row * self.boxes.columns.served + column) * rows, rows)
        return matrix.T if geometry.features_lead(self.problem) else matrix

    def w_window(self, w: jax.Array, box: Box) -> Window:
        problem, blocks = self.problem, self.w_blocks
        w = by_group(w, problem.groups)  # (*taps, channel, group, feature)
        if geometry.features_lead(problem) and not problem.mirrored:
            w = w.swapaxes(-3, -1)

        def index_map(work: WorkTile, step: BoxIndex) -> tuple[Index, ...]:
            axes = zip(work.phases, step.first_tap, self.taps, strict=True)
            starts = blocks.starts(phase.first + tap * taps.spacing for phase, tap, taps in axes)
            if geometry.features_lead(problem):
                return (*starts, work.tile.feature, work.tile.group, step.k)
            return (*starts, step.k, work.tile.group, work.tile.feature)

        spec = pl.BlockSpec((*blocks.elements, *box.block[3:]), index_map)
        step = (*blocks.spacings, 1, 1, 1)
        return Window(CP_ASYNC, align_channels(w), spec, step=step, swizzle=box.swizzle)

    def locate_tile(self, index: TileIndex) -> WorkTile:
        *pixels, phase, group, feature = index
        return self.work_tile((*pixels, group, feature), phase, consumer=0)

    def locate(self, index: TileIndex) -> tuple[WorkTile, BoxIndex]:
        work, (k, *boxes) = self.locate_tile(index[: len(self.grid)]), index[len(self.grid) :]
        first_tap = Spatial(*map(geometry.Sharing.first_tap, self.boxes.axes, boxes))
        return work, BoxIndex(work.split * self.steps[0] + k, first_tap)

    def taps_served(self, work: WorkTile, step: BoxIndex) -> Spatial:
        """Counts a box's taps along each axis. With a stride or phases, some boxes serve fewer."""
        counts: list[Index] = []
        for axis, sharing in enumerate(self.boxes.axes):
            boxes, left = self.steps[1 + axis], work.phases[axis].taps - step.first_tap[axis]
            if set(self.taps[axis].counts) == {boxes * sharing.served}:
                counts.append(sharing.served)
            else:
                count = ceil_divide(where(left > 0, left, 0), sharing.period)
                counts.append(minimum(count, sharing.served))
        return Spatial(*counts)


def _launch(
    spec: Spec, config: Config, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    body, boxes = _Body(spec.problem, config), allocation.stages.boxes
    x = body.input(inputs.lhs, boxes[0], spec.prologues[0].program, inputs.prologue_operands[0])
    w = body.w_window(inputs.rhs, boxes[-1])
    output = body.output(spec, inputs.operands, consumers=1, arrangement=PIXELS_BY_FEATURES)
    resources = x, w, output, Ring(allocation.stages)
    request = Launch(resources, allocation.ctas, allocation.warpgroups, CP_ASYNC.capability)
    return sinks.outputs(spec, output, launch_with(body.run, request, KERNEL.name, interpret))


KERNEL: ConvKernel[Config, Allocation] = ConvKernel(
    name="implicit_gemm.fprop.sm80",
    summary="it runs on tensor cores",
    passes=FORWARD_AND_DX,
    signal_axis=1,
    why_not=sm80.why_not,
    rewrite=functools.partial(rewrites.for_fprop, group_tile=sm80.GROUP_TILE),
    candidates=tiles.candidates,
    allocate=tiles.allocate,
    min_cycles=cost.min_cycles,
    cycles=cost.cycles,
    run=functools.partial(fprop_split_k.run, _launch),
    fuses_input_work=prologues.are_fusable,
    takes_padding_mode=rewrites.keep_padding_mode,
    implied={"weights": geometry.Weights.STREAMED, "split_k": 1},
)
