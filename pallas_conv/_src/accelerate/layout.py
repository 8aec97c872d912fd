"""The first pass: every convolution becomes the primitive's, channels-last.

Its result keeps that shape through all that can work in any layout, whatever transposes and
reshapes the model has. So a run of channels-first layers is transposed once at each end, and
nothing stands between a layer and its bias or its group norm.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_conv._src.accelerate import (
    axiswise,
    convolutions,
    factors,
    pads,
    program,
    reductions,
    resize,
)
from pallas_conv._src.accelerate.factors import Axes
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.accelerate.upstream import Upstream
from pallas_conv._src.accelerate.view import Summed, Unpadded, View
from pallas_conv._src.api import rules
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import tracing
from pallas_conv._src.spec.problem import PaddingMode

type Bind = Callable[[Any, Sequence[Any]], Sequence[Any]]

_RELABELS = ("transpose", "broadcast_in_dim", "squeeze", "reshape")


def evaluate(jaxpr: Any, args: Sequence[Any], options: Options, bind: Bind) -> list[Any]:
    """Runs the jaxpr. `bind` runs the equations that this pass has no rule for."""
    return [view.value() for view in _Pass(jaxpr, options, bind).run(map(View.of, args))]


class _Pass:
    def __init__(self, jaxpr: Any, options: Options, bind: Bind) -> None:
        self._program, self._options, self._bind = Program(jaxpr), options, bind
        self._upstream = Upstream(self._program)
        self._views: dict[Any, View] = {}

    def run(self, arguments: Any) -> list[View]:
        constants = self._program.constants
        self._write(constants, map(View.of, constants.values()))
        self._write(self._program.inputs, arguments)
        for eqn in self._program.eqns:
            with program.scope_of(eqn):
                inputs = list(map(self._read, self._inputs(eqn)))
                self._write(eqn.outvars, self._equation(eqn, inputs))
        return [self._read(atom) for atom in self._program.outputs]

    def _write(self, variables: Iterable[Any], views: Iterable[View]) -> None:
        for var, view in zip(variables, views, strict=True):
            if var in self._upstream.grouped and view.is_whole and not view.leads:
                view = dataclasses.replace(view.held_as(self._upstream.grouped[var]), leads=True)
            if var in self._upstream.batched and view.is_whole and not view.leads:
                view = _as_one_batch(view, self._upstream.batched[var])
            if view.summed and len(self._program.readers[var]) > 1:  # it would run twice
                view = dataclasses.replace(view, summed=None)
            self._views[var] = view

    def _read(self, atom: Any) -> View:
        return View.of(atom.val) if isinstance(atom, core.Literal) else self._views[atom]

    def _inputs(self, eqn: Any) -> list[Any]:
        """A ReLU's gradient can test its result for its argument, which then need not be stored."""
        if eqn.primitive is lax.gt_p and self._program.is_zero(eqn.invars[1]):
            for argument in program.variables(eqn.invars[:1]):
                for reader in filter(None, self._program.readers[argument]):
                    if rules.is_relu(reader) and reader.outvars[0] in self._views:
                        return [*reader.outvars, eqn.invars[1]]
        return eqn.invars

    def _equation(self, eqn: Any, inputs: list[View]) -> list[View]:
        if eqn.primitive is lax.conv_general_dilated_p and convolutions.can_replace(eqn):
            flip = self._program.producer(eqn.invars[1], "rev")
            unflipped = flip and (self._read(flip.invars[0]), flip.params["dimensions"])
            return [convolutions.replace(eqn, inputs[0], inputs[1], unflipped, self._options)]

        eqn, results = _without_idle_sharding(eqn), None
        if eqn.params.get("sharding") is None and eqn.params.get("out_sharding") is None:
            results = self._relabel(eqn, inputs) or self._in_layout(eqn, inputs)
        if results is None:
            results = [View.of(y) for y in self._bind(eqn, [view.value() for view in inputs])]
        results = self._noting_pad(eqn, inputs, results)
        if eqn.primitive is lax.convert_element_type_p:
            before = self._before_cast(eqn, inputs[0], results[0])
            return [dataclasses.replace(results[0], before_cast=before)]
        return results

    def _before_cast(self, cast: Any, source: View, result: View) -> Any:
        """Returns the floats that a result's bits come from, into which upsampling may fold."""
        before, after = cast.invars[0].aval.dtype, cast.outvars[0].aval.dtype
        if not {before, after} <= FLOATS or source.axes != result.axes:
            return None
        if source.before_cast is not None and source.before_cast.dtype.itemsize < 4:
            return source.before_cast
        readers = filter(None, self._program.readers[cast.outvars[0]])
        if after.itemsize < before.itemsize and any(map(tracing.is_elementwise, readers)):
            return None  # they could tell the rounding, as `w - w.astype(bfloat16)` does
        return source.array if cast.invars[0].aval.shape else None

    def _relabel(self, eqn: Any, inputs: list[View]) -> list[View] | None:
        """The result of an equation that computes nothing, as another view of its input."""
        name, params = eqn.primitive.name, eqn.params
        if name == "gather" and self._is_near_a_layer(inputs[0], *eqn.outvars):
            found = resize.repeated_axis(self._program, eqn)
            return [inputs[0].repeated(*found)] if found else None
        if name not in _RELABELS or len(inputs) != 1:
            return None
        [view], [var] = inputs, eqn.outvars
        if name == "broadcast_in_dim":
            places = dict(enumerate(map(int, params["broadcast_dimensions"])))
            return [view.moved(places, var.aval.shape)]
        if name != "squeeze" and (order := params.get("permutation") or params.get("dimensions")):
            view = view.transposed(order)
        result = view.with_unit_axes(var.aval.shape)
        if result is None and self._is_near_a_layer(view, var):
            result = view.reshaped(var.aval.shape)
        return [result] if result else None

    def _is_near_a_layer(self, source: View, var: Any) -> bool:
        return (source.leads and len(source.axes) > 2) or var in self._upstream.reaching

    def _in_layout(self, eqn: Any, inputs: list[View]) -> list[View] | None:
        """Runs the equation in the layout of a convolution that it reads, if it can."""
        name = eqn.primitive.name
        if name in reductions.OPERATIONS:
            source, axes = reductions.merged(self._program, eqn)
            return _reduced(eqn, reductions.OPERATIONS[name], self._read(source), axes)
        if name == "scatter-add" and inputs[2].leads:
            return self._sum_of_repeats(eqn, inputs[2])
        if name in axiswise.NAMES:
            leader = _intact(_leader(inputs))
            return axiswise.run(eqn, inputs, leader) if leader else None
        is_near = any(view.leads for view in inputs)
        is_near |= any(var in self._upstream.reaching for var in eqn.outvars)
        return self._elementwise(eqn, inputs) if is_near and tracing.is_elementwise(eqn) else None

    def _sum_of_repeats(self, scatter: Any, updates: View) -> list[View] | None:
        if (found := resize.repeated_axis(self._program, scatter)) is None:
            return None
        (axis, count), shape = found, scatter.outvars[0].aval.shape
        runs = updates.reshaped((*shape[: axis + 1], count, *shape[axis + 1 :]))
        return _reduced(scatter, lax.reduce_sum, runs, [axis + 1]) if runs else None

    def _elementwise(self, eqn: Any, inputs: list[View]) -> list[View] | None:
        shape = eqn.outvars[0].aval.shape
        large = [view for view in inputs if view.shape == shape]
        leader = _before_repeating(eqn, inputs) or _leader(large)
        # After a pixel shuffle, another whole array would have to be shuffled back.
        if leader and any(view.is_whole and view.axes != leader.axes for view in large):
            leader = _intact(leader)
        if leader is None:
            return None

        arrays = [view.operand_for(leader) for view in inputs]
        if leader.is_plain or not jaxprs.callees(eqn):
            [result] = jaxprs.bind(eqn, arrays)
        elif rules.is_relu(eqn):  # which the next pass must still know
            result = jax.nn.relu(*arrays)
        elif _has_plain_jvp(eqn):
            result = self._custom_jvp(eqn, leader.axes)(*arrays)
        else:
            return None
        summed = _summed_through(eqn, inputs)
        return [View(result, leader.axes, shape, leader.leads, summed=summed, context=eqn.ctx)]

    def _custom_jvp(self, eqn: Any, axes: Axes) -> Callable[..., Any]:
        """An elementwise `custom_jvp` function, which was traced for one layout, in another."""
        options, bind = self._options, self._bind  # it outlives this pass and its tracers
        types = [atom.aval for atom in eqn.invars]

        def in_layout(jaxpr: Any, arrays: Sequence[Any]) -> list[Any]:
            views = [
                View(array, axes, aval.shape, leads=True) if aval.shape else View.of(array)
                for array, aval in zip(arrays, jaxpr.in_avals, strict=True)
            ]
            return [view.arranged(axes) for view in _Pass(jaxpr, options, bind).run(views)]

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

    def _noting_pad(self, eqn: Any, inputs: list[View], results: list[View]) -> list[View]:
        """Remembers what a pad was applied to, so that a convolution can read that instead."""
        if pad := self._pad(eqn):
            unpadded = _unpadded(self._read(pad.source), results[0], pad)
            return [dataclasses.replace(results[0], unpadded=unpadded)]
        if eqn.primitive.name == "convert_element_type" and (inner := inputs[0].unpadded):
            [view] = inputs
            if eqn.params["sharding"] is None:
                [padded], [array] = jaxprs.bind(eqn, [view.array]), jaxprs.bind(eqn, [inner.array])
                return [
                    dataclasses.replace(view, array=padded, unpadded=inner._replace(array=array))
                ]
        return results

    def _pad(self, eqn: Any) -> pads.Pad | None:
        if eqn.primitive.name == "concatenate" and eqn.outvars[0] in self._upstream.reaching:
            return pads.find(self._program, eqn.outvars[0])
        if eqn.primitive.name == "pad" and self._program.is_zero(eqn.invars[1]):
            config, source = eqn.params["padding_config"], eqn.invars[0]
            if all(_only_adds_edges(*entry) for entry in config) and 0 not in source.aval.shape:
                edges = [(int(low), int(high)) for low, high, _ in config]
                return pads.Pad(source, edges, PaddingMode.ZEROS)
        return None


def _as_one_batch(view: View, order: Sequence[int]) -> View:
    """With its first two axes held as one. `order` is that of the axes after they are joined."""
    maps, images, *rest = view.shape
    if (joined := view.reshaped((maps * images, *rest))) is None:
        return view
    held = dataclasses.replace(joined.held_as(order), leads=True)
    return held.reshaped(view.shape) or view


def _without_idle_sharding(eqn: Any) -> Any:
    """A gradient's casts and reshapes name a sharding even where no mesh axis is explicit."""
    if eqn.primitive.name not in (*_RELABELS, "convert_element_type", "reduce_sum"):
        return eqn
    key = "sharding" if "sharding" in eqn.params else "out_sharding"
    mesh = getattr(eqn.params.get(key), "mesh", None)
    is_idle = isinstance(mesh, jax.sharding.AbstractMesh) and not mesh.explicit_axes
    return eqn.replace(params=eqn.params | {key: None}) if is_idle else eqn


def _leader(views: Sequence[View]) -> View | None:
    """The one whose layout work on all of these should keep."""
    leaders = [view for view in views if view.leads and (view.is_whole or view.is_upsampled)]
    leader = min(leaders, key=lambda view: (view.is_upsampled, not view.is_intact), default=None)
    return leader.filled() if leader and leader.is_upsampled else leader


def _before_repeating(eqn: Any, inputs: Sequence[View]) -> View | None:
    """A broadcast or upsampled input, if all the others repeat wherever it does."""
    if jaxprs.callees(eqn) and not rules.is_relu(eqn):  # its derivative could be anything
        return None
    needed = [factor for view in inputs for factor in factors.flat(view.axes)]
    for view in inputs:
        if view.shape == eqn.outvars[0].aval.shape and not view.is_whole:
            held = factors.flat(view.axes)
            if all(any(own.contains(factor) for own in held) for factor in needed):
                return view
    return None


def _reduced(eqn: Any, operation: Any, view: View, axes: Collection[int]) -> list[View] | None:
    if (leader := _leader([view])) is None:
        return None
    aval = eqn.outvars[0].aval
    result = reductions.reduce(operation, leader, axes, aval.shape)
    if result.array.dtype != aval.dtype:  # there was a cast between two stages that are now one
        result = dataclasses.replace(result, array=result.array.astype(aval.dtype), summed=None)
    return [dataclasses.replace(result, context=eqn.ctx)]


def _summed_through(eqn: Any, inputs: Sequence[View]) -> Summed | None:
    """A cast of a `dx`, or a sum of two, may as well follow the sum over repeated pixels."""
    parts = [view.summed for view in inputs if view.summed and view.axes == inputs[0].axes]
    is_linear = eqn.primitive.name in ("convert_element_type", "add_any")
    is_float = is_linear and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    if not is_float or len(parts) < len(inputs):
        return None

    def summed(counts: Sequence[int]) -> Any:
        arrays = [part(counts) for part in parts]
        return None if any(array is None for array in arrays) else jaxprs.bind(eqn, arrays)[0]

    return summed


def _intact(view: View | None) -> View | None:
    """The view with each axis in one piece, unless it then has no convolution's rank."""
    if view is None or view.is_intact:
        return view
    return view.held_as(view.order) if len(view.axes) == len(view.shape) else None


def _unpadded(source: View, padded: View, pad: pads.Pad) -> Unpadded:
    """The source in the layout of its padded copy, and the padding along each axis of that."""
    layout: list[Any] = []
    edges = []
    for each in padded.axes:
        pair = pad.edges[each[0].axis] if each else (0, 0)
        layout.append(each[0].axis if any(pair) else each)
        edges.append(pair)
    return Unpadded(source.arranged(layout), edges, pad.mode)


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
