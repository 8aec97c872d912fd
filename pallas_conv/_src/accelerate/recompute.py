"""Finds how an epilogue can compute a value again, from arrays that are stored anyway.

XLA stores neither a ReLU's mask nor a batch norm's `x - mean`. As operands they would cost a write.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pallas_conv._src.accelerate import movable, operands
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.accelerate.storage import COMPARISONS, Storage
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import tracing

_MAX_EQUATIONS = 96
_MAX_ARRAYS = 4  # beside those given. No kernel reads so many, and a residual stream has no end
_RELABELS = ("reshape", "squeeze", "transpose")


class Recipe(NamedTuple):
    eqns: list[Any]  # in the program's order
    arrays: set[Any]  # of the result's size, that they read


@dataclasses.dataclass(frozen=True)
class Recomputer:
    """For a kernel that gives `result`, where `last` stands."""

    storage: Storage
    result: Any
    last: Any

    @property
    def flat(self) -> Program:
        return self.storage.flat

    def recipe(self, wanted: Iterable[Any], given: Collection[Any] = ()) -> Recipe | None:
        """The equations for these values. Arrays that are `given` are read anyway."""
        wanted, skipped = list(wanted), set[Any]()
        if not (recipe := self._expand(wanted, given, skipped)):
            return None
        # A stored array that follows from the others need not be read.
        for array in sorted(recipe.arrays - set(given), key=self._place, reverse=True):
            shorter = self._expand(wanted, given, skipped | {array})
            if shorter and shorter.arrays - set(given) < recipe.arrays - set(given):
                recipe, skipped = shorter, skipped | {array}
        return recipe

    def recipe_for_result(self, var: Any, given: Collection[Any]) -> Recipe | None:
        """The equations for a later value, which the kernel is to store."""
        return self._expand([var], given, skipped={var})

    def followers(self, distance: int) -> list[Any]:
        """The values of the result's size that so many elementwise steps on it give."""
        found: dict[Any, None] = {}
        values = list(self.last.outvars)
        for _ in range(distance):
            readers = (eqn for var in values for eqn in filter(None, self.flat.readers[var]))
            steps = (eqn.outvars[0] for eqn in readers if tracing.is_elementwise(eqn))
            values = [v for v in dict.fromkeys(steps) if v.aval.shape == self.result.shape]
            values = [var for var in values if var not in found]
            found.update(dict.fromkeys(values))
        return sorted(found, key=self._place)

    def with_fewer_arrays(
        self, steps: Iterable[Any], masks: set[Any], arrays: set[Any]
    ) -> tuple[set[Any], set[Any]]:
        """What to compute again and what to read, for steps on these masks and arrays.

        The gradient of hard swish reads `z` and `hard_sigmoid(z)`, and one array gives both.
        """
        usual, shared = self.recipe(masks, arrays), self.recipe(masks | arrays)
        if usual and shared and self._traffic(shared.arrays) < self._traffic(arrays | usual.arrays):
            recomputed = set(map(id, shared.eqns))
            if not any(self._may_miss_a_tie(step, recomputed) for step in steps):
                return masks | arrays, shared.arrays
        return masks, arrays

    def _traffic(self, arrays: set[Any]) -> int:
        """Each is read, and one that is not stored anyway is written too."""
        return sum(1 if self._is_in_memory(array) else 2 for array in arrays)

    def _is_in_memory(self, var: Any) -> bool:
        return self.storage.is_stored(var) or bool(self.storage.join(var))

    def _expand(
        self, wanted: list[Any], given: Collection[Any], skipped: set[Any]
    ) -> Recipe | None:
        eqns, arrays, waiting = dict[int, Any](), set[Any](), list(wanted)
        while waiting:
            var = waiting.pop()
            eqn, is_view = self.flat.producer(var), operands.view(self.flat, var) is not None
            is_ready = self._place(var) <= self.flat.place(self.last)
            is_whole = bool(operands.whole_arrays(self.flat, [var], self.result))
            is_free = self.storage.is_free(eqn)
            if is_whole and is_ready and (var in given or self._is_stored(var, is_free, skipped)):
                if var.aval.dtype not in FLOATS:
                    return None
                arrays.add(var)
                if len(arrays.difference(given)) > _MAX_ARRAYS:
                    return None
            elif is_whole or not is_ready or (is_view and is_free):
                if not is_free or len(eqns) == _MAX_EQUATIONS:
                    return None
                is_step = movable.is_step(eqn)
                if not (is_step or is_view or (eqn.primitive.name in _RELABELS and not is_whole)):
                    return None
                if id(eqn) not in eqns:
                    eqns[id(eqn)] = eqn
                    waiting += variables(eqn.invars)
        if any(self._may_miss_a_tie(eqn, eqns) for eqn in eqns.values()):
            return None
        return Recipe(sorted(eqns.values(), key=self.flat.place), arrays)

    def _may_miss_a_tie(self, eqn: Any, recomputed: Collection[int]) -> bool:
        """A kernel rounds in its own way, so its `z` may never equal the `z.max()` that XLA has."""
        names = {eqn.primitive.name, *jaxprs.primitive_names(*jaxprs.callees(eqn))}
        if names.isdisjoint(COMPARISONS):
            return False
        sides = variables([self._source(atom) for atom in eqn.invars])
        return len(sides) > 1 and any(id(self.flat.producer(var)) in recomputed for var in sides)

    def _source(self, atom: Any) -> Any:
        """What this value only repeats, widens or relabels."""
        while eqn := operands.view(self.flat, atom) or self.flat.producer(atom, *_RELABELS):
            [atom] = eqn.invars
        return atom

    def _is_stored(self, var: Any, is_free: bool, skipped: set[Any]) -> bool:
        if not is_free:  # an argument, or a kernel's result
            return True
        return var not in skipped and self._is_in_memory(var)

    def _place(self, var: Any) -> int:
        eqn = self.flat.producer(var)
        return self.flat.place(eqn) if eqn else -1
