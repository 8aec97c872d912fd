"""Shares the copy of a box among a CTA's threads, 16 bytes at a time.

The threads cover a block of the box, and then move over it together. So a thread divides only to
find its first piece. Each later one lies at an offset that is known when the kernel is compiled.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from pallas_conv._src.blocks.registers import THREADS
from pallas_conv._src.blocks.shared import Box
from pallas_conv._src.blocks.threads import swizzled
from pallas_conv._src.spec.problem import MAX_ELEMENTS, channel_multiple
from pallas_conv._src.util.integers import cdiv


class Share(NamedTuple):
    """A share is one of `total` nearly equal parts of a copy. Some may be empty."""

    number: int
    total: int

    def of[T](self, items: Sequence[T]) -> Sequence[T]:
        first, end = (cdiv(len(items) * n, self.total) for n in (self.number, self.number + 1))
        return items[first:end]


WHOLE = Share(0, 1)


class Piece(NamedTuple):
    offset: int  # in the array, in elements from the thread's first piece
    address: Any  # in shared memory
    in_array: Any


class Group(NamedTuple):
    """These pieces lie in the box for the same threads, so that one branch serves them all."""

    in_box: Any
    pieces: list[Piece]


@dataclasses.dataclass(frozen=True)
class Transfer:
    """A transfer joins a box to the strided view of an array that it is a block of."""

    box: Box
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    step: tuple[int, ...]
    offset: int = 0  # in elements, from the start of the array

    def first_element(self, starts: Sequence[Any], thread: Any) -> list[Any]:
        """Returns the array's coordinates of a thread's first piece."""
        axes = zip(starts, _first_position(self.box, thread), self.step, strict=True)
        return [position * step + start for start, position, step in axes]

    def pieces(
        self, starts: Sequence[Any], thread: Any, address: Any, share: Share = WHOLE
    ) -> list[Group]:
        """Lists a thread's pieces, for a box at this address."""
        box, covered = self.box, threads_block(self.box)
        position, element = _first_position(box, thread), self.first_element(starts, thread)
        address += _byte(box, position)
        has_work = thread < math.prod(covered) // channel_multiple(box.dtype)
        # A later position is outside any array, but its coordinate could wrap around into one.
        last = [MAX_ELEMENTS // step for step in self.step]

        @functools.cache
        def in_array(axis: int, by: int) -> Any:
            inside = element[axis] + min(by, last[axis]) * self.step[axis] < self.shape[axis]
            if last[axis] < box.block[axis] - 1:
                return inside & (position[axis] + by < last[axis] + 1)
            return inside

        # The tests that many pieces share come first, so that the compiler joins them only once.
        axes = sorted(range(len(covered)), key=lambda axis: cdiv(box.block[axis], covered[axis]))
        groups: dict[tuple[int, ...], Group] = {}
        every_move = list(itertools.product(*map(range, [0] * len(covered), box.block, covered)))
        for move in share.of(every_move):
            left = [size - by for size, by in zip(box.block, move, strict=True)]
            ragged = tuple(axis for axis in axes if left[axis] < covered[axis])
            if ragged not in groups:
                tests = (position[axis] < left[axis] for axis in ragged)
                groups[ragged] = Group(functools.reduce(operator.and_, tests, has_work), [])
            offset = sum(
                map(math.prod, zip(map(min, move, last), self.step, self.strides, strict=True))
            )
            inside = functools.reduce(operator.and_, (in_array(i, move[i]) for i in axes))
            piece = Piece(offset, swizzled(address, _byte(box, move), box.swizzle), inside)
            groups[ragged].pieces.append(piece)
        return list(groups.values())


def can_copy(box: Box) -> bool:
    """Says whether the threads cover a row."""
    return box.block[-1] <= THREADS * channel_multiple(box.dtype)


@functools.lru_cache(maxsize=4096)
def threads_block(box: Box) -> tuple[int, ...]:
    """Returns whole rows, in the shape that covers the box in the fewest moves."""
    rows = THREADS // (box.block[-1] // channel_multiple(box.dtype))
    counts, _ = cover(box.shape[:-1], rows)
    return (*(counts[box.order.index(axis)] for axis in range(len(counts))), box.block[-1])


def moves(box: Box) -> int:
    """Counts the copy instructions of each thread."""
    return math.prod(map(cdiv, box.block, threads_block(box)))


@functools.lru_cache(maxsize=4096)
def cover(shape: tuple[int, ...], rows: int) -> tuple[tuple[int, ...], int]:
    """Returns a block of at most so many rows, and its moves. Of equals it takes the widest."""
    if not shape:
        return (), 1
    choices = []
    for count in sorted({cdiv(shape[-1], n) for n in range(1, shape[-1] + 1)}, reverse=True):
        if count <= rows:
            outer, outer_moves = cover(shape[:-1], rows // count)
            choices.append(((*outer, count), outer_moves * cdiv(shape[-1], count)))
    return min(choices, key=lambda choice: choice[1])


def _first_position(box: Box, thread: Any) -> list[Any]:
    """Places a thread along the array's axes. Neighbours are neighbours in shared memory too."""
    covered, width = threads_block(box), channel_multiple(box.dtype)
    in_a_row = covered[-1] // width
    position, rest = {box.order[-1]: thread % in_a_row * width}, thread // in_a_row
    for axis in reversed(box.order[:-1]):
        position[axis], rest = rest % covered[axis], rest // covered[axis]
    return [position[axis] for axis in range(len(covered))]


def _byte(box: Box, position: Sequence[Any]) -> Any:
    row: Any = 0
    for axis in box.order[:-1]:
        row = row * box.block[axis] + position[axis]
    return box.offset(row, position[-1]) * box.dtype.itemsize
