"""Finds which of a call's numbers the function needs as constants, by tracing it.

A trace raises if it needs the value of a number that is traced, and works if all such numbers are
constants. So there is one smallest set of constants that works. The function never sees the other
numbers' values, so a later call that differs only in those would find the same set, and may use
the same program.
"""

import collections
import itertools
import re
from collections.abc import Callable, Iterator

from pallas_conv._src.accelerate.jit.call import Call
from pallas_conv._src.accelerate.jit.contents import RefusedError

# After this many traces, the numbers that are still in doubt stay constants.
_MAX_TRACES = 24
# With so many numbers or fewer, that limit is never reached.
MAX_EXACT = 8
# Python's numbers raise these where traced ones do not, as for `1 / n` and `n.dtype`.
_ERRORS_OF_CONSTANTS = (ArithmeticError, AttributeError)

type Positions = frozenset[int]


def search[T](call: Call, trace: Callable[[Positions], T]) -> tuple[Positions, T]:
    """Returns the positions of the optional leaves that must be constants, and their trace."""
    errors: dict[Positions, Exception] = {}

    def attempt(constants: Positions) -> T | None:
        if constants not in errors:
            try:
                return trace(constants)
            except RefusedError:
                raise
            except Exception as error:  # the function's own, whatever it is
                errors[constants] = error
        return None

    for constants in _first_guesses(call, errors):
        if (result := attempt(constants)) is not None:
            break
    else:
        raise errors[frozenset(call.optional)]

    # Each group is traced too if the function can take that, and is split if not.
    groups = collections.deque(_split(call, sorted(constants)))
    traces = len(errors) + 1
    while groups and (traces < _MAX_TRACES or len(call.optional) <= MAX_EXACT):
        group = groups.popleft()
        fewer = constants.difference(group)
        traces += fewer not in errors
        if (better := attempt(fewer)) is not None:
            constants, result = fewer, better
        else:
            groups += _split(call, group)
    errors.clear()  # their tracebacks would keep the call's arrays until Python collects cycles
    return constants, result


def _first_guesses(call: Call, errors: dict[Positions, Exception]) -> Iterator[Positions]:
    """Yields sets of constants that may work, the likeliest first. `errors` has those that fail."""
    yield frozenset()
    yield frozenset(i for i in call.optional if type(call.leaves[i]) is int)
    yield frozenset(i for i in call.optional if isinstance(call.leaves[i], int | float | complex))
    yield frozenset(call.optional)
    if any(isinstance(error, _ERRORS_OF_CONSTANTS) for error in errors.values()):
        sizes = range(1, len(call.optional))
        subsets = (each for size in sizes for each in itertools.combinations(call.optional, size))
        yield from map(frozenset, itertools.islice(subsets, _MAX_TRACES // 2))


def _split(call: Call, group: list[int]) -> list[list[int]]:
    """Halves a group by type, or else where its names first differ. One leaf has no halves.

    So a learning rate is soon apart from a config's hundreds of numbers.
    """
    if len(group) < 2:
        return []
    paths = {i: (type(call.leaves[i]), *re.split(r"[.\[]", call.names[i]), i) for i in group}
    for depth in itertools.count():
        parts = list(dict.fromkeys(path[depth] for path in paths.values()))
        if len(parts) > 1:
            break
    first = set(parts[: len(parts) // 2])
    return [
        [i for i in group if paths[i][depth] in first],
        [i for i in group if paths[i][depth] not in first],
    ]
