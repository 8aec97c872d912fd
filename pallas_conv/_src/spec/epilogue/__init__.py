"""The elementwise work that a kernel does on its accumulator before it stores it."""

from pallas_conv._src.spec.epilogue.program import Epilogue, Operand, Step
from pallas_conv._src.spec.epilogue.tracing import NotFusableError, from_jaxpr, to_jaxpr, trace

__all__ = ["Epilogue", "NotFusableError", "Operand", "Step", "from_jaxpr", "to_jaxpr", "trace"]
