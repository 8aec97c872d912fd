"""The first pass: every convolution becomes the primitive's, channels-last.

Its result stays channels-last through all that can work in any layout, so a run of channels-first
layers is transposed once at each end, and nothing stands between a layer and its bias.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_conv._src.accelerate import convolutions, program
from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.accelerate.view import Axes, View
from pallas_conv._src.api import fusion
from pallas_conv._src.spec.epilogue import tracing
from pallas_conv._src.util import jaxprs

type Bind = Callable[[Any, Sequence[Any]], Sequence[Any]]

# Primitives that work in any layout once these parameters, which speak of axes, are permuted.
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}
_ANY_LAYOUT = _REDUCTIONS | {"pad", "slice", "rev", "concatenate", "split"}
_ANY_LAYOUT |= {"reduce_window_sum", "reduce_window_max", "reduce_window_min"}
_ANY_LAYOUT |= {"select_and_scatter_add", "select_and_gather_add"}
_FOR_EACH_AXIS = {"padding_config", "start_indices", "limit_indices", "strides", "padding"}
_FOR_EACH_AXIS |= {"window_dimensions", "window_strides", "base_dilation", "window_dilation"}


def evaluate(jaxpr: Any, args: Sequence[Any], interpret: bool, bind: Bind) -> list[Any]:
    """Runs the jaxpr. `bind` runs the equations that this pass has no rule for."""
    return [view.value() for view in _Pass(jaxpr, interpret, bind).run(map(View.of, args))]


class _Pass:
    def __init__(self, jaxpr: Any, interpret: bool, bind: Bind) -> None:
        self._program, self._interpret, self._bind = Program(jaxpr), interpret, bind
        self._views = {var: View.of(value) for var, value in self._program.constants.items()}

    def run(self, arguments: Any) -> list[View]:
        self._views.update(zip(self._program.inputs, arguments, strict=True))
        for eqn in self._program.eqns:
            with program.scope_of(eqn):
                results = self._equation(eqn, list(map(self._read, self._inputs(eqn))))
            self._views.update(zip(eqn.outvars, results, strict=True))
        return [self._read(atom) for atom in self._program.outputs]

    def _read(self, atom: Any) -> View:
        return View.of(atom.val) if isinstance(atom, core.Literal) else self._views[atom]

    def _inputs(self, eqn: Any) -> list[Any]:
        """A ReLU's gradient can test its result for its argument, which then need not be stored."""
        if eqn.primitive is lax.gt_p and self._program.is_zero(eqn.invars[1]):
            for argument in program.variables(eqn.invars[:1]):
                for reader in filter(None, self._program.readers[argument]):
                    if fusion.is_relu(reader) and reader.outvars[0] in self._views:
                        return [*reader.outvars, eqn.invars[1]]
        return eqn.invars

    def _equation(self, eqn: Any, inputs: list[View]) -> list[View]:
        if eqn.primitive is lax.conv_general_dilated_p and convolutions.can_replace(eqn):
            flip = self._program.producer(eqn.invars[1], "rev")
            unflipped = flip and (self._read(flip.invars[0]), flip.params["dimensions"])
            return [convolutions.replace(eqn, inputs[0], inputs[1], unflipped, self._interpret)]

        results = None
        if eqn.params.get("sharding") is None and eqn.params.get("out_sharding") is None:
            results = _relabel(eqn, inputs) or self._in_layout(eqn, inputs)
        if results is None:
            results = [View.of(y) for y in self._bind(eqn, [view.value() for view in inputs])]
        return self._noting_zeros(eqn, inputs, results)

    def _in_layout(self, eqn: Any, inputs: list[View]) -> list[View] | None:
        """Runs the equation in the layout of a convolution that it reads, if it can."""
        leaders = [view for view in inputs if view.leads and view.is_whole]
        if leaders and eqn.primitive.name in _ANY_LAYOUT:
            return _permuted(eqn, inputs, leaders[0].order)
        if not leaders or not tracing.is_elementwise(eqn):
            return None
        shape = eqn.outvars[0].aval.shape
        if (leader := next((view for view in leaders if view.shape == shape), None)) is None:
            return None

        arrays = [view.arranged(leader.axes) if view.shape else view.value() for view in inputs]
        if leader.is_plain or not jaxprs.callees(eqn):
            [result] = jaxprs.bind(eqn, arrays)
        elif fusion.is_relu(eqn):  # which the next pass must still know
            result = jax.nn.relu(*arrays)
        elif _has_plain_jvp(eqn):
            result = self._custom_jvp(eqn, leader.axes)(*arrays)
        else:
            return None
        return [View(result, leader.axes, shape, leads=True, context=eqn.ctx)]

    def _custom_jvp(self, eqn: Any, axes: Axes) -> Callable[..., Any]:
        """An elementwise `custom_jvp` function, which was traced for one layout, in another."""
        interpret, bind = self._interpret, self._bind  # it outlives this pass and its tracers
        types = [atom.aval for atom in eqn.invars]

        def in_layout(jaxpr: Any, arrays: Sequence[Any]) -> list[Any]:
            views = [
                View.of(array, axes, shape=aval.shape, leads=True) if aval.shape else View.of(array)
                for array, aval in zip(arrays, jaxpr.in_avals, strict=True)
            ]
            return [view.arranged(axes) for view in _Pass(jaxpr, interpret, bind).run(views)]

        def original_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return jax.jvp(lambda *args: jaxprs.bind(eqn, args)[0], primals, tangents)

        @jax.custom_jvp
        def function(*arrays: Any) -> Any:
            return in_layout(jaxprs.callees(eqn)[0], arrays)[0]

        @function.defjvp
        def _(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            jaxpr = jax.make_jaxpr(original_jvp)(types, types)
            return tuple(in_layout(jaxpr, [*primals, *tangents]))

        return function

    def _noting_zeros(self, eqn: Any, inputs: list[View], results: list[View]) -> list[View]:
        """Remembers what a zero pad was applied to, so that a convolution can read that instead."""
        if eqn.primitive.name == "pad" and self._program.is_zero(eqn.invars[1]):
            config, order = eqn.params["padding_config"], results[0].order
            if all(_only_adds_edges(*entry) for entry in config):
                unpadded = inputs[0].arranged(order), [config[axis][:2] for axis in order]
                return [dataclasses.replace(results[0], unpadded=unpadded)]
        if eqn.primitive.name == "convert_element_type" and inputs[0].unpadded:
            (array, edges), [view] = inputs[0].unpadded, inputs
            if eqn.params["sharding"] is None:
                [padded], [array] = jaxprs.bind(eqn, [view.array]), jaxprs.bind(eqn, [array])
                return [dataclasses.replace(view, array=padded, unpadded=(array, edges))]
        return results


def _relabel(eqn: Any, inputs: list[View]) -> list[View] | None:
    """The result of an equation that computes nothing, as another view of its input."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("transpose", "broadcast_in_dim", "squeeze", "reshape") or len(inputs) != 1:
        return None
    [view], shape = inputs, eqn.outvars[0].aval.shape
    if name == "broadcast_in_dim":
        return [view.moved(dict(enumerate(map(int, params["broadcast_dimensions"]))), shape)]
    order = params.get("permutation") or params.get("dimensions")
    if name == "squeeze" or order is None:
        order = range(len(view.shape))
    before = [axis for axis in order if view.shape[axis] != 1]
    after = [axis for axis, size in enumerate(shape) if size != 1]
    if [view.shape[axis] for axis in before] != [shape[axis] for axis in after]:
        return None
    return [view.moved(dict(zip(before, after, strict=True)), shape)]


def _permuted(eqn: Any, inputs: list[View], order: tuple[int, ...]) -> list[View]:
    changes: dict[str, Any] = {}
    for key, value in eqn.params.items():
        if key in _FOR_EACH_AXIS and value is not None:
            changes[key] = tuple(value[axis] for axis in order)
        elif key in ("axes", "dimensions"):
            changes[key] = tuple(sorted(map(order.index, value)))
        elif key in ("axis", "dimension"):
            changes[key] = order.index(value)
    arrays = [view.arranged(order) if view.shape else view.value() for view in inputs]
    if eqn.primitive.name in _REDUCTIONS:
        kept = [axis for axis in order if axis not in eqn.params["axes"]]
        order = tuple(map(sorted(kept).index, kept))
    results = jaxprs.bind(eqn, arrays, **changes)
    return [View.of(result, order, leads=True, context=eqn.ctx) for result in results]


def _has_plain_jvp(eqn: Any) -> bool:
    """Whether this is a `custom_jvp` whose rule takes and gives nothing but arrays."""
    params = jaxprs.parameters(eqn)
    return (
        jaxprs.name(eqn) == "custom_jvp_call"
        and not (params["symbolic_zeros"] or params.get("num_consts"))
        and all(
            jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in (*eqn.invars, *eqn.outvars)
        )
    )


def _only_adds_edges(low: Any, high: Any, interior: Any) -> bool:
    sizes = low, high, interior
    return not any(map(jax.export.is_symbolic_dim, sizes)) and min(sizes) >= 0 and interior == 0
