"""Runs a convolution and the equations around it as one call of the primitive."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from pallas_conv._src.accelerate import operands, program
from pallas_conv._src.accelerate.moments import is_moments
from pallas_conv._src.accelerate.program import variables
from pallas_conv._src.accelerate.prologues import Prologue
from pallas_conv._src.api import deferred, fusion
from pallas_conv._src.api.deferred import Deferred
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.primitive import primitive, taylor
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.spec import joined
from pallas_conv._src.spec.elementwise import NotFusableError, moments
from pallas_conv._src.spec.elementwise.moments import Moments

type Values = MutableMapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class Layer:
    convolution: Any
    prologues: Mapping[Any, Prologue]  # by the input that each computes
    eqns: Sequence[Any]  # all that the epilogue and the stats need, in the program's order
    results: Sequence[Any]  # the variables that the kernel stores. The rest follow from the first
    reductions: Sequence[Any] = ()  # the equations that become stats
    stopped_by: str | None = None
    is_observed: bool = False  # whether later operations could tell how a result was rounded

    def run(self, values: Values) -> Values:
        """The values of the results and of the reductions."""
        values = collections.ChainMap({}, values)
        for eqn in self._small_eqns:
            step(eqn, values)
        arrays = read(self._arguments, values)
        with program.scope_of(self.convolution):
            if len(self._outputs) == 1 and not self._is_weight_gradient:
                return {self.results[0]: self._with_one_result(*arrays)[0]}
            fused = jax.custom_jvp(self._fused)
            fused.defjvp(self._jvp, symbolic_zeros=True)
            return dict(zip(self._outputs, fused(*arrays), strict=True))

    @functools.cached_property
    def _small_eqns(self) -> list[Any]:
        """Work on vectors that the program has yet to reach. It is done once, outside."""
        size = self.results[0].aval.size
        return [e for e in self.eqns if not _is_join(e) and e.outvars[0].aval.size != size]

    @functools.cached_property
    def _inner_eqns(self) -> list[Any]:
        small = set(map(id, self._small_eqns))
        return [eqn for eqn in self.eqns if id(eqn) not in small or _is_view(eqn)]

    @functools.cached_property
    def _arguments(self) -> list[Any]:
        atoms = []
        for atom in self.convolution.invars:
            eqns = self._prologue(atom).eqns
            atoms += _inputs(eqns) if eqns else [atom]
        return atoms + outside(self.convolution, self._inner_eqns)

    @property
    def _outputs(self) -> list[Any]:
        return [*self.results, *(eqn.outvars[0] for eqn in self.reductions)]

    @property
    def _is_weight_gradient(self) -> bool:
        return self._call.problem.computes == "dw"

    def _prologue(self, atom: Any) -> Prologue:
        return self.prologues.get(atom, Prologue([])) if variables([atom]) else Prologue([])

    def _unpack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Values]:
        """From the values of `_arguments`: the two inputs, and all that the epilogue reads."""
        rest, sides = iter(arrays), []
        for atom in self.convolution.invars:
            prologue = self._prologue(atom)
            if not prologue.eqns:
                sides.append(next(rest))
                continue
            own = [next(rest) for _ in _inputs(prologue.eqns)]
            compute = functools.partial(_compute, prologue.eqns, atom)
            sides.append(Deferred.of(compute, *own, readers=prologue.readers))
        known = dict(zip(outside(self.convolution, self._inner_eqns), rest, strict=True))
        return sides[0], sides[1], known

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """Under a derivative all but the first result is XLA's, so the equations' own rules hold.

        Zeros stay symbolic. An array of them costs a convolution, and gives NaN at a steep slope.
        """
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def plain(*moved: Any) -> list[Any]:
            return self._with_one_result(*jaxprs.replaced(primals, moving, moved))

        results, slopes = jax.jvp(plain, [primals[i] for i in moving], list(moving.values()))
        reached = set(variables([self._arguments[i] for i in moving]))
        before = [eqn for prologue in self.prologues.values() for eqn in prologue.eqns]
        for eqn in (*before, self.convolution, *self._inner_eqns, *self.reductions):
            if _has_slope(eqn) and reached & set(variables(eqn.invars)):
                reached.update(eqn.outvars)
        return results, [
            slope if var in reached else SymbolicZero(jax.typeof(slope))
            for var, slope in zip(self._outputs, slopes, strict=True)
        ]

    def _fused(self, *arrays: Any) -> list[Any]:
        taylor.resume_jet()
        x, w, known = self._unpack(arrays)
        if self._is_weight_gradient:
            call = dataclasses.replace(self._call, excess_precision=True)
            return deferred.bind(call, x, w)

        def terms(result: Any) -> list[Any]:
            wanted = [eqn.invars[0] for eqn in self.reductions]
            found = self._evaluate(known, self.results[0], wanted, result)
            return [term.astype(jnp.float32) for term in found]

        activate = functools.partial(
            self._evaluate, known, self.convolution.outvars[0], self.results
        )
        per_image = any(map(_is_per_image, self.reductions))
        has_moments = any(map(is_moments, self.reductions))
        try:
            outputs = fusion.fuse_several(
                self._fused_call, x, w, activate, terms, per_image, has_moments
            )
        except NotFusableError:
            return self._with_one_result(*arrays)
        results = outputs[: len(self.results)]
        return results + [_stat(eqn, outputs[-1], i) for i, eqn in enumerate(self.reductions)]

    def _with_one_result(self, *arrays: Any) -> list[Any]:
        x, w, known = self._unpack(arrays)
        first, *rest = self._outputs

        def activate(sums: Any) -> Any:
            return self._evaluate(known, self.convolution.outvars[0], [first], sums)[0]

        result = self._convolve(x, w, activate)
        return [result, *self._evaluate(known, first, rest, result)]

    def _convolve(self, x: Any, w: Any, activate: Any) -> Any:
        stopped_by = self.stopped_by
        is_bare = self.results[0] is self.convolution.outvars[0] and not isinstance(x, Deferred)
        if not is_bare and not self._is_weight_gradient:
            try:
                return fusion.fuse(self._fused_call, x, w, [], activate)
            except NotFusableError as error:
                stopped_by = str(error)
        call = dataclasses.replace(self._call, stopped_by=stopped_by)
        return activate(primitive.bind(call, deferred.computed(x), deferred.computed(w))[0])

    @functools.cached_property
    def _call(self) -> Call:
        reasons = (prologue.stopped_by for prologue in self.prologues.values())
        reason = next(filter(None, reasons), None)
        return dataclasses.replace(self.convolution.params["call"], prologue_stopped_by=reason)

    @property
    def _fused_call(self) -> Call:
        return dataclasses.replace(
            self._call.with_problem(out_dtype=self.results[0].aval.dtype),
            acc_dtype=np.dtype(np.float32),
            excess_precision=True,
            result_is_observed=self.is_observed,
            stopped_by=self.stopped_by,
        )

    def _evaluate(self, known: Values, var: Any, wanted: Sequence[Any], value: Any) -> list[Any]:
        """The `wanted` values if `var` has this one, by only the equations that they need."""
        known = {**known, var: jnp.astype(value, var.aval.dtype)}
        missing, needed = set(wanted) - known.keys(), []
        for eqn in reversed([*self._inner_eqns, *self.reductions]):
            if not missing.isdisjoint(eqn.outvars):
                needed.append(eqn)
                missing |= set(variables(eqn.invars)) - known.keys()
        for eqn in reversed(needed):
            step(eqn, known)
        return read(wanted, known)


def outside(convolution: Any, eqns: Sequence[Any]) -> list[Any]:
    """The variables that an epilogue of these equations reads."""
    return [var for var in _inputs(eqns) if var not in convolution.outvars]


def _inputs(eqns: Sequence[Any]) -> list[Any]:
    inside = {var for eqn in eqns for var in eqn.outvars}
    read_vars = (var for eqn in eqns for var in variables(eqn.invars))
    return list(dict.fromkeys(var for var in read_vars if var not in inside))


def _compute(eqns: Sequence[Any], wanted: Any, *arrays: Any) -> Any:
    values = dict(zip(_inputs(eqns), arrays, strict=True))
    for eqn in eqns:
        step(eqn, values)
    return values[wanted]


def _stat(reduction: Any, stats: Any, row: int) -> Any:
    """Returns a reduction's value, from its row of a kernel's stats.

    If another of them is for each image, so are this one's rows, and the images are added up.
    """
    aval = reduction.outvars[0].aval
    if is_moments(reduction):
        value = stats[row:]
        if value.size != aval.size:
            value = jnp.stack(Moments(*value).merged_along(0))
    else:
        value = stats[row]
        if value.size != aval.size:
            value = value.sum(0)
    return value.reshape(aval.shape).astype(aval.dtype)


def _is_per_image(reduction: Any) -> bool:
    rows = moments.ROWS if is_moments(reduction) else 1
    return reduction.outvars[0].aval.size != rows * reduction.invars[0].aval.shape[-1]


def _is_join(eqn: Any) -> bool:
    return eqn.primitive.name in joined.JOINS


def _is_view(eqn: Any) -> bool:
    return eqn.primitive.name in operands.VIEWS


def _has_slope(eqn: Any) -> bool:
    return jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)


def step(eqn: Any, values: Values) -> None:
    with program.scope_of(eqn):
        values.update(zip(eqn.outvars, jaxprs.bind(eqn, read(eqn.invars, values)), strict=True))


def read(atoms: Sequence[Any], values: Values) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]
