"""Lists the tiles that Hopper's weight gradient can take, and what each needs of the GPU."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pallas_conv._src.blocks.input import in_place, input_boxes
from pallas_conv._src.blocks.registers import ADDRESS_REGISTERS
from pallas_conv._src.blocks.shared import Box, Stages, buffer_room
from pallas_conv._src.blocks.sm90 import roles, tma, wgmma
from pallas_conv._src.blocks.sm90.accumulators import Accumulator, PromotedAccumulator
from pallas_conv._src.kernels import kernel, prologues, tiling
from pallas_conv._src.kernels.implicit_gemm import wgrad_geometry as geometry
from pallas_conv._src.kernels.implicit_gemm.geometry import SMEM_ORDER
from pallas_conv._src.kernels.implicit_gemm.wgrad_geometry import WIDE, Config
from pallas_conv._src.spec.dtypes import BFLOAT16, FLOAT32
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec

_MAX_LOADED_STAGES, _TRANSFORMED_STAGES = 8, 2


@dataclasses.dataclass(frozen=True)
class Allocation(kernel.Allocation):
    loaded: Stages  # of `x` and then of `dy`, each with its prologue's operands
    x: Box
    dy: Box
    transformed: Stages | None  # of each part of `x`, then each part of `dy`


def accumulator_type(problem: Problem) -> type[Accumulator]:
    return PromotedAccumulator if problem.exact_float32 else Accumulator


def parts(problem: Problem) -> int:
    """Counts the bfloat16 parts of a number. More than one need a transform stage."""
    return problem.traits.parts + problem.exact_float32


def helpers(spec: Spec) -> roles.Helpers:
    if parts(spec.problem) > 1:
        return roles.PRODUCER_AND_TRANSFORM
    if any(prologue.program.steps for prologue in spec.prologues):
        return roles.PRODUCER_THAT_TRANSFORMS
    return roles.PRODUCER


def candidates(spec: Spec) -> Iterator[Config]:
    problem, size = spec.problem, geometry.partial_bytes(spec.problem)
    shapes = geometry.pixel_shapes(problem)
    for tile, stacked_rows in _tiles(spec):
        one_pixel = Config(*tile, images=1, rows=1, columns=1, stacked_rows=stacked_rows)
        count, features = math.prod(one_pixel.grid(problem)), one_pixel.dy_block[-1]
        for shape, steps in shapes:
            if tiling.takes_fusions(spec, shape[0], one_pixel.channels, features):
                for split_k in tiling.split_k_choices(count, steps, spec.device.sms, size):
                    yield Config(*tile, *shape, split_k, stacked_rows)


def _tiles(spec: Spec) -> Iterator[tuple[tuple[int, int, int, int, int], int]]:
    problem, rows = spec.problem, spec.problem.axes[1]
    for (stacked_rows, tap_columns, channels), features, blocks, tap_rows in itertools.product(
        dict.fromkeys(_instruction_widths(spec)), (64, 128), (1, 2, 3), (1, 2, 3, 4)
    ):
        consumers, registers = blocks * tap_rows, stacked_rows * tap_columns * channels // 2
        wasted = features * blocks - problem.group_features >= wgmma.M
        wasted |= stacked_rows * (tap_rows - 1) >= rows.taps
        if consumers > 4 or wasted:
            continue
        held = registers * features // wgmma.M * accumulator_type(problem).tiles
        fits = held + ADDRESS_REGISTERS <= roles.consumer_registers(consumers, helpers(spec))
        if fits and registers + wgmma.OTHER_REGISTERS <= roles.launch_registers(
            consumers, helpers(spec)
        ):
            yield (features, blocks, tap_rows, tap_columns, channels), stacked_rows


def _instruction_widths(spec: Spec) -> Iterator[tuple[int, int, int]]:
    """Lists the rows of taps, columns of taps and channels that one instruction may take."""
    problem, between_seams = spec.problem, prologues.seam_spacing(spec.prologues[0])
    _, rows, columns = problem.axes
    narrow = max(16, math.gcd(tiling.row_bytes(problem.group_channels * 2) // 2, between_seams))
    yield 1, 1, narrow
    if narrow == WIDE:
        sizes = tiling.even_sizes(problem.group_channels, (128, 192, 256), WIDE)
        yield from ((1, 1, n) for n in sizes)
    if columns.stride == 1:
        yield from (
            (1, n, narrow) for n in tiling.even_sizes(columns.taps, [wgmma.MAX_N // narrow, 3])
        )
    if narrow < WIDE and (columns.stride > 1 or columns.taps == 1):
        yield from (
            (n, 1, narrow) for n in tiling.even_sizes(rows.taps, [wgmma.MAX_N // narrow, 4])
        )


def stages_in_use(spec: Spec) -> int:
    """Counts the ring's stages that no load is on its way to."""
    return 2 if helpers(spec) == roles.PRODUCER_THAT_TRANSFORMS else 1


def allocate(spec: Spec, config: Config) -> Allocation | None:
    problem, count = spec.problem, parts(spec.problem)
    dtype = problem.dtype if count == 1 else BFLOAT16
    x = Box(config.x_block(problem), SMEM_ORDER, dtype, 2 * min(config.channels, WIDE))
    dy = Box(config.dy_block, SMEM_ORDER, dtype, 2 * WIDE)
    staging = Box(config.subtile_block, (), FLOAT32, 128)
    room = buffer_room(spec.architecture) - staging.buffer_bytes(config.consumers)
    x_program, dy_program = (prologue.program for prologue in spec.prologues)
    transformed = None
    if count > 1:
        transformed = Stages((x,) * count + (dy,) * count, _TRANSFORMED_STAGES)
        room -= transformed.bytes
        x, dy = (Box(box.block, SMEM_ORDER, FLOAT32, None) for box in (x, dy))
    else:
        x, dy = in_place(x, x_program), in_place(dy, dy_program)
    boxes = input_boxes(x, x_program) + input_boxes(dy, dy_program)
    loaded = Stages.filling(room, boxes, _MAX_LOADED_STAGES)
    if loaded.count <= stages_in_use(spec) or max(*x.block[:-1], dy.part_width) > tma.MAX_EXTENT:
        return None
    return Allocation(
        ctas=min(spec.device.sms, math.prod(config.grid(problem))),
        warpgroups=roles.warpgroups(config.consumers, helpers(spec)),
        loaded=loaded,
        x=x,
        dy=dy,
        transformed=transformed,
    )
