"""A jaxpr as one list of live equations, so that a pass sees across calls of `jit`."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from pallas_conv._src.accelerate.moments import is_moments

type Read = Callable[[Any], Any]  # gives an atom's value


class Formula(NamedTuple):
    """Another way to compute a value, from atoms that are defined before it."""

    reads: Sequence[Any]
    compute: Callable[[Read], Any]


class Program:
    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = jaxpr
        self.constants: dict[core.Var, Any] = {}
        self.inputs = [core.Var(var.aval) for var in jaxpr.invars]
        everything: list[Any] = []
        self.outputs = self._inline(
            jaxpr, self.inputs, source_info_util.new_name_stack(), everything
        )

        # Who reads each value. `None` stands for the caller.
        self.readers: dict[core.Var, list[Any]] = collections.defaultdict(list)
        for var in variables(self.outputs):
            self.readers[var].append(None)
        self.eqns: list[Any] = []
        for eqn in reversed(everything):
            if eqn.effects or any(var in self.readers for var in eqn.outvars):
                self.eqns.append(eqn)
                for var in variables(eqn.invars):
                    self.readers[var].append(eqn)
        self.eqns.reverse()
        self._producers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self._places = {id(eqn): i for i, eqn in enumerate(self.eqns)}

    def place(self, eqn: Any) -> int:
        return self._places[id(eqn)]

    def producer(self, atom: Any, *names: str) -> Any:
        """The equation that defines this value, if any. Its primitive must be among any `names`."""
        eqn = self._producers.get(atom) if isinstance(atom, core.Var) else None
        return eqn if eqn is None or not names or eqn.primitive.name in names else None

    def is_zero(self, atom: Any) -> bool:
        while eqn := self.producer(atom, "convert_element_type", "pvary", "broadcast_in_dim"):
            atom = eqn.invars[0]
        return isinstance(atom, core.Literal) and not np.any(atom.val)

    def edited(self, edits: Mapping[Any, Any]) -> Any:
        """A jaxpr in which each of these variables gives way to a `Formula` or an earlier one."""
        eqns: list[Any] = []
        successors: dict[core.Var, Any] = {}

        def current(atoms: Sequence[Any]) -> list[Any]:
            return [successors.get(a, a) if isinstance(a, core.Var) else a for a in atoms]

        for eqn in self.eqns:
            edit = edits.get(eqn.outvars[0]) if eqn.outvars else None
            if edit is None:
                eqns.append(eqn.replace(invars=current(eqn.invars)))
            elif isinstance(edit, Formula):
                inputs = list(dict.fromkeys(variables(edit.reads)))
                with scope_of(eqn):
                    jaxpr = _traced(edit, inputs)
                scope = eqn.source_info.name_stack
                [successors[eqn.outvars[0]]] = self._inline(jaxpr, current(inputs), scope, eqns)
            else:
                [successors[eqn.outvars[0]]] = current([edit])
        return self._jaxpr.replace(
            constvars=list(self.constants),
            consts=list(self.constants.values()),
            invars=self.inputs,
            eqns=eqns,
            outvars=current(self.outputs),
        )

    def _inline(self, jaxpr: Any, arguments: list[Any], scope: Any, eqns: list[Any]) -> list[Any]:
        # One jaxpr may be called many times, so each call gets variables of its own.
        atoms = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            atoms[var] = core.Var(var.aval)
            self.constants[atoms[var]] = value

        def renamed(originals: Sequence[Any]) -> list[Any]:
            return [atoms[atom] if isinstance(atom, core.Var) else atom for atom in originals]

        for eqn in jaxpr.eqns:
            inputs, names = renamed(eqn.invars), scope + eqn.source_info.name_stack
            if _only_calls(eqn):
                outputs = self._inline(eqn.params["jaxpr"], inputs, names, eqns)
            else:
                outputs = [core.Var(var.aval) for var in eqn.outvars]
                source = eqn.source_info.replace(name_stack=names)
                eqns.append(eqn.replace(invars=inputs, outvars=outputs, source_info=source))
            atoms.update(zip(eqn.outvars, outputs, strict=True))
        return renamed(jaxpr.outvars)


def variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


@contextlib.contextmanager
def scope_of(eqn: Any) -> Iterator[None]:
    """What is traced inside takes this equation's mesh, source line and layer name."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        yield


def _traced(formula: Formula, inputs: Sequence[core.Var]) -> Any:
    def compute(*arrays: Any) -> Any:
        values = dict(zip(inputs, arrays, strict=True))
        return formula.compute(lambda a: a.val if isinstance(a, core.Literal) else values[a])

    return jax.make_jaxpr(compute)(*(var.aval for var in inputs))


def _only_calls(eqn: Any) -> bool:
    """Whether this is a `jit` that says nothing of where or how its function runs."""
    if eqn.primitive is not core.primitives.jit_p or is_moments(eqn):
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )
