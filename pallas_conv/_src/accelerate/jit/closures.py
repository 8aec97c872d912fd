"""Follows a function that closes over one of the arguments' objects, as a lambda does over `self`.

`copy.deepcopy` leaves a function as it is, so it would read the original's arrays and not the
copy's traced ones.
"""

import copy
import functools
import types
from collections.abc import Container, Iterable, Iterator

_EMPTY = types.CellType()


class Closures:
    """The functions that lead to certain objects, even through other functions and methods."""

    def __init__(self) -> None:
        self._cells: dict[types.FunctionType, list[int]] = {}  # by their indices: those that lead

    def find(self, item: object, targets: Container[int]) -> Iterator[object]:
        """Yields the objects with these ids that `item` leads to, and notes the way to them.

        A function that was searched before stands for its objects.
        """
        if id(item) in targets:
            yield item
        elif type(item) is types.MethodType:
            yield from self.find(item.__self__, targets)
        elif type(item) is types.FunctionType and item not in self._cells:
            self._cells[item] = leading = []
            for i, cell in enumerate(item.__closure__ or ()):
                if cell != _EMPTY and (found := list(self.find(cell.cell_contents, targets))):
                    leading.append(i)
                    yield from found
        elif type(item) is types.FunctionType and self._cells[item]:
            yield item

    def deepcopy(self, items: Iterable[object], memo: dict[int, object]) -> list[object]:
        """Returns copies of the items, in which those functions lead to copies too."""
        pairs = []
        for function, leading in self._cells.items():
            if leading:
                cells = list(function.__closure__ or ())
                for i in leading:
                    pairs.append((cells[i], new := types.CellType()))
                    cells[i] = new
                memo[id(function)] = _with_cells(function, cells)
        copies = [copy.deepcopy(item, memo) for item in items]
        for old, new in pairs:
            new.cell_contents = copy.deepcopy(old.cell_contents, memo)
        return copies


def _with_cells(function: types.FunctionType, cells: list[types.CellType]) -> types.FunctionType:
    new = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
    )
    new.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(new, function)
    return new
