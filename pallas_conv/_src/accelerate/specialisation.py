"""A function, specialised for all of its arguments that are neither arrays nor numbers.

It learns from its traces how it must be called: which numbers can be traced, which Keras variables
it uses, and which arrays it donates. The last two show only while the function is traced, when
`jax.jit` has its arguments already. So such a trace is given up, and the call is made again.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, Self

import jax
from jax.extend import core

from pallas_conv._src.accelerate import numbers, retracing, rewrite, state
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.scalars import Scalars
from pallas_conv._src.util.pytrees import Rest, Split, is_array
from pallas_conv._src.util.snapshots import snapshot


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The leaves of one call's `(fn, args, kwargs)`. A leaf is known by its place among them."""

    leaves: list[Any]
    tree: Any
    nnx_variables: list[Any]

    @classmethod
    def of(cls, fn: Any, args: Any, kwargs: Any) -> Self:
        whole = fn, args, kwargs
        return cls(*jax.tree.flatten(whole), state.nnx_variables(whole))

    @functools.cached_property
    def others(self) -> dict[int, Any]:
        return {i: leaf for i, leaf in enumerate(self.leaves) if not is_array(leaf)}

    @functools.cached_property
    def numbers(self) -> dict[int, Any]:
        return {i: leaf for i, leaf in self.others.items() if numbers.is_number(leaf)}

    @functools.cached_property
    def has_constants(self) -> bool:
        """Whether it is traced with arrays that are known already. XLA folds the work on those."""
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in self.leaves):
            return False
        known = (leaf for leaf in self.leaves if not isinstance(leaf, jax.core.Tracer))
        return any(is_array(leaf) and leaf.ndim > 2 for leaf in known)

    @property
    def key(self) -> Hashable:
        """Calls with one key share a `Specialisation`."""
        constants = {i: leaf for i, leaf in self.others.items() if i not in self.numbers}
        return snapshot((self.tree, constants)), state.nnx_sharing(self.nnx_variables)

    def with_numbers(self, changes: dict[int, Any]) -> Self:
        leaves = [changes.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        return dataclasses.replace(self, leaves=leaves)


@dataclasses.dataclass(frozen=True)
class Convention:
    """How a call's leaves reach `jax.jit`. It is the static argument there."""

    numbers: Hashable  # those that are constants
    keras_count: int
    donated: frozenset[int]
    has_constants: bool  # arrays that the caller's own `jit` closes over
    rest: Rest = dataclasses.field(compare=False)
    keras_variables: tuple[Any, ...] = dataclasses.field(compare=False)
    nnx_sharing: tuple[int, ...] = dataclasses.field(compare=False)
    may_learn: bool = dataclasses.field(compare=False)  # only once: a trace may make new variables

    @property
    def places(self) -> list[int]:
        """Those of the leaves that are traced."""
        return [i for i in range(self.rest.tree.num_leaves) if i not in self.rest.others]

    def arrays(self, inputs: Inputs) -> list[Any]:
        keras_values = [variable.value for variable in self.keras_variables]
        return keras_values + [inputs.leaves[i] for i in self.places]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outputs:
    result: Split
    nnx_updates: dict[int, Split]  # by the variable's place, like the next
    keras_updates: dict[int, Any]
    # The places of the objects that it returns as it got them, among the results and the inputs.
    echoes: tuple[tuple[int, int], ...] = dataclasses.field(metadata={"static": True})
    outline: numbers.Outline | None = dataclasses.field(default=None, metadata={"static": True})

    def finish(self, inputs: Inputs, convention: Convention) -> Any:
        """Updates the variables, and gives what the function returned."""
        for i, value in self.nnx_updates.items():
            inputs.nnx_variables[i].set_raw_value(value.join())
        for i, value in self.keras_updates.items():
            convention.keras_variables[i].assign(value)
        rest = self.result.rest
        echoed = {i: inputs.leaves[source] for i, source in self.echoes}
        return Rest(rest.tree, rest.others | echoed).join(self.result.arrays)


class _OtherConventionError(Exception):
    """A trace has shown that its function must be called in another way, which is now known."""


class Ran[T](NamedTuple):
    value: T
    convention: Convention


class _Slot(NamedTuple):
    """A function may take a float where it needs an int as a constant."""

    place: int
    kind: type


def _slots(by_place: dict[int, Any]) -> dict[_Slot, Any]:
    return {_Slot(i, type(number)): number for i, number in by_place.items()}


class Specialisation:
    def __init__(self, options: Options, watch: retracing.Watch) -> None:
        self._options, self._watch = options, watch
        self._last_numbers: dict[_Slot, Any] = {}
        self._tried: set[_Slot] = set()
        self._traceable: dict[_Slot, Scalars] = {}  # with those of the trace that showed it
        self._keras_variables: dict[int, Any] = {}  # by id
        self._donated: frozenset[int] = frozenset()
        self._jit = functools.cache(self._new_jit)

    def call(self, inputs: Inputs) -> Any:
        last, slots = self._last_numbers, _slots(inputs.numbers)
        changed = {
            slot.place: last[slot]
            for slot, number in slots.items()
            if slot in last and slot not in self._tried and repr(number) != repr(last[slot])
        }
        self._try_tracing(inputs, changed)
        last.update(slots)
        outputs, convention = self._run(inputs, lambda jitted: jitted)
        return outputs.finish(inputs, convention)

    def trace(self, inputs: Inputs) -> Ran[jax.stages.Traced]:
        """A compiled program cannot trace again, so it takes every number that it can."""
        slots = _slots(inputs.numbers)
        self._try_tracing(inputs, {s.place: n for s, n in slots.items() if s not in self._tried})
        return self._run(inputs, lambda jitted: jitted.trace)

    def inexact(self, inputs: Inputs) -> set[int]:
        """The traceable numbers whose present values are too much for 32-bit arithmetic."""
        slots = _slots(inputs.numbers).keys() & self._traceable.keys()
        present = {slot.place: inputs.numbers[slot.place] for slot in slots}
        traces = {self._traceable[slot] for slot in slots}
        return {i for scalars in traces for i in scalars.inexact(present)}

    def _traced(self, inputs: Inputs) -> set[int]:
        places = {slot.place for slot in _slots(inputs.numbers) if slot in self._traceable}
        return places - self.inexact(inputs)

    def _try_tracing(self, inputs: Inputs, earlier: dict[int, Any]) -> None:
        """Finds which of these numbers can be traced, by comparing with their `earlier` values."""
        if not earlier:
            return
        self._tried.update(_slots(earlier))
        if not self._take(inputs, earlier, set(earlier)) and len(earlier) > 1:
            for i in earlier:
                self._take(inputs, earlier, {i})

    def _take(self, inputs: Inputs, earlier: dict[int, Any], places: set[int]) -> bool:
        """Makes these numbers traceable, if the function does the same with them traced."""
        before = inputs.with_numbers(earlier)  # of which JAX still has the trace
        traced = self._traced(before) - earlier.keys()
        outline = self._outline(before, self._traced(before) | places)
        if outline is None:
            return False
        samples = [before]
        if not all(map(outline.scalars.is_read, places)):  # unless a string or a type test read it
            samples.append(before.with_numbers({i: inputs.numbers[i] for i in places}))
        for sample in samples:
            constant = self._outline(sample, traced)
            if constant is None or not outline.stands_for(constant, sample.numbers):
                return False
        self._traceable |= dict.fromkeys(_slots({i: earlier[i] for i in places}), outline.scalars)
        return True

    def _outline(self, inputs: Inputs, traced: set[int]) -> numbers.Outline | None:
        try:
            staged, _ = self._run_with(inputs, traced, lambda jitted: jitted.trace)
        except Exception:  # the function's own, whatever it is, when it needs a constant
            return None
        return staged.out_tree.unflatten([None] * staged.out_tree.num_leaves).outline

    def _run(self, inputs: Inputs, method: Callable[[Any], Any]) -> Ran[Any]:
        traced = self._traced(inputs)
        try:
            return self._run_with(inputs, traced, method)
        except Exception as error:
            if not traced or isinstance(error, jax.errors.JaxRuntimeError):
                raise
        # Other shapes have led to code that needs a constant.
        ran = self._run_with(inputs, set(), method)
        self._traceable = {s: x for s, x in self._traceable.items() if s.place not in traced}
        return ran

    def _run_with(self, inputs: Inputs, traced: set[int], method: Callable[[Any], Any]) -> Ran[Any]:
        others = {i: leaf for i, leaf in inputs.others.items() if i not in traced}

        def attempt(is_first: bool) -> Ran[Any]:
            convention = Convention(
                numbers=snapshot({i: n for i, n in inputs.numbers.items() if i in others}),
                keras_count=len(self._keras_variables),
                donated=self._donated,
                has_constants=inputs.has_constants,
                rest=Rest(inputs.tree, others),
                keras_variables=tuple(self._keras_variables.values()),
                nnx_sharing=state.nnx_sharing(inputs.nnx_variables),
                may_learn=is_first,
            )
            places = enumerate(convention.places, start=1 + convention.keras_count)
            jitted = self._jit(tuple(number for number, i in places if i in self._donated))
            return Ran(method(jitted)(convention, *convention.arrays(inputs)), convention)

        with contextlib.suppress(_OtherConventionError):
            return attempt(is_first=True)
        return attempt(is_first=False)

    def _new_jit(self, donate_argnums: tuple[int, ...]) -> Any:
        def accelerated(convention: Convention, *arrays: Any) -> Outputs:
            return self._accelerated(convention, arrays)

        return jax.jit(accelerated, static_argnums=0, donate_argnums=donate_argnums)

    def _accelerated(self, convention: Convention, arrays: tuple[Any, ...]) -> Outputs:
        keras_values, arrays = arrays[: convention.keras_count], arrays[convention.keras_count :]
        keras_used: dict[int, Any] = {}

        def as_written() -> Outputs:
            # NNX lets a variable change only in the trace that made it.
            whole = state.with_nnx_sharing(convention.rest.join(arrays), convention.nnx_sharing)
            self._watch.see(*whole)
            with state.keras_values(convention.keras_variables, keras_values) as access:
                result, nnx_updates = _call_with_nnx_updates(whole, convention.nnx_sharing)
            keras_used.update(access.used)
            ids = enumerate(map(id, convention.keras_variables))
            keras_updates = {i: access.assigned[key] for i, key in ids if key in access.assigned}
            split = Split.of(result)
            return Outputs(split, nnx_updates, keras_updates, _echoes(convention.rest, split.rest))

        jaxpr, types = jax.make_jaxpr(as_written, return_shape=True)()
        given_away = set(map(id, _donated_constants(jaxpr)))
        leaves = dict(zip(convention.places, arrays, strict=True))
        donated = frozenset(i for i, array in leaves.items() if id(array) in given_away)
        is_known = (
            donated == convention.donated and keras_used.keys() <= self._keras_variables.keys()
        )
        if convention.may_learn and not is_known:
            self._donated = donated
            self._keras_variables |= keras_used
            raise _OtherConventionError

        results = rewrite.evaluate(
            jaxpr, self._options, has_parameters=not convention.has_constants
        )
        outputs = jax.tree.unflatten(jax.tree.structure(types), results)
        outline = numbers.Outline.of(jaxpr, types.result, _weak_scalars(jaxpr, leaves))
        return dataclasses.replace(outputs, outline=outline)


def _call_with_nnx_updates(whole: Any, places: Collection[int]) -> tuple[Any, dict[int, Split]]:
    variables = state.nnx_variables(whole)
    before = {i: variables[i].get_raw_value() for i in places}
    fn, args, kwargs = whole
    result = fn(*args, **kwargs)
    after = {i: variables[i].get_raw_value() for i in places}
    return result, {i: Split.of(value) for i, value in after.items() if value is not before[i]}


def _echoes(inputs: Rest, results: Rest) -> tuple[tuple[int, int], ...]:
    """A later call has an equal object in its place, and this one may have changed by then."""
    places = {id(leaf): i for i, leaf in inputs.others.items() if not numbers.is_number(leaf)}
    return tuple((i, places[id(leaf)]) for i, leaf in results.others.items() if id(leaf) in places)


def _weak_scalars(jaxpr: Any, leaves: dict[int, Any]) -> dict[int, Any]:
    """The jaxpr's variables for the leaves that look as a traced Python number does."""
    variables = dict(zip(map(id, jaxpr.consts), jaxpr.constvars, strict=True))
    return {
        i: variables.get(id(leaf)) or core.Var(jax.typeof(leaf))
        for i, leaf in leaves.items()
        if getattr(leaf, "weak_type", False) and not leaf.shape
    }


def _donated_constants(jaxpr: Any) -> list[Any]:
    """What a jaxpr closes over and donates to a `jit`. JAX honours that only at the top level."""
    constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    return [
        constants[atom]
        for eqn in jaxpr.eqns
        if eqn.primitive is core.primitives.jit_p
        for atom, donated in zip(eqn.invars, eqn.params["donated_invars"], strict=True)
        if donated and isinstance(atom, core.Var) and atom in constants
    ]
