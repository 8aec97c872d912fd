"""Runs a pad, a slice, a concatenation or pooling in a convolution's layout.

Each works in any layout once its parameters, which speak of axes, are rearranged to match.
"""

from collections.abc import Sequence
from typing import Any

from pallas_conv._src.accelerate import factors
from pallas_conv._src.accelerate.factors import Factors
from pallas_conv._src.accelerate.view import View
from pallas_conv._src.jax_compat import jaxprs

NAMES = frozenset(
    {"pad", "slice", "rev", "concatenate", "split"}
    | {"reduce_window_sum", "reduce_window_max", "reduce_window_min"}
    | {"select_and_scatter_add", "select_and_gather_add"}
)
# The parameters that have an entry for each axis, and the entry that leaves its axis alone.
_NEUTRAL: dict[str, Any] = {
    "padding_config": (0, 0, 0),
    "start_indices": 0,
    "limit_indices": None,  # the axis's length
    "strides": 1,
    "padding": (0, 0),
    "window_dimensions": 1,
    "window_strides": 1,
    "base_dilation": 1,
    "window_dilation": 1,
}


def run(eqn: Any, inputs: Sequence[View], leader: View) -> list[View]:
    layout = _layout(leader, _touched(eqn))
    changes: dict[str, Any] = {}
    for key, value in eqn.params.items():
        if key in _NEUTRAL and value is not None:
            changes[key] = tuple(
                value[each] if isinstance(each, int) else _neutral(key, *factors.shape_of([each]))
                for each in layout
            )
        elif key == "dimensions":
            changes[key] = tuple(sorted(map(layout.index, map(int, value))))
        elif key in ("axis", "dimension"):
            changes[key] = layout.index(int(value))
    arrays = [view.arranged(layout) if view.shape else view.value() for view in inputs]
    return [
        View.laid_out(array, layout, var.aval.shape, leads=True, context=eqn.ctx)
        for array, var in zip(jaxprs.bind(eqn, arrays, **changes), eqn.outvars, strict=True)
    ]


def _layout(leader: View, touched: set[int]) -> list[int | Factors]:
    """The leader's own, as with the merged batch of `vmap`, if each touched axis is alone in it."""
    alone = {each[0].axis for each in leader.axes if len(each) == 1}
    if not touched <= alone:
        return list(leader.order)
    return [each[0].axis if each and each[0].axis in touched else each for each in leader.axes]


def _touched(eqn: Any) -> set[int]:
    """The axes along which the equation does anything."""
    touched, shape = set[int](), eqn.invars[0].aval.shape
    for key, value in eqn.params.items():
        if key in _NEUTRAL and value is not None:
            touched |= {i for i, entry in enumerate(value) if entry != _neutral(key, shape[i])}
        elif key == "dimensions":
            touched |= set(map(int, value))
        elif key in ("axis", "dimension"):
            touched.add(int(value))
    return touched


def _neutral(key: str, length: int) -> Any:
    return length if key == "limit_indices" else _NEUTRAL[key]
