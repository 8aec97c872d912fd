"""The primitive for one elementwise program on many arrays, which a kernel runs in one launch.

Its arguments are one job's arrays after another's. Most transformations give plain JAX.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.kernels import registry
from pallas_conv._src.primitive import plain_rules
from pallas_conv._src.primitive.building.modules import Function, Request
from pallas_conv._src.spec.device import Device, why_auto_is_off
from pallas_conv._src.spec.elementwise import Elementwise, Step

foreach_p = core.Primitive("pallas_foreach")
foreach_p.multiple_results = True


def bind(program: Elementwise, interpret: bool, *arrays: jax.Array) -> list[jax.Array]:
    return foreach_p.bind(*arrays, program=program, interpret=interpret)


def on_xla(program: Elementwise, *arrays: jax.Array) -> list[jax.Array]:
    return [program.evaluate(Step.__call__, x, rest)[0] for x, *rest in _jobs(program, arrays)]


def on_kernel(program: Elementwise, interpret: bool, *arrays: jax.Array) -> list[jax.Array]:
    from pallas_conv._src.kernels import foreach  # which needs the kernels to be on

    return foreach.run(program, _jobs(program, arrays), interpret)


@dataclasses.dataclass(frozen=True)
class ForeachRequest(Request):
    program: Elementwise

    @classmethod
    def of(
        cls, program: Elementwise, device: Device, avals: Iterable[Any], parameters: Any
    ) -> Self:
        return cls._of(device, avals, parameters, program=program)

    def function(self) -> Function:
        return functools.partial(on_kernel, self.program, False)


def has_kernel(device: Device) -> bool:
    return device.architecture is not None and not (registry.why_off or why_auto_is_off())


def _jobs[T](program: Elementwise, arrays: Sequence[T]) -> list[tuple[T, ...]]:
    return list(itertools.batched(arrays, 1 + len(program.operands)))


_compiled = jax.jit(bind, static_argnums=(0, 1))


@foreach_p.def_impl
def _run_eagerly(*arrays: jax.Array, program: Elementwise, interpret: bool) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(program, interpret, *arrays)


@foreach_p.def_abstract_eval
def _result_types(*avals: Any, program: Elementwise, interpret: bool) -> list[Any]:
    dtype = program.steps[-1].dtype
    return [job[0].update(dtype=dtype, weak_type=False) for job in _jobs(program, avals)]


def _jvp(primals: Any, tangents: Any, *, program: Elementwise, interpret: bool) -> Any:
    def slope(job: Sequence[jax.Array], tangents: Sequence[Any], result: jax.Array) -> Any:
        moving = {i: each for i, each in enumerate(tangents) if not isinstance(each, ad.Zero)}
        if not moving:
            return ad.Zero(jax.typeof(result).to_tangent_aval())

        def plain(*moved: jax.Array) -> jax.Array:
            return on_xla(program, *jaxprs.replaced(job, moving, moved))[0]

        return jax.jvp(plain, [job[i] for i in moving], list(moving.values()))[1]

    results = bind(program, interpret, *primals)
    return results, list(map(slope, _jobs(program, primals), _jobs(program, tangents), results))


def _partly_known(trace: Any, *tracers: Any, program: Elementwise, interpret: bool) -> Any:
    """One unknown array must not make every result unknown."""
    if all(each.pval.is_known() for each in map(trace.to_jaxpr_tracer, tracers)):
        params = {"program": program, "interpret": interpret}
        return trace.default_process_primitive(foreach_p, tracers, params)
    with core.set_current_trace(trace):
        return on_xla(program, *tracers)


def _batch(axis_data: Any, args: Any, dims: Any, *, program: Elementwise, interpret: bool) -> Any:
    if all(dim is None for dim in dims):
        results = bind(program, interpret, *args)
        return results, [None] * len(results)
    results, places = [], []
    for job, own in zip(_jobs(program, args), _jobs(program, dims), strict=True):
        plain, is_mapped = functools.partial(on_xla, program), any(d is not None for d in own)
        results += jax.vmap(plain, own)(*job) if is_mapped else plain(*job)
        places.append(0 if is_mapped else None)
    return results, places


ad.primitive_jvps[foreach_p] = _jvp
pe.custom_partial_eval_rules[foreach_p] = _partly_known
batching.fancy_primitive_batchers[foreach_p] = _batch
plain_rules.register(foreach_p, lambda *arrays, program, interpret: on_xla(program, *arrays))
