"""Finds the values that are sensitive to rounding: what follows could tell how they were rounded.

A kernel computes in float32 where a 16-bit model rounds after each step. It may not for these.
"""

from jax.extend import core

from pallas_conv._src.accelerate.fusion.memory import Memory
from pallas_conv._src.accelerate.graph import Graph, Value
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import roundings


def sensitive_values(graph: Graph, memory: Memory) -> set[Value]:
    """Returns the values that lead to a comparison, a conversion or the like before any layer."""
    sensitive = set[Value]()
    for node in reversed(graph.nodes):
        if node.is_layer or node.name == "dot_general":
            continue
        passes_it_on = node not in memory.assigned and not sensitive.isdisjoint(node.outputs)
        inner = jaxprs.equations(*jaxprs.callees(node.eqn)) if node.is_call else ()
        if passes_it_on or any(map(_can_tell, (node.eqn, *inner))):
            sensitive.update(node.inputs)
    return sensitive


def _can_tell(eqn: core.JaxprEqn) -> bool:
    sources = [atom for atom in eqn.invars if isinstance(atom, core.Var)]
    if not sources or len(eqn.outvars) != 1:
        return False
    before, after = (getattr(var.aval, "dtype", None) for var in (sources[0], *eqn.outvars))
    if before is None or after is None or before not in FLOATS:
        return False
    if after in FLOATS and after.itemsize > before.itemsize:  # as a norm widens it
        return False
    return roundings.can_tell(eqn.primitive.name, before, after)
