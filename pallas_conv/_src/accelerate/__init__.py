"""Moves a traced function's convolutions, and the elementwise work after them, onto the primitive.

`jit` handles the caller's arguments and `rewrite` the nested jaxprs. Each jaxpr takes
three passes: `layout` makes its convolutions channels-last, `sums` simplifies the sums over their
pixels, and `chains` fuses the work around them. One that pools takes a fourth, `pools`. In the
outermost jaxpr, `parameters` gathers the work on the weights before `chains` runs.
"""

from pallas_conv._src.accelerate.jit.function import accelerate

__all__ = ["accelerate"]
