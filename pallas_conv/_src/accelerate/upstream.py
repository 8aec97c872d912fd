"""Looks back from each convolution's input, for the work before it that should take its layout."""

from typing import Any

from jax import lax

from pallas_conv._src.accelerate import convolutions, factors
from pallas_conv._src.accelerate.program import Program, variables
from pallas_conv._src.spec.elementwise import tracing
from pallas_conv._src.spec.joined import JOINS

_MOVES = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "gather"}


class Upstream:
    def __init__(self, flat: Program) -> None:
        # The values that reach a convolution through only elementwise work and moves.
        self.reaching: dict[Any, Any] = {}
        # Those that a group norm reshapes, and their axes in the order of channels-last.
        self.grouped: dict[Any, tuple[int, ...]] = {}
        # Those whose first two axes become a convolution's batch, as under `vmap`.
        self.batched: dict[Any, tuple[int, ...]] = {}
        for eqn in reversed(flat.eqns):
            self._pass_batch_through(eqn)
            if eqn.primitive is lax.conv_general_dilated_p and convolutions.can_replace(eqn):
                self.reaching.update(dict.fromkeys(variables(eqn.invars[:1]), eqn))
                reshape = flat.producer(eqn.invars[0], "reshape")
                if reshape and _joins_batches(reshape) and convolutions.image_order(eqn)[0] == 0:
                    self.batched[reshape.invars[0]] = convolutions.image_order(eqn)
            elif len(eqn.outvars) == 1 and (convolution := self.reaching.get(eqn.outvars[0])):
                self._pass_through(flat, eqn, convolution)

    def _pass_batch_through(self, eqn: Any) -> None:
        result = next((var for var in eqn.outvars if var in self.batched), None)
        if result is not None and (eqn.primitive.name in JOINS or tracing.is_elementwise(eqn)):
            inputs: list[Any] = variables(eqn.invars)
            for var in inputs:
                if var.aval.shape[:-1] == result.aval.shape[:-1]:
                    self.batched[var] = self.batched[result]

    def _pass_through(self, flat: Program, eqn: Any, convolution: Any) -> None:
        if tracing.is_elementwise(eqn):
            inputs = variables(eqn.invars)
        else:
            inputs = variables(eqn.invars[:1]) if eqn.primitive.name in _MOVES else []
        self.reaching.update(dict.fromkeys(inputs, convolution))

        if eqn.primitive is lax.reshape_p and inputs and _splits_channels(eqn, convolution):
            [var] = inputs
            while (cast := flat.producer(var, "convert_element_type")) and variables(cast.invars):
                [var] = cast.invars
            self.grouped[var] = convolutions.image_order(convolution)


def _joins_batches(reshape: Any) -> bool:
    before, after = reshape.invars[0].aval.shape, reshape.outvars[0].aval.shape
    if not variables(reshape.invars[:1]) or reshape.params["dimensions"]:
        return False
    return before[2:] == after[1:] and 1 not in before[:2]


def _splits_channels(reshape: Any, convolution: Any) -> bool:
    before, after = reshape.invars[0].aval.shape, reshape.outvars[0].aval.shape
    is_relabel = factors.differ_by_unit_axes(before, after)
    return before == convolution.invars[0].aval.shape and not is_relabel
