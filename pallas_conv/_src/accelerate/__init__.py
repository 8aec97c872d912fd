"""Moves a traced function's convolutions, and the elementwise work after them, onto the primitive.

`specialisation` handles the caller's arguments and `rewrite` the nested jaxprs. Each jaxpr takes
two passes: `layout` makes its convolutions channels-last, and `chains` fuses what follows them.
One that pools takes a third, `pools`.
"""

from pallas_conv._src.accelerate.function import accelerate

__all__ = ["accelerate"]
