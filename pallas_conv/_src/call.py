"""Everything that a caller asked for, as the one parameter of the primitive."""

import dataclasses
from typing import Any

import numpy as np
from jax import lax

from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.problem import Problem


@dataclasses.dataclass(frozen=True)
class Call:
    """A problem and its epilogue, with what only the planner's caller and XLA need to know."""

    problem: Problem
    layout: lax.ConvDimensionNumbers  # the arrays keep it, so that XLA sees no extra transpose
    batch_groups: int
    precision: Any  # in lax's canonical form
    sum_dtype: np.dtype  # of the convolution before its epilogue
    final_dtype: np.dtype  # `problem.out_dtype`, unless an activation follows the primitive
    out_sharding: Any
    algorithm: str
    interpret: bool
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    unfused: str | None = None  # why the activation is not in the epilogue, if it is not

    def lax_params(self) -> dict[str, Any]:
        """The parameters of `lax.conv_general_dilated_p` for the convolution alone."""
        problem, axes = self.problem, self.problem.axes
        return {
            "window_strides": tuple(axis.stride for axis in axes),
            "padding": tuple((axis.low, axis.high) for axis in axes),
            "lhs_dilation": tuple(axis.lhs_dilation for axis in axes),
            "rhs_dilation": tuple(axis.dilation for axis in axes),
            "dimension_numbers": self.layout,
            "feature_group_count": problem.groups,
            "batch_group_count": self.batch_groups,
            "precision": self.precision,
            "preferred_element_type": None if self.sum_dtype == problem.dtype else self.sum_dtype,
            "out_sharding": self.out_sharding,
        }
