"""What every kernel's search for a tile shares."""

from collections.abc import Iterable, Sequence

from pallas_conv._src.kernels.taps import taps_of
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.util.integers import cdiv, round_up

SCRATCH_BYTES = 64 * 2**20  # for a weight gradient's partial sums


def even_sizes(whole: int, limits: Iterable[int], multiple: int = 1) -> list[int]:
    """For each limit, the smallest tile that covers `whole` in as few tiles as the limit does."""
    counts = {cdiv(whole, limit // multiple * multiple) for limit in limits if limit >= multiple}
    return sorted({round_up(cdiv(whole, count), multiple) for count in counts})


def powers_of_two(limit: int) -> list[int]:
    return [2**i for i in range(limit.bit_length())]


def row_bytes(size: int) -> int:
    """The narrowest swizzle that holds a row of `size` bytes, or the widest."""
    return next((width for width in (32, 64) if size <= width), 128)


def divides(problem: Problem, block: Sequence[int]) -> bool:
    """Whether tiles of (image, plane, row, column) end where the output ends, as stats need."""
    phases = (1, *(taps.phases for taps in taps_of(problem)))
    return not any(n % (a * b) for n, a, b in zip(problem.y_shape, block, phases, strict=False))


def split_k_choices(tiles: int, steps: int, workers: int, partial_bytes: int) -> list[int]:
    """Ways to cut a sum of `steps` steps, so that its `tiles` fill a wave of workers, or a few."""
    most = min(steps, max(2, SCRATCH_BYTES // partial_bytes))
    wanted = {max(1, min(most, waves * workers // tiles)) for waves in (0, 1, 2, 3, 4, 6)}
    return sorted({cdiv(steps, cdiv(steps, splits)) for splits in wanted})
