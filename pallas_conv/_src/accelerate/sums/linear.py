"""Takes small factors out of sums, and adds up sums that are known instead of their terms.

A norm's gradient has sums of `g`, `g × k` and `g × (x - mean)`, of which two are enough. It is
itself `g × k + a + b × x`, so its own sum, which is the gradient of the layer's bias, follows from
those of `g` and `x`. A factor such as `b` is known only after the first sums, and would cost a
second pass if it stayed inside.

A program may scale its terms so that their sum cannot overflow, or subtract so that it cannot
cancel. So only the sums that JAX writes for a gradient are taken apart, and only into sums that the
program has anyway.
"""

import collections
import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from pallas_conv._src.accelerate.program import Formula, Read, variables
from pallas_conv._src.accelerate.sums import variances
from pallas_conv._src.accelerate.sums.pixels import PixelSum, PixelSums, Small, total
from pallas_conv._src.spec.dtypes import FLOATS

_MAX_TERMS = 16  # a residual stream adds some with each block
_MAX_STEPS = 8  # of signs, casts and factors on one array
_MULTIPLES = ("neg", "convert_element_type", "mul", "div")


@dataclasses.dataclass(frozen=True)
class _Term:
    """A product of none, one or two arrays, with small factors."""

    arrays: tuple[Any, ...]
    factors: tuple[Small, ...] = ()
    divisors: tuple[Small, ...] = ()
    is_negated: bool = False
    channels: slice | None = None  # of the arrays, if it has only some

    @property
    def key(self) -> tuple[int, ...]:
        """Equal for the same product of arrays."""
        return tuple(sorted(map(id, self.arrays)))

    @property
    def smalls(self) -> tuple[Small, ...]:
        return self.factors + self.divisors

    @property
    def scale(self) -> "_Term":
        return _Term((), self.factors, self.divisors, self.is_negated)

    def times(self, other: "_Term") -> "_Term":
        return _Term(
            self.arrays + other.arrays,
            self.factors + other.factors,
            self.divisors + other.divisors,
            self.is_negated != other.is_negated,
            self.channels or other.channels,
        )


def edits(sums: PixelSums) -> dict[Any, Formula]:
    expander = _Expander(sums)
    expansions = [(each, expander.expansion(each)) for each in sums.found]
    uses = collections.Counter(term.key for _, terms in expansions for term in terms)
    chosen = [
        (each, terms)
        for each, terms in expansions
        if terms and (len(terms) > 1 or uses[terms[0].key] > 1 or _frees_the_sum(sums, terms[0]))
    ]
    # One sum for each image serves a sum over the batch too.
    per_image = {
        term.key
        for each, terms in chosen
        for term in terms
        if each.per_image or any(small.images > 1 for small in term.smalls)
    }
    formulas = {}
    for each, terms in chosen:
        reads = [atom for t in terms for atom in (*t.arrays, *(s.source for s in t.smalls))]
        formulas[each.result] = Formula(reads, functools.partial(_add_up, each, terms, per_image))
    return formulas


def _frees_the_sum(sums: PixelSums, term: _Term) -> bool:
    """Whether it takes out what would keep a kernel from making it: a split, or a late factor."""
    return term.channels is not None or _waits(sums, term)


def _waits(sums: PixelSums, term: _Term) -> bool:
    """Whether one of its factors is known only after all its arrays."""
    if not term.arrays:
        return bool(term.smalls)
    last = max(term.arrays, key=sums.last_layer)
    return any(sums.is_late(small, last) for small in term.smalls)


def _add_up(
    pixel_sum: PixelSum, terms: list[_Term], per_image: set[tuple[int, ...]], read: Read
) -> jax.Array:
    images, *_, channels = pixel_sum.term.aval.shape
    results = []
    for term in terms:
        if term.arrays:
            arrays = (read(array).astype(jnp.float32) for array in term.arrays)
            rows = total(functools.reduce(operator.mul, arrays), term.key in per_image)
            rows = rows[:, term.channels] if term.channels else rows
        else:
            rows = jnp.full((images, channels), pixel_sum.pixels, jnp.float32)
        for small in term.factors:
            rows *= small.rows(read).astype(jnp.float32)
        for small in term.divisors:
            rows /= small.rows(read).astype(jnp.float32)
        if not pixel_sum.per_image and len(rows) > 1:
            rows = rows.sum(0, keepdims=True)
        results.append(-rows if term.is_negated else rows)
    return pixel_sum.finish(functools.reduce(operator.add, results))


class _Expander:
    """Writes a value as terms whose arrays the program sums anyway."""

    def __init__(self, sums: PixelSums) -> None:
        self._sums, self._flat = sums, sums.flat
        self._squared = {id(sums.squared(var)) for eqn in sums.flat.eqns for var in eqn.outvars}
        self._summed: dict[tuple[int, ...], Any] = {}  # in one order, so that products merge
        for term in map(self._as_written, (each.term for each in sums.found)):
            self._summed.setdefault(term.key, term.arrays)
        for term in (_Term((var,)) for var in variances.deviations(sums)):  # which come for free
            self._summed.setdefault(term.key, term.arrays)
        # In the program's order, so that a long residual stream needs no deep recursion.
        self._parts: dict[Any, list[_Term]] = {}
        shapes = {each.term.aval.shape for each in sums.found}
        for eqn in self._flat.eqns:
            if eqn.primitive.name in ("add_any", *_MULTIPLES):
                [var] = eqn.outvars
                if var.aval.shape in shapes and self._is_open(var):
                    self._parts[var] = self._from_inputs(eqn)

    def expansion(self, pixel_sum: PixelSum) -> list[_Term]:
        if _is_in_gradient(self._flat.producer(pixel_sum.result)):
            return self.terms(pixel_sum.term)
        return self._known(self._as_written(pixel_sum.term))

    def terms(self, atom: Any) -> list[_Term]:
        """Returns none if it would take a new sum."""
        if small := self._sums.small(atom):
            return [_Term((), (small,))]
        term = self._factored(atom)
        is_one_array = len(term.arrays) == 1 and not term.channels
        if is_one_array and (parts := self._parts.get(term.arrays[0])):
            return [part.times(term.scale) for part in parts]
        return self._known(term) or self._known(self._as_written(atom))

    def _known(self, term: _Term) -> list[_Term]:
        if term.key not in self._summed:
            return []
        return [dataclasses.replace(term, arrays=self._summed[term.key])]

    def _as_written(self, var: Any) -> _Term:
        """Returns the value as a term that has no small factors."""
        if not (term := self._factored(var)).smalls:
            return term
        return self._stripped(var, keeps_factors=True)

    def _from_inputs(self, eqn: Any) -> list[_Term]:
        if eqn.primitive.name in _MULTIPLES:
            step = self._step(*eqn.outvars)
            terms = [term.times(step.scale) for term in self.terms(*step.arrays)] if step else []
            return terms if all(len(term.smalls) <= _MAX_STEPS for term in terms) else []
        if not all(self._sums.small(atom) or _is_whole(atom, eqn) for atom in eqn.invars):
            return []
        # Each of a gradient's parts has been rounded, so their sums cancel no more than they do.
        left, right = map(self.terms, eqn.invars)
        return left + right if left and right and len(left + right) <= _MAX_TERMS else []

    def _factored(self, var: Any) -> _Term:
        term = self._stripped(var)
        if part := self._part(*term.arrays):
            return term.scale.times(part)
        eqn = self._flat.producer(term.arrays[0], "mul")
        if not eqn or not all(_is_whole(a, eqn) and not self._sums.small(a) for a in eqn.invars):
            return term
        if not self._is_open(*eqn.outvars) or len(self._flat.readers[eqn.outvars[0]]) > 1:
            return term
        left, right = map(self._stripped, eqn.invars)
        return term.scale.times(left).times(right)

    def _part(self, var: Any) -> _Term | None:
        """A concatenation's gradient is split, and one sum before that serves all the parts."""
        eqn = self._flat.producer(var, "split")
        if eqn is None or eqn.params["axis"] != var.aval.ndim - 1:
            return None
        start = sum(map(int, eqn.params["sizes"][: eqn.outvars.index(var)]))
        return _Term(tuple(eqn.invars), channels=slice(start, start + var.aval.shape[-1]))

    def _stripped(self, var: Any, keeps_factors: bool = False) -> _Term:
        """Without its signs, casts and small factors, as far as the last array with other uses.

        Further back, a sum would give a second use to a value inside an epilogue, and so end that.
        """
        term, shared = _Term((var,)), None
        for _ in range(_MAX_STEPS):
            [var] = term.arrays
            if len(self._flat.readers[var]) > 1:
                shared = term
            step = self._step(var) if self._is_open(var) else None
            if step is None or (keeps_factors and step.smalls):
                break
            term = term.scale.times(step)
            if _waits(self._sums, step):  # no epilogue gets past this step
                shared = term
        return shared or term

    def _step(self, var: Any) -> _Term | None:
        """The value as a multiple of the input of its equation."""
        eqn = self._flat.producer(var, *_MULTIPLES)
        if eqn is None or any(atom.aval.dtype not in FLOATS for atom in eqn.invars):
            return None
        arrays = tuple(a for a in eqn.invars if _is_whole(a, eqn) and not self._sums.small(a))
        smalls = tuple(filter(None, map(self._sums.small, eqn.invars)))
        if len(arrays) != 1 or len(smalls) != len(eqn.invars) - 1:
            return None
        if eqn.primitive.name == "div":
            return _Term(arrays, divisors=smalls) if arrays[0] is eqn.invars[0] else None
        return _Term(arrays, smalls, is_negated=eqn.primitive.name == "neg")

    def _is_open(self, var: Any) -> bool:
        """Whether a sum may skip its rounding.

        Float16's can overflow. Sums of `x` and `x²` must see the same, or the variance is lost.
        """
        return var.aval.dtype in (jnp.bfloat16, jnp.float32) and id(var) not in self._squared


def _is_in_gradient(eqn: Any) -> bool:
    """JAX names the scope of all that it writes by transposition."""
    return "transpose(" in str(eqn.source_info.name_stack)


def _is_whole(atom: Any, eqn: Any) -> bool:
    return bool(variables([atom])) and atom.aval.shape == eqn.outvars[0].aval.shape
