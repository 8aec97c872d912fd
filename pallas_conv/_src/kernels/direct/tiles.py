"""The direct kernel's tiles: which fit, and how long each would take."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import BUFFER_BYTES
from pallas_conv._src.blocks.registers import LANES
from pallas_conv._src.blocks.shared import Box, round_up
from pallas_conv._src.blocks.sm90 import output as outputs
from pallas_conv._src.blocks.sm90 import tma
from pallas_conv._src.blocks.sm90.ring import MAX_BARRIERS
from pallas_conv._src.blocks.sm90.window import channel_multiple
from pallas_conv._src.kernels import tiling
from pallas_conv._src.kernels.rates import Direct as Rate
from pallas_conv._src.kernels.taps import taps_of
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem, span

# Arrays are (image, plane, row, column, channel). Tiles are (plane, column, row, image, channel),
# which puts what the threads of a warp read side by side, in different banks.
ORDER = (1, 3, 2, 0, 4)
COLUMN_AXIS, FEATURE_AXIS = 1, 4
_MAX_TAP_COLUMNS = 32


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
    turns: int = 0  # the tiles of one block; with none, one block stays on each multiprocessor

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


def configs(problem: Problem, epilogue: Epilogue, cores: int) -> Iterator[Config]:
    # A step's channels divide a group's: past its end lie the next group's, which may hold a NaN.
    divisors = [n for n in range(1, 33) if problem.group_channels % n == 0]
    for config in shapes(problem, dict.fromkeys((1, divisors[-1])), consumers=(1, 2, 3)):
        if epilogue.stats and not tiling.divides(problem, config.output_block[:4]):
            continue
        stage = [config.input_box(problem), Box(config.weight_block, (), problem.dtype, None)]
        staging = _staging_bytes(problem, epilogue, config)
        for fitted in with_slots(config, stage, BUFFER_BYTES - staging):
            if config.consumers > 1:
                yield fitted
            else:
                # Blocks that stay drift apart, which slows memory. Small ones come and go in order.
                for turns in (2, 3)[: fitted.slots - 1]:
                    yield dataclasses.replace(config, slots=turns, turns=turns)
                if 3 < (turns := _sharing_lines(problem, config)) <= 16 and fitted.slots > 2:
                    yield dataclasses.replace(config, slots=3, turns=turns)


def _sharing_lines(problem: Problem, config: Config) -> int:
    """The consecutive tiles whose outputs interleave in memory: all the phases of one row."""
    phases = taps_of(problem.axes[-1]).phases
    return phases * config.tiles(problem)[-1] if phases > 1 else 0


def shapes(
    problem: Problem, group_channels: Iterable[int], consumers: Iterable[int]
) -> Iterator[Config]:
    """Every tile worth a thought, whether or not it fits."""
    _, rows, columns = map(taps_of, problem.axes)
    aligned = channel_multiple(problem.dtype, problem.out_dtype)
    narrowest = max(8, aligned, 16 * (problem.features > 16))
    lanes = []
    for features in tiling.powers_of_two(LANES):
        if narrowest <= features < 2 * max(problem.features, narrowest):
            pixels = LANES // features
            ways = [(images, pixels // images) for images in tiling.powers_of_two(pixels)]
            ways.sort(
                key=lambda way: pl.cdiv(problem.batch, way[0]) * pl.cdiv(rows.outputs, way[1])
            )
            lanes += [(*way, features) for way in ways[:2]]
    widths = tiling.even_sizes(columns.outputs, (8, 16, 24, 32))
    tap_rows = tiling.even_sizes(rows.most, (4, 8))
    tap_columns = tiling.even_sizes(columns.most, (8, _MAX_TAP_COLUMNS))
    for lane, *rest in itertools.product(
        lanes, widths, tap_rows, tap_columns, group_channels, consumers
    ):
        yield Config(*lane, *rest)
    # One tap of one column at a time fits whatever the strides and dilations.
    for (lane, channels), width in itertools.product(
        itertools.product(lanes, group_channels), (1, 4)
    ):
        yield Config(*lane, width, 1, min(width, columns.most), channels, 2)
    yield Config(LANES // narrowest, 1, narrowest, 1, 1, 1, 1, 2)


def with_slots[C: Config](config: C, stage: Sequence[Box], room: int) -> Iterator[C]:
    """The config with the deepest ring of such stages that fits in `room` bytes, if one does."""
    if max(max(box.block) for box in stage) <= tma.MAX_EXTENT:
        slots = room // sum(box.buffer_bytes(1) for box in stage)
        if (slots := min(slots, MAX_BARRIERS // config.consumers)) >= 2:
            yield dataclasses.replace(config, slots=slots)


def _staging_bytes(problem: Problem, epilogue: Epilogue, config: Config) -> int:
    block = config.output_block
    return outputs.shared_bytes(block, problem.out_dtype, epilogue, config.consumers, False)


def cycles(problem: Problem, epilogue: Epilogue, config: Config, cores: int) -> float:
    box, steps = config.input_box(problem), math.prod(config.steps(problem))
    products = config.columns * config.tap_columns
    reads = min(box.block[3], products) * (2 if problem.is_depthwise else Rate.gather)
    row = 2 * products + reads + Rate.weight * config.tap_columns + Rate.tap_row
    work = steps * config.tap_rows * config.group_channels * row
    finish = Rate.finish + Rate.instruction * config.columns * tiling.epilogue_instructions(
        epilogue
    )
    finish += Rate.total * epilogue.stat_count
    tiles_read = tiling.tiles_read(epilogue)
    stored = box_cycles(Box(config.output_block, ORDER, problem.out_dtype, None))
    copy = steps * box_cycles(box) + (1 + len(epilogue.saved) + tiles_read) * stored

    blocks = _resident_blocks(problem, epilogue, config)
    consumers = blocks * config.consumers
    waits = [steps * step_cycles(consumers, blocks * config.slots, (work + finish) / steps), copy]
    if config.turns:  # a block starts and ends with nothing to do
        waits.append((Rate.block / config.turns + copy + work + finish) / blocks)
    if tiles_read:  # a consumer asks for them only one tile ahead
        waits.append((Rate.operand_latency + finish) / consumers)
    tiles = math.prod(config.tiles(problem)) * math.prod(taps_of(a).phases for a in problem.axes)
    turns = pl.cdiv(tiles, cores) + Rate.tail * blocks * (config.turns or config.consumers)

    memory = tiling.memory_cycles(problem, epilogue)
    drift = Rate.turn_drift * config.turns or Rate.drift * min(1, memory / 75_000)
    apart = Rate.phase_traffic * _line_cuts(problem, config)
    memory *= Rate.traffic + drift + Rate.narrow_traffic / config.columns + apart
    regrouping = 3 * memory * (config.steps(problem)[-1] > 1)
    around = regrouping + tiling.stats_cycles(problem, epilogue, config.output_block)
    return tiling.smooth_max(turns * tiling.smooth_max(*waits), memory) + around + Rate.start


def _line_cuts(problem: Problem, config: Config) -> int:
    """How often, at worst, a cache line of the output is cut between the phases' blocks."""
    if config.turns >= _sharing_lines(problem, config):
        return 0
    piece = math.gcd(problem.features, config.features) * problem.out_dtype.itemsize
    return 128 // math.gcd(128, piece) - 1


def _resident_blocks(problem: Problem, epilogue: Epilogue, config: Config) -> int:
    """How many fit on a multiprocessor at one time, by their shared memory and their registers."""
    if not config.turns:
        return 1
    size = config.input_box(problem).buffer_bytes(config.slots) + 4096
    size += _staging_bytes(problem, epilogue, config)
    registers = 2 * (config.columns * (1 + bool(epilogue.stats)) + config.tap_columns) + 24
    return max(1, min(BUFFER_BYTES // size, 256 // registers))


def box_cycles(box: Box) -> float:
    return box.rows * (Rate.row + Rate.row_byte * box.block[-1] * box.dtype.itemsize)


def step_cycles(consumers: int, slots: int, instructions: float) -> float:
    """One scheduler issues a step's `instructions`; few consumers or slots leave it waiting."""
    working = min(consumers, slots)
    issue = instructions * (Rate.issue + Rate.lone_issue / working)
    return tiling.smooth_max(issue, (Rate.held * working * issue + Rate.latency) / slots, 150)
