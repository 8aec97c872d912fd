"""The primitive for one elementwise program on many arrays, which a kernel runs in one launch.

Its arguments are one job's arrays after another's. Most transformations give plain JAX.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from pallas_conv._src.compile import lowering
from pallas_conv._src.compile.operation import Operation, new_primitive
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive import plain_rules
from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.elementwise import Elementwise, Step
from pallas_conv._src.spec.foreach import ForeachSpec

foreach_p = new_primitive("pallas_foreach")


@dataclasses.dataclass(frozen=True)
class ForeachCall:
    program: Elementwise
    types: tuple[jax.ShapeDtypeStruct, ...]  # of the arguments
    interpret: bool
    algorithm: ClassVar[str] = "auto"

    def jobs[T](self, arrays: Sequence[T]) -> tuple[tuple[T, ...], ...]:
        return tuple(itertools.batched(arrays, 1 + len(self.program.operands)))

    def spec(self, target: Device) -> ForeachSpec:
        return ForeachSpec(self.program, self.jobs(self.types), target)

    def on_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        return [self.program.evaluate(Step.__call__, x, rest)[0] for x, *rest in self.jobs(arrays)]


def bind(program: Elementwise, interpret: bool, *arrays: jax.Array) -> list[jax.Array]:
    types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    return foreach_p.bind(*arrays, call=ForeachCall(program, types, interpret))


def _run(
    plan: Plan, platforms: Collection[str], call: ForeachCall, *arrays: jax.Array
) -> list[jax.Array]:
    return plan.launch(call.jobs(arrays)) if plan.kernel else call.on_xla(*arrays)


@foreach_p.def_abstract_eval
def _result_types(*avals: Any, call: ForeachCall) -> list[Any]:
    dtype = call.program.steps[-1].dtype
    return [job[0].update(dtype=dtype, weak_type=False) for job in call.jobs(avals)]


def _jvp(primals: Any, tangents: Any, *, call: ForeachCall) -> Any:
    def slope(job: Sequence[jax.Array], tangents: Sequence[Any], result: jax.Array) -> Any:
        moving = {i: each for i, each in enumerate(tangents) if not isinstance(each, ad.Zero)}
        if not moving:
            return ad.Zero(jax.typeof(result).to_tangent_aval())

        def plain(*moved: jax.Array) -> jax.Array:
            return call.on_xla(*jaxprs.replaced(job, moving, moved))[0]

        return jax.jvp(plain, [job[i] for i in moving], list(moving.values()))[1]

    results = foreach_p.bind(*primals, call=call)
    return results, list(map(slope, call.jobs(primals), call.jobs(tangents), results))


def _partly_known(trace: Any, *tracers: Any, call: ForeachCall) -> Any:
    """Splits the jobs up if any array is unknown, which must not make every result unknown."""
    if all(each.pval.is_known() for each in map(trace.to_jaxpr_tracer, tracers)):
        return trace.default_process_primitive(foreach_p, tracers, {"call": call})
    with core.set_current_trace(trace):
        return call.on_xla(*tracers)


def _batch(axis_data: Any, args: Any, dims: Any, *, call: ForeachCall) -> Any:
    if all(dim is None for dim in dims):
        results = foreach_p.bind(*args, call=call)
        return results, [None] * len(results)
    results, result_dims = [], []
    for job, own in zip(call.jobs(args), call.jobs(dims), strict=True):
        is_mapped = any(dim is not None for dim in own)
        results += jax.vmap(call.on_xla, own)(*job) if is_mapped else call.on_xla(*job)
        result_dims.append(0 if is_mapped else None)
    return results, result_dims


ad.primitive_jvps[foreach_p] = _jvp
pe.custom_partial_eval_rules[foreach_p] = _partly_known
batching.fancy_primitive_batchers[foreach_p] = _batch
plain_rules.register(foreach_p, ForeachCall.on_xla)
lowering.register(Operation(foreach_p, ForeachCall, _run))
