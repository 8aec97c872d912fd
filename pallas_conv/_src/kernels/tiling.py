"""What every kernel's search for a tile shares: candidate sizes, and an H100's rates."""

import math
from collections.abc import Iterable, Sequence

from jax.experimental import pallas as pl

from pallas_conv._src.blocks.shared import round_up
from pallas_conv._src.kernels.rates import Shared as Rate
from pallas_conv._src.kernels.taps import taps_of
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

MEMORY_BYTES_PER_CYCLE = 1750  # of the whole GPU
MULTIPLY_ADDS_PER_CYCLE = 2048  # of one multiprocessor, in 16 bits
_FREE_STEPS = ("constant", "convert_element_type", "neg", "abs", "operand")
_SLOW_STEPS = ("logistic", "tanh", "exp", "erf", "erfc", "div", "log", "log1p", "expm1", "pow")
SCRATCH_BYTES = 64 * 2**20  # for a weight gradient's partial sums


def even_sizes(whole: int, limits: Iterable[int], multiple: int = 1) -> list[int]:
    """For each limit, the smallest tile that covers `whole` in as few tiles as the limit does."""
    counts = {pl.cdiv(whole, limit // multiple * multiple) for limit in limits if limit >= multiple}
    return sorted({round_up(pl.cdiv(whole, count), multiple) for count in counts})


def powers_of_two(limit: int) -> list[int]:
    return [2**i for i in range(limit.bit_length())]


def row_bytes(size: int) -> int:
    """The narrowest swizzle that holds a row of `size` bytes, or the widest."""
    return next((width for width in (32, 64) if size <= width), 128)


def memory_cycles(problem: Problem, epilogue: Epilogue) -> float:
    """The time to read every input and write every result once."""
    result = math.prod(problem.result_shape)
    first, second = map(math.prod, problem.input_shapes)
    touched = math.prod(min(1, axis.taps / axis.stride) for axis in problem.axes)
    touched *= (problem.pixel_pitch or problem.channels) / problem.channels
    traffic = (first * touched + second) * problem.dtype.itemsize
    traffic += sum(result * dtype.itemsize for dtype in (problem.out_dtype, *epilogue.saved_dtypes))
    traffic += sum(math.prod(each.shape) * each.dtype.itemsize for each in epilogue.operands)
    return max(traffic / 2, traffic - Rate.cached_bytes) / MEMORY_BYTES_PER_CYCLE


def pass_cycles(traffic: float) -> float:
    """The time of one more kernel, which XLA writes and which only moves bytes."""
    return Rate.pass_start + Rate.pass_traffic * traffic / MEMORY_BYTES_PER_CYCLE


def epilogue_instructions(epilogue: Epilogue) -> float:
    """Roughly, for each output."""
    steps = [*epilogue.steps, *(epilogue.stats.steps if epilogue.stats else ())]
    slow = sum(step.operation in _SLOW_STEPS for step in steps)
    plain = sum(step.operation not in _FREE_STEPS for step in steps) - slow + epilogue.stat_count
    return (
        Rate.store + Rate.step * plain + Rate.slow_step * slow + Rate.operand * tiles_read(epilogue)
    )


def tiles_read(epilogue: Epilogue) -> int:
    """The operands that are more than a value for each feature."""
    return sum(math.prod(operand.shape[1:-1]) > 1 for operand in epilogue.operands)


def divides(problem: Problem, block: Sequence[int]) -> bool:
    """Whether blocks of (image, plane, row, column) end where the output ends, as stats need."""
    phases = (1, *(taps_of(axis).phases for axis in problem.axes))
    return not any(n % (a * b) for n, a, b in zip(problem.y_shape, block, phases, strict=False))


def stats_cycles(problem: Problem, epilogue: Epilogue, block: Sequence[int]) -> float:
    """The time to write each tile's share of the stats, and to add them."""
    shares = epilogue.stat_count * math.prod(problem.y_shape) / math.prod(block[:4])
    return pass_cycles(2 * 4 * shares) if shares else 0


def passes_for_stats(problem: Problem, epilogue: Epilogue) -> list[float]:
    """The traffic of each kernel in which XLA would make the stats, from the stored result."""
    if not epilogue.stats:
        return []
    loads = (step for step in epilogue.stats.steps if step.operation == "operand")
    read = [epilogue.operands[int(step.detail)] for step in loads]
    traffic = math.prod(problem.result_shape) * problem.out_dtype.itemsize
    return [traffic + sum(math.prod(each.shape) * each.dtype.itemsize for each in read), 0]


def split_counts(tiles: int, steps: int, workers: int, partial_bytes: int) -> list[int]:
    """Ways to cut a sum of `steps` steps, so that its `tiles` fill a wave of workers, or a few."""
    most = min(steps, max(2, SCRATCH_BYTES // partial_bytes))
    wanted = {max(1, min(most, waves * workers // tiles)) for waves in (0, 1, 2, 3, 4, 6)}
    return sorted({pl.cdiv(steps, pl.cdiv(steps, splits)) for splits in wanted})


def smooth_max(*times: float) -> float:
    """The time of activities that overlap, but not perfectly."""
    return math.pow(sum(time**5 for time in times), 1 / 5)
