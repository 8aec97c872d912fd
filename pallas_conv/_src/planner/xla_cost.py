"""An estimate of XLA's time, by which "auto" leaves a layer to it."""

import math

from pallas_conv._src.blocks.shared import round_up
from pallas_conv._src.kernels import tiling
from pallas_conv._src.kernels.rates import Xla as Rate
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Axis, Problem

_CORE_MULTIPLY_ADDS_PER_CYCLE = 128  # of one multiprocessor, without its tensor cores
_TILE = 128
# The steps of bias, residual and ReLU, which XLA hands to cuDNN or cuBLAS with the convolution.
FUSED_BY_LIBRARIES = {"operand", "constant", "convert_element_type", "add", "max"}


def is_faster(problem: Problem, epilogue: Epilogue, our_cycles: float, cores: int) -> bool:
    """Whether XLA wins, or comes so close that it may."""
    if problem.dtype.itemsize == 1:  # XLA has no fast path for most of these
        return False
    if problem.computes == "dw" and _is_plainly_transposed(problem):
        return False  # XLA is never near on these, and can be fifty times slower
    return cycles(problem, epilogue, cores) < _margin(problem, epilogue) * our_cycles


def _margin(problem: Problem, epilogue: Epilogue) -> float:
    """Both estimates are rough, so the benefit of the doubt goes to the side that usually wins."""
    is_matrix, is_dw = _is_matrix_product(problem), problem.computes == "dw"
    if is_matrix and (problem.channels_first or not is_dw):
        return 1.05 if _finish(problem, epilogue) else 1.2  # on a bare one the kernels only tie
    if _is_thin(problem):
        return 0.8
    if problem.dtype.itemsize == 4:
        return 1.1
    return 0.8 if is_dw else 1


def cycles(problem: Problem, epilogue: Epilogue, cores: int) -> float:
    """Its libraries are near the limit on ordinary dense layers, and far off it on the others."""
    is_matrix, is_dw = _is_matrix_product(problem), problem.computes == "dw"
    products = problem.multiply_adds
    if problem.computes == "dx":  # a transposed layer's is a strided one, which meets no zeros
        products //= math.prod(axis.lhs_dilation for axis in problem.axes)
    if problem.exact_float32:  # cuDNN's transforms save it products in a wide 3×3 layer's dw
        is_3x3 = [(axis.taps, axis.stride) for axis in problem.axes] == [(3, 1)] * 2
        saves = is_dw and is_3x3 and min(problem.group_channels, problem.group_features) >= 256
        multiply = (Rate.exact_dw if saves else Rate.exact) / _CORE_MULTIPLY_ADDS_PER_CYCLE
    elif problem.group_channels == 1:
        multiply = Rate.depthwise / _CORE_MULTIPLY_ADDS_PER_CYCLE
    else:
        slacks = (Rate.matrix, Rate.matrix_dw) if is_matrix else (Rate.dense, Rate.dense_dw)
        multiply = slacks[is_dw] * problem.dtype.itemsize / 2 / tiling.MULTIPLY_ADDS_PER_CYCLE
        if not is_matrix:  # cuDNN's tiles are 64 channels deep
            multiply *= (round_up(problem.channels, 64) / problem.channels) ** Rate.ragged
        multiply *= _waste(problem, cores) ** (Rate.matrix_waves if is_matrix else Rate.waves)
        if problem.dtype.itemsize == 4:
            multiply *= Rate.float32_dw if is_dw else Rate.float32
    terms = 0 if is_dw else products / math.prod(problem.result_shape)
    finish = _finish(problem, epilogue)
    memory = tiling.memory_cycles(problem, Epilogue() if finish else epilogue)
    limit = tiling.smooth_max(
        multiply * products / cores * (1 if is_matrix else _handicap(problem)),
        memory * (Rate.matrix_traffic if is_matrix else _traffic(problem)),
        Rate.deep_step * terms / 64,
    )
    start = Rate.matrix_start if is_matrix else Rate.dw_start if is_dw else Rate.start
    return start + limit + finish + _copies(problem)


def _copies(problem: Problem) -> float:
    """The passes that bring arrays into the layout and the alignment that the libraries want."""

    def copy(shape: tuple[int, ...]) -> float:
        return tiling.pass_cycles(2 * math.prod(shape) * problem.dtype.itemsize)

    arrays = problem.x_shape, problem.y_shape
    alignment = 8 if _is_matrix_product(problem) else 16  # bytes
    unaligned = [shape for shape in arrays if shape[-1] * problem.dtype.itemsize % alignment]
    total = Rate.padding * sum(map(copy, unaligned)) * (not problem.is_depthwise)
    total += Rate.volume_copy * sum(map(copy, arrays)) * (len(problem.axes) == 3)
    return total + Rate.weight_copy * copy(problem.w_shape) * (not _is_matrix_product(problem))


def _waste(problem: Problem, cores: int) -> float:
    """The work of whole waves of 128×128 tiles, over that needed. A weight gradient is split."""
    *rows, columns = problem.result_shape
    tiles = round_up(math.prod(rows), _TILE) * round_up(columns, _TILE) // _TILE**2
    whole = tiles if problem.computes == "dw" else round_up(tiles, cores)
    return whole * _TILE**2 / math.prod(problem.result_shape)


def _is_matrix_product(problem: Problem) -> bool:
    """XLA gives such a layer to cuBLAS, or writes it in Triton."""
    is_pointwise = all(axis == Axis(axis.size) for axis in problem.axes)
    return is_pointwise and problem.groups == 1 and len(problem.axes) < 3


def _is_plainly_transposed(problem: Problem) -> bool:
    axes = problem.axes
    return any(axis.lhs_dilation > 1 for axis in axes) and all(axis.stride == 1 for axis in axes)


def _is_thin(problem: Problem) -> bool:
    return min(problem.channels, problem.features) < 32


def _traffic(problem: Problem) -> float:
    if problem.groups > 1:
        return Rate.grouped_traffic
    return Rate.thin_traffic if _is_thin(problem) else Rate.traffic


def _handicap(problem: Problem) -> float:
    kinds = (
        (Rate.dilated, any(axis.dilation > 1 for axis in problem.axes)),
        (
            Rate.transposed,
            problem.computes != "dx" and any(a.lhs_dilation > 1 for a in problem.axes),
        ),
        (Rate.strided_dx, problem.computes == "dx" and any(a.stride > 1 for a in problem.axes)),
        (Rate.thin, _is_thin(problem)),
        (Rate.grouped, 1 < problem.groups < problem.channels),
        (Rate.volume, len(problem.axes) == 3),
    )
    return math.prod(factor for factor, applies in kinds if applies)


def _finish(problem: Problem, epilogue: Epilogue) -> float:
    """Bias, residual and ReLU come free with a dense forward layer. The rest is more kernels."""
    operations = {step.operation for step in epilogue.steps} - {"convert_element_type"}
    is_free = problem.groups == 1 and problem.computes == "y" and operations <= FUSED_BY_LIBRARIES
    result = math.prod(problem.result_shape) * problem.out_dtype.itemsize
    passes = tiling.passes_for_stats(problem, epilogue)
    if operations and not is_free:
        passes.append((2 + tiling.tiles_read(epilogue)) * result)
    return Rate.finish * sum(map(tiling.pass_cycles, passes))
