"""A small compiler, which moves a function's layers and the work around them onto the kernels.

`jit/` traces the caller's function, `graph/` holds the trace, and `passes.py` lists the rewrites.
docs/architecture.md follows one program through them.
"""

from pallas_conv._src.accelerate.jit.function import accelerate

__all__ = ["accelerate"]
