"""What no kernel takes, whichever algorithm is asked for."""

import math

import jax
import numpy as np

from pallas_conv._src.kernels.rewrites import upsampling
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.problem import MAX_ELEMENTS, Axis
from pallas_conv._src.spec.spec import Spec

_INT32 = np.dtype(np.int32)
_BYTES = frozenset({np.dtype(np.int8), np.dtype(np.uint8)})
_MAX_PHASES = 4096  # along an axis. Planning looks at each one.


def why_no_kernel(spec: Spec) -> str | None:
    problem, device = spec.problem, spec.device
    sizes = [problem.batch, problem.channels, problem.features, problem.groups]
    sizes += [size for axis in problem.axes for size in vars(axis).values()]
    if not device.architecture:
        return device.why_no_kernel
    if problem.dtype not in device.architecture.dtypes:
        *others, last = device.architecture.dtypes
        here = "" if device.hopper else f"on {device.name} "
        taken = f"{', '.join(map(str, others))} and {last}"
        return f"{here}the kernels take {taken}, not {problem.dtype}"
    results = FLOATS | ({_INT32} | _BYTES if problem.dtype in _BYTES else {problem.dtype})
    if problem.out_dtype not in results:
        return f"the kernels do not turn {problem.dtype} into {problem.out_dtype}"
    if problem.dtype in _BYTES and problem.computes == "dw":
        return "the kernels have no weight gradient in integers"
    if not 1 <= len(problem.axes) <= 3:
        return f"the kernels take one to three spatial axes, not {len(problem.axes)}"
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the kernels need static shapes, and these are symbolic"
    elements = list(map(math.prod, (problem.x_shape, problem.w_shape, problem.y_shape)))
    if 0 in elements:
        return "an array is empty"
    if max(elements) > MAX_ELEMENTS:
        return "an array has 2³¹ elements or more"
    if reason := upsampling.why_not(problem):
        return reason
    axes = list(map(upsampling.folded_axis, problem.axes))
    if max(map(_reach, axes)) > MAX_ELEMENTS:
        return "an axis with its padding, its window and its stride is 2³¹ long or more"
    spacing = {"y": "lhs_dilation", "dx": "stride"}.get(problem.computes)
    if spacing and max(getattr(axis, spacing) for axis in axes) > _MAX_PHASES:
        return f"the {spacing} is over {_MAX_PHASES}"
    return None


def _reach(axis: Axis) -> int:
    """Returns a bound on every coordinate along an axis, in the convolution and its adjoint."""
    padded = axis.size * axis.lhs_dilation + abs(axis.low) + abs(axis.high)
    return padded + axis.taps * axis.dilation + axis.stride
