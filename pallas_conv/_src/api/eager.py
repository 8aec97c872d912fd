"""Makes a repeated eager call cheap: it goes through `jax.jit`, with its options as the key.

So JAX's own cache decides what else matters (types, devices, meshes, configuration), and
`jax.clear_caches` empties it. Under a transformation, a function runs as it is written.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, linear_util
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from pallas_conv._src.spec import elementwise
from pallas_conv._src.spec.elementwise import tracing

type Arguments = dict[str, Any]

_ARRAYS = (type(None), jax.Array, np.ndarray, np.generic, int, float, complex)
_CONSTANTS = (type(None), str, int, np.generic, np.dtype, enum.Enum, jax.P, jax.NamedSharding)
# JAX's own functions read no state but its configuration. Any other function may.
_STATELESS = {id(f): f for lib in (jax.nn, jnp, lax) for f in vars(lib).values() if callable(f)}
_DEBUG_INFO = core.DebugInfo("pallas_conv", "activation", ("sums",), ("result",))

with jax.core.eval_context():  # this module may be imported while a function is traced
    _NOT_TRACING = core.get_opaque_trace_state()


def jit[**P, R](*array_names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compiles a function's eager calls. These parameters take arrays, and the others options."""

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        positional = inspect.getfullargspec(fn).args

        def run(options: _Options, arrays: Arguments) -> R:
            return fn(**options.values, **arrays)  # type: ignore[call-arg]

        run.__name__ = fn.__name__  # for profiles and logs
        jitted = jax.jit(run, static_argnums=0)

        def run_jitted(given: Arguments) -> R:
            arrays = {name: given.pop(name) for name in array_names if name in given}
            if not all(isinstance(array, _ARRAYS) for array in arrays.values()):
                raise TypeError("jit would take a list or the like apart")
            prologue, activation = given.get("prologue"), given.get("activation")
            if callable(prologue) and id(prologue) not in _STATELESS:
                arrays["prologue"] = _Traced.of(given.pop("prologue"), jax.typeof(arrays["x"]))
            if callable(activation) and id(activation) not in _STATELESS:
                del given["activation"]
                sums = _activation_input(fn, _Options(given), arrays).aval
                arrays["activation"] = _Traced.of(activation, sums)
            return jitted(_Options(given), arrays)

        @functools.wraps(fn)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            if core.get_opaque_trace_state() == _NOT_TRACING:
                given = dict(zip(positional, args, strict=False), **kwargs)
                try:
                    if len(given) == len(args) + len(kwargs):
                        return run_jitted(given)
                except jax.errors.JaxRuntimeError:
                    raise
                except Exception:
                    pass  # The plain call needs no key, and its errors speak of the real arguments.
            return fn(*args, **kwargs)

        return wrapper

    return decorate


class _Options:
    """Options are equal only if spelled alike: 1, 1.0 and True are not all valid strides."""

    def __init__(self, values: Arguments) -> None:
        self.values = values
        self._key = (*values, *map(_snapshot, values.values()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Options) and self._key == other._key


def _snapshot(value: Any) -> tuple[Any, ...]:
    """Returns the type and the present contents of an option."""
    if isinstance(value, _CONSTANTS) or id(value) in _STATELESS:
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *map(_snapshot, value)
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, _snapshot(value.tolist())
    if isinstance(value, type):  # a dtype, such as np.float32
        return type, value
    raise TypeError(f"a {type(value).__name__} may change unseen")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Traced:
    """What a function computes at this moment. `jit` takes its program as part of the key."""

    arrays: tuple[ArrayLike, ...]  # reshaped inside `jit`, where that costs no dispatch
    program: elementwise.Elementwise = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, activation: Callable[[jax.Array], Any], sums: Any) -> "_Traced":
        # `jax.make_jaxpr` builds a new `jit` each time, which costs as much as a short trace.
        fn = linear_util.wrap_init(lambda y: [activation(y)], debug_info=_DEBUG_INFO)
        body, _, closed_over = partial_eval.trace_to_jaxpr_dynamic(fn, [sums])
        jaxpr = core.ClosedJaxpr(body, closed_over)
        tracing.check(jaxpr)
        program, arrays = tracing.to_program(jaxpr)
        return cls(arrays, program)

    def __call__(self, sums: jax.Array) -> jax.Array:
        def compute(step: elementwise.Step, *inputs: jax.Array) -> jax.Array:
            # A bare constant would become a step for each use, and no tuned plan would match.
            return step(*inputs) if inputs else jnp.copy(step())

        operands = tracing.as_operands(self.program, self.arrays)
        [result] = self.program.evaluate(compute, sums, operands)
        return jnp.broadcast_to(result, sums.shape)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Type:
    aval: Any


@functools.partial(jax.jit, static_argnums=(0, 1))
def _activation_input(fn: Callable[..., Any], options: _Options, arrays: Arguments) -> _Type:
    """Returns the type that `fn` would pass to its activation. The unused sums are not computed."""
    seen = []

    def record(sums: jax.Array) -> jax.Array:
        seen.append(jax.typeof(sums))
        return sums

    fn(**options.values, **arrays, activation=record)
    if seen[-1].dtype != jnp.float32:
        raise TypeError("no activation is fused on such sums")
    return _Type(seen[-1])
