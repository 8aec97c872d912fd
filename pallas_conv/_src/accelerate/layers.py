"""Runs a convolution and the equations around it as one call of the primitive."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from pallas_conv._src.accelerate import program
from pallas_conv._src.accelerate.program import variables
from pallas_conv._src.api import fusion
from pallas_conv._src.primitive import primitive
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec.epilogue import NotFusableError
from pallas_conv._src.util import jaxprs

type Values = dict[Any, Any]


@dataclasses.dataclass(frozen=True)
class Layer:
    convolution: Any
    eqns: Sequence[Any]  # all that the epilogue and the stats need, in the program's order
    result: Any  # the variable that the kernel stores
    reductions: Sequence[Any]  # the equations that become stats
    stopped_by: str | None
    is_observed: bool  # whether later operations could tell how the result was rounded

    def run(self, values: Values) -> Values:
        """The values of the result and of the reductions."""
        inside = {var for eqn in (self.convolution, *self.eqns) for var in eqn.outvars}
        read_vars = [var for eqn in self.eqns for var in variables(eqn.invars)]
        outside = list(dict.fromkeys(var for var in read_vars if var not in inside))
        arrays = read([*self.convolution.invars, *outside], values)
        with program.scope_of(self.convolution):
            if not self.reductions:
                return {self.result: self._without_stats(outside, *arrays)[0]}
            fused = jax.custom_jvp(functools.partial(self._with_stats, outside))
            fused.defjvp(functools.partial(self._jvp, outside), symbolic_zeros=True)
            return dict(zip(self._outputs, fused(*arrays), strict=True))

    @property
    def _outputs(self) -> list[Any]:
        return [self.result, *(eqn.outvars[0] for eqn in self.reductions)]

    def _jvp(self, outside: Sequence[Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """Under a derivative the reductions are XLA's, so the equations' own rules hold.

        Zeros stay symbolic. An array of them costs a convolution, and gives NaN at a steep slope.
        """
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def plain(*moved: Any) -> list[Any]:
            return self._without_stats(outside, *jaxprs.replaced(primals, moving, moved))

        results, slopes = jax.jvp(plain, [primals[i] for i in moving], list(moving.values()))
        inputs = [*self.convolution.invars, *outside]
        reached = set(variables([inputs[i] for i in moving]))
        for eqn in (self.convolution, *self.eqns, *self.reductions):
            if _has_slope(eqn) and reached & set(variables(eqn.invars)):
                reached.update(eqn.outvars)
        return results, [
            slope if var in reached else SymbolicZero(jax.typeof(slope))
            for var, slope in zip(self._outputs, slopes, strict=True)
        ]

    def _with_stats(self, outside: Sequence[Any], x: Any, w: Any, *arrays: Any) -> list[Any]:
        known = dict(zip(outside, arrays, strict=True))

        def terms(result: Any) -> list[Any]:
            wanted = [eqn.invars[0] for eqn in self.reductions]
            found = self._evaluate(known, self.result, wanted, result)
            return [term.astype(jnp.float32) for term in found]

        try:
            activate = functools.partial(self._activate, known)
            result, stats = fusion.fuse_with_stats(self._fused_call, x, w, activate, terms)
        except NotFusableError:
            return self._without_stats(outside, x, w, *arrays)
        types = [eqn.outvars[0].aval for eqn in self.reductions]
        return [result, *(stats[i].reshape(t.shape).astype(t.dtype) for i, t in enumerate(types))]

    def _without_stats(self, outside: Sequence[Any], x: Any, w: Any, *arrays: Any) -> list[Any]:
        known = dict(zip(outside, arrays, strict=True))
        result = self._convolve(x, w, functools.partial(self._activate, known))
        wanted = [eqn.outvars[0] for eqn in self.reductions]
        return [result, *self._evaluate(known, self.result, wanted, result)]

    def _convolve(self, x: Any, w: Any, activate: Any) -> Any:
        stopped_by = self.stopped_by
        if self.result is not self.convolution.outvars[0]:
            try:
                return fusion.fuse(self._fused_call, x, w, [], activate)
            except NotFusableError as error:
                stopped_by = str(error)
        call = dataclasses.replace(self.convolution.params["call"], stopped_by=stopped_by)
        return activate(primitive.bind(call, x, w)[0])

    @property
    def _fused_call(self) -> Call:
        call = self.convolution.params["call"].with_problem(out_dtype=self.result.aval.dtype)
        wide = np.dtype(np.float32)
        return dataclasses.replace(
            call,
            acc_dtype=wide,
            excess_precision=True,
            result_is_observed=self.is_observed,
            stopped_by=self.stopped_by,
        )

    def _activate(self, known: Values, sums: Any) -> Any:
        return self._evaluate(known, self.convolution.outvars[0], [self.result], sums)[0]

    def _evaluate(self, known: Values, var: Any, wanted: Sequence[Any], value: Any) -> list[Any]:
        """The `wanted` values if `var` has this one, by only the equations that they need."""
        known = known | {var: jnp.astype(value, var.aval.dtype)}
        missing, needed = set(wanted) - known.keys(), []
        for eqn in reversed([*self.eqns, *self.reductions]):
            if eqn.outvars[0] in missing:
                needed.append(eqn)
                missing |= set(variables(eqn.invars)) - known.keys()
        for eqn in reversed(needed):
            step(eqn, known)
        return read(wanted, known)


def _has_slope(eqn: Any) -> bool:
    return jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)


def step(eqn: Any, values: Values) -> None:
    with program.scope_of(eqn):
        values.update(zip(eqn.outvars, jaxprs.bind(eqn, read(eqn.invars, values)), strict=True))


def read(atoms: Sequence[Any], values: Values) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]
