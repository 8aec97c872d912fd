"""The filter kernels' tiles, and how long each would take."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.sm80 import views
from pallas_conv._src.blocks.sm80.threads import THREADS, WARP
from pallas_conv._src.blocks.sm80.views import Shape
from pallas_conv._src.kernels import cost, kernel, tiling
from pallas_conv._src.kernels.direct.filters import arrays, banks, fprop, geometry, wgrad
from pallas_conv._src.kernels.direct.filters.geometry import COLUMN_AXIS, TileShape, axes_of
from pallas_conv._src.kernels.kernel import DW, FORWARD_AND_DX, Kernel
from pallas_conv._src.kernels.resources_sm80 import resident_ctas
from pallas_conv._src.kernels.rewrites.adjoint import as_forward
from pallas_conv._src.kernels.rewrites.rewrite import unit_axes_first
from pallas_conv._src.spec.problem import MAX_ELEMENTS, Problem, span
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv

_RUNS = (4, 8, 16, 32)
_ODD_RUNS = (3, 7, 15, 23)  # threads that lie so far apart along a row read different banks
_SHORT_RUN = 16  # outputs of a thread. With more, a filter is measured to get less of the bandwidth
_MAX_SUMS = 48  # of a thread
_MAX_LOADS = 96  # of a thread in one step, each of which takes a register
_SUMMARY = "it runs on a sliding window in registers, with the threads along the row"


@dataclasses.dataclass(frozen=True)
class Allocation(kernel.Allocation):
    resident: int  # CTAs that a multiprocessor holds at one time


class _Work(NamedTuple):
    """That of one thread in one CTA."""

    ctas: int
    outputs: Shape
    loaded: Sequence[Shape]  # the boxes of each step
    steps: float
    windows: float
    multiply_adds: float
    reads: float  # from shared memory, with their conflicts
    stores: int = 0  # the epilogue's arrays
    epilogue: float = 0  # instructions


def _windows(problem: Problem) -> Iterator[tuple[int, int]]:
    """Each axis that is worth sliding along, with each length of a run."""
    axes = axes_of(problem)
    most = max(axis.taps for axis in axes)
    chosen = {i for i in (1, 2) if axes[i].taps == most > 1}
    if not chosen or axes[2].outputs >= _RUNS[0]:
        chosen.add(2)
    if axes[COLUMN_AXIS].taps > axes[2].taps or axes[2].outputs < _RUNS[2]:
        chosen.add(COLUMN_AXIS)
    longest = _MAX_SUMS // problem.group_features
    for i in sorted(chosen):
        if i == COLUMN_AXIS:
            runs = sorted({min(n, axes[i].outputs) for n in _ODD_RUNS if n <= longest})
        else:
            runs = tiling.even_sizes(axes[i].outputs, [n for n in _RUNS if n <= longest])
        yield from ((i, run) for run in runs)


def _blocks(sizes: Sequence[int], most: int, widths: Sequence[int]) -> list[Shape]:
    """Blocks of up to `most` of these (images, planes, rows, columns), with such widths."""
    images, planes, rows, columns = sizes
    found = set()
    for width in tiling.even_sizes(columns, [min(most, max(1, n)) for n in widths]):
        left = most // width
        for height in tiling.even_sizes(rows, [left, *([cdiv(left, 2), 1] if planes > 1 else [])]):
            [depth] = tiling.even_sizes(planes, [left // height])
            [count] = tiling.even_sizes(images, [left // height // depth])
            found.add((count, depth, height, width))
    return sorted(found)


def _tap_blocks(problem: Problem) -> Iterator[Shape]:
    """The whole filter, and then ever smaller parts of it, by halving the longest side."""
    taps = [axis.taps for axis in problem.axes]
    yield tuple(taps)
    while max(taps) > 1:
        spans = [span(n, axis.dilation) for n, axis in zip(taps, problem.axes, strict=True)]
        longest = spans.index(max(spans))
        taps[longest] = cdiv(taps[longest], 2)
        yield tuple(taps)


def _runs_in(problem: Problem, axis: int, run: int) -> list[int]:
    sizes = list(problem.y_shape[:-1])
    sizes[axis] = cdiv(sizes[axis], run)
    return sizes


def _tile(runs: Shape, axis: int, run: int, taps: Shape) -> TileShape:
    images, planes, rows, columns = (n * run if i == axis else n for i, n in enumerate(runs))
    return TileShape(images, planes, rows, columns, axis, run, *taps)


def _fprop_candidates(spec: Spec) -> Iterator[TileShape]:
    problem, threads = spec.problem, THREADS // geometry.groups_together(spec.problem)
    for axis, run in _windows(problem):
        widths = [threads // n for n in (1, 2, 4, 8, 16)]
        for runs in _blocks(_runs_in(problem, axis, run), threads, widths):
            tiles = (_tile(runs, axis, run, taps) for taps in _tap_blocks(problem))
            fitting = (each for each in tiles if _can_load(_fprop_loaded(problem, each)))
            yield from itertools.islice(fitting, 1)


def _fprop_loaded(problem: Problem, tile: TileShape) -> list[Shape]:
    return [tile.x_box(problem, tile.taps), fprop.w_box(problem, tile)]


def _allocate_fprop(spec: Spec, tile: TileShape) -> Allocation | None:
    problem, box = spec.problem, fprop.boxes(spec.problem, tile)
    if not _offsets_fit(problem, box.x.shape, box.y.shape):
        return None
    sums = tile.run * problem.group_features
    buffers = banks.storage(box.x, box.y), banks.storage(box.w)
    return _allocate(spec, _fprop_work(spec, tile), buffers, sums)


def _fprop_work(spec: Spec, tile: TileShape, conflicts: float = 1) -> _Work:
    problem, features = spec.problem, spec.problem.group_features
    along, taps = axes_of(problem)[tile.axis], tile.unrolled(problem)
    terms = math.prod(problem.w_shape[:-1])
    inputs = _window_inputs(tile.run, along.stride, taps, along.dilation)
    outputs = tile.y_box(problem)
    return _Work(
        ctas=math.prod(fprop.grid(problem, tile)),
        outputs=outputs,
        loaded=_fprop_loaded(problem, tile),
        steps=math.prod(tile.tap_grid(problem)),
        windows=terms / taps,
        multiply_adds=terms * tile.run * features,
        reads=terms / taps * (conflicts * inputs + cdiv(taps * features, 4)),
        stores=1 + len(spec.epilogue.saved) + cost.tiles_read(spec.epilogue),
        epilogue=views.moves(outputs) * cost.epilogue_instructions(spec, tile.images, False),
    )


def _fprop_min_cycles(spec: Spec, tile: TileShape) -> float:
    return _cycles(spec, _fprop_work(spec, tile), resident=math.inf)


def _fprop_cycles(spec: Spec, tile: TileShape, allocation: Allocation) -> float:
    work = _fprop_work(spec, tile, fprop.boxes(spec.problem, tile).x.conflicts)
    return _cycles(spec, work, allocation.resident)


def _wgrad_candidates(spec: Spec) -> Iterator[wgrad.Config]:
    problem = spec.problem
    for axis, run in _windows(problem):
        fitting = (list(_wgrad_tiles(problem, axis, run, taps)) for taps in _tap_blocks(problem))
        for config in itertools.chain(*itertools.islice(filter(None, fitting), 2)):
            tiles, steps = math.prod(config.ctas(problem)), math.prod(config.grid(problem))
            size = 4 * math.prod(config.partials(problem))
            for split_k in tiling.split_k_choices(tiles, steps, 2 * spec.device.cores, size)[-4:]:
                yield dataclasses.replace(config, split_k=split_k)


def _wgrad_tiles(problem: Problem, axis: int, run: int, taps: Shape) -> Iterator[wgrad.Config]:
    """Those that fit, with as many lanes as these taps leave threads for."""
    one_run = wgrad.Config(*_tile((1,) * 4, axis, run, taps).fields, lanes=1)
    *outer, columns = _runs_in(problem, axis, run)
    spare = THREADS // math.prod(one_run.threads(problem))
    # Windows along one row would meet in the same banks, so each needs a warp of its own.
    if spare < (WARP if axis == COLUMN_AXIS and one_run.windows(problem)[axis] > 1 else 1):
        return
    [lanes] = tiling.even_sizes(columns, [spare])
    for outputs in (1024, 2048, 4096):
        most = max(1, outputs // (math.prod(one_run.y_box(problem)) * lanes))
        widths = [most, *(n // lanes for n in (WARP, 2 * WARP))]
        for *block, width in _blocks([*outer, cdiv(columns, lanes)], most, widths):
            tile = _tile((*block, width * lanes), axis, run, taps)
            config = wgrad.Config(*tile.fields, lanes)
            if _can_load(_wgrad_loaded(problem, config)):
                yield config


def _wgrad_loaded(problem: Problem, config: wgrad.Config) -> list[Shape]:
    return [wgrad.x_box(problem, config), config.y_box(problem)]


def _allocate_wgrad(spec: Spec, config: wgrad.Config) -> Allocation | None:
    problem, box = spec.problem, wgrad.boxes(spec.problem, config)
    if not _offsets_fit(problem, box.x.shape, box.dy.shape):
        return None
    if math.prod(config.partials(problem)) > MAX_ELEMENTS:
        return None
    sums = config.unrolled(problem) * problem.group_features
    buffers = banks.storage(box.x), banks.storage(box.dy)
    return _allocate(spec, _wgrad_work(spec, config), buffers, sums)


def _wgrad_work(spec: Spec, config: wgrad.Config, conflicts: Sequence[float] = (1, 1)) -> _Work:
    problem, features = spec.problem, spec.problem.group_features
    along, taps = axes_of(problem)[config.axis], config.unrolled(problem)
    steps = cdiv(math.prod(config.grid(problem)), config.split_k)
    windows = steps * math.prod(config.loops())
    inputs = _window_inputs(config.run, along.stride, taps, along.dilation), config.run * features
    return _Work(
        ctas=math.prod(config.ctas(problem)),
        outputs=config.y_box(problem),
        loaded=_wgrad_loaded(problem, config),
        steps=steps,
        windows=windows,
        multiply_adds=windows * taps * config.run * features,
        reads=windows * sum(map(math.prod, zip(inputs, conflicts, strict=True))),
    )


def _wgrad_min_cycles(spec: Spec, config: wgrad.Config) -> float:
    return _cycles(spec, _wgrad_work(spec, config), math.inf) + _partials_cycles(spec, config)


def _wgrad_cycles(spec: Spec, config: wgrad.Config, allocation: Allocation) -> float:
    conflicts = [box.conflicts for box in wgrad.boxes(spec.problem, config)]
    total = _cycles(spec, _wgrad_work(spec, config, conflicts), allocation.resident)
    return total + _partials_cycles(spec, config)


def _partials_cycles(spec: Spec, config: wgrad.Config) -> float:
    """One pass adds the splits, and another the lanes."""
    size = 4 * math.prod(config.partials(spec.problem))
    return cost.pass_cycles(spec, size) + cost.pass_cycles(spec, 0)


def _can_load(boxes: Sequence[Shape]) -> bool:
    is_small = sum(map(math.prod, boxes)) <= _MAX_LOADS * THREADS  # which is quicker to tell
    return is_small and sum(map(views.moves, boxes)) <= _MAX_LOADS


def _window_inputs(run: int, stride: int, taps: int, dilation: int) -> int:
    reach = (span(run, stride) + span(taps, dilation) - 2) // math.gcd(stride, dilation) + 1
    return min(run * taps, reach)


def _offsets_fit(problem: Problem, x_box: Shape, y_box: Shape) -> bool:
    """Whether each box's elements, padding included, lie within an int32 of each other."""
    return all(
        views.offset([n - 1 for n in box], arrays.strides_of(problem, array)) <= MAX_ELEMENTS
        for box, array in ((x_box, problem.x_shape), (y_box, problem.y_shape))
    )


def _allocate(spec: Spec, work: _Work, buffers: Sequence[Box], sums: int) -> Allocation | None:
    """A thread holds its sums and a window's inputs, or its loads and any earlier steps' sums."""
    loading = sum(map(views.moves, work.loaded)) + (sums + 8 if work.steps > 1 else 0)
    registers = 24 + max(sums + 16, loading)
    resident = resident_ctas(spec, sum(box.buffer_bytes(1) for box in buffers), registers)
    return Allocation(work.ctas, 1, resident) if resident else None


def _cycles(spec: Spec, work: _Work, resident: float) -> float:
    """The busiest of a multiprocessor's units sets its pace, unless too few CTAs hide the waits."""
    problem, rate = spec.problem, spec.rates.filters
    moved = [(box, work.steps) for box in work.loaded] + [(work.outputs, work.stores)]
    moves = sum(times * views.moves(box) for box, times in moved)
    rows = sum(times * math.prod(box[:-2]) for box, times in moved)
    size = sum(times * math.prod(box) for box, times in moved) * problem.dtype.itemsize

    instructions = work.multiply_adds + work.reads + work.epilogue + rate.move * moves
    issue = rate.issue * (instructions + rate.window * work.windows + rate.step * work.steps)
    shared = rate.shared * THREADS / WARP * (work.reads + rate.move_accesses * moves)
    cache = rate.byte * size + rate.row * rows
    alone = issue + shared + rate.latency * (1 + work.steps)

    ctas = cdiv(work.ctas, spec.device.cores)
    waves = max(1, ctas / resident)
    if work.steps > 1:  # long CTAs end together, and leave a last wave to run alone
        waves = math.ceil(waves)
    busy = cost.smooth_max(ctas * issue, ctas * shared, ctas * cache, waves * alone)
    traffic, (*_, columns, features) = rate.traffic, work.outputs
    if work.stores:
        traffic += rate.long_run * max(0, views.moves(work.outputs) - _SHORT_RUN)
    if columns < problem.axes[-1].outputs:
        traffic += rate.short_run / (columns * features * problem.dtype.itemsize)
    return rate.start + cost.smooth_max(busy, traffic * cost.memory_cycles(spec))


FPROP: Kernel[TileShape, Allocation] = Kernel(
    name=fprop.NAME,
    revision=1,
    summary=_SUMMARY,
    passes=FORWARD_AND_DX,
    signal_axis=2,
    config_type=TileShape,
    why_not=geometry.why_not,
    rewrite=lambda spec: unit_axes_first(spec.problem).then(as_forward),
    candidates=_fprop_candidates,
    allocate=_allocate_fprop,
    min_cycles=_fprop_min_cycles,
    cycles=_fprop_cycles,
    run=fprop.run,
    reads_channels_first=True,
    takes_padding_modes=True,
)

WGRAD: Kernel[wgrad.Config, Allocation] = Kernel(
    name=wgrad.NAME,
    revision=1,
    summary=_SUMMARY,
    passes=DW,
    signal_axis=2,
    config_type=wgrad.Config,
    why_not=geometry.why_not,
    rewrite=lambda spec: unit_axes_first(spec.problem),
    candidates=lambda spec: dict.fromkeys(_wgrad_candidates(spec)),
    allocate=_allocate_wgrad,
    min_cycles=_wgrad_min_cycles,
    cycles=_wgrad_cycles,
    run=wgrad.run,
    reads_channels_first=True,
    takes_padding_modes=True,
)
