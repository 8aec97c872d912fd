"""Estimates the cycles of the filter kernel."""

import math

from pallas_conv._src.blocks.sm80 import views
from pallas_conv._src.kernels import cost, sinks
from pallas_conv._src.kernels.direct.filters.cost import Work, window_inputs, work_cycles
from pallas_conv._src.kernels.direct.filters.fprop.tiles import boxes, grid, loaded_boxes
from pallas_conv._src.kernels.direct.filters.geometry import TileShape, axes_of
from pallas_conv._src.kernels.direct.filters.tiles import Allocation
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv


def min_cycles(spec: Spec, tile: TileShape) -> float:
    return work_cycles(spec, _work(spec, tile), resident=math.inf)


def cycles(spec: Spec, tile: TileShape, allocation: Allocation) -> float:
    work = _work(spec, tile, boxes(spec.problem, tile).x.conflicts)
    return work_cycles(spec, work, allocation.resident)


def _work(spec: Spec, tile: TileShape, conflicts: float = 1) -> Work:
    problem, features = spec.problem, spec.problem.group_features
    along, taps = axes_of(problem)[tile.axis], tile.unrolled(problem)
    terms = math.prod(problem.w_shape[:-1])
    inputs = window_inputs(tile.run, along.stride, taps, along.dilation)
    outputs = tile.y_box(problem)
    return Work(
        ctas=math.prod(grid(problem, tile)),
        outputs=outputs,
        loaded=loaded_boxes(problem, tile),
        steps=math.prod(tile.tap_grid(problem)),
        windows=terms / taps,
        multiply_adds=terms * tile.run * features,
        reads=terms / taps * (conflicts * inputs + cdiv(taps * features, 4)),
        stores=1 + len(spec.epilogue.saved) + cost.tiles_read(spec.epilogue),
        epilogue=views.moves(outputs) * sinks.instructions(spec, outputs),
    )
