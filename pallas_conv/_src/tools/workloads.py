"""What a trial runs for each operation: the program that it times, and the data for it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_conv._src.compile.operation import operation_of
from pallas_conv._src.planner import pooling
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.pooling.call import PoolCall
from pallas_conv._src.tools import accuracy

_TERMS = 64  # in a sum of the check's data, so few that even bfloat16 holds it exactly
_PERIOD = 262_139  # random values repeat after so many: a prime, so that no two tiles are alike


class SharedPrologue(NamedTuple):
    side: str
    users: int
    function: Callable[..., jax.Array]  # runs it alone, on the call's arrays


class Workload:
    """Runs a call alone, on small integers. An operation that needs more has a subclass."""

    def __init__(self, call: Any, types: Sequence[Any]) -> None:
        self.call = call
        self.types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]

    def run(self, plan: Plan, platform: str, *arrays: jax.Array) -> list[jax.Array]:
        return operation_of(self.call).run(plan, [platform], self.call, *arrays)

    def periods(self, exact: bool) -> Iterator[np.ndarray]:
        """Yields the values that each argument repeats. If `exact`, no sum of them is rounded."""
        rng = np.random.default_rng(0)
        for kind in self.types:
            yield rng.integers(-2, 3, min(kind.size, _PERIOD)).astype(kind.dtype)

    def tolerance(self, dtype: np.dtype) -> float:
        """Returns how far a result may be from XLA's: relatively, or in steps of an integer."""
        return 0

    def shared_prologues(self) -> Iterator[SharedPrologue]:
        return iter(())


class _Convolution(Workload):
    call: Call

    def periods(self, exact: bool) -> Iterator[np.ndarray]:
        """Yields dense values for timing, as zeros draw less power, and sparse ones if `exact`.

        With `exact` sums, an activation with a step in it sees the same sums in every candidate.
        """
        call, rng = self.call, np.random.default_rng(0)
        density = _TERMS * math.prod(call.problem.result_shape) / call.problem.multiply_adds
        numbers = call.inputs(range(len(self.types)))
        lhs, rhs = map(jax.tree.leaves, numbers[:2])
        has_program = [bool(prologue.program.steps) for prologue in call.prologues]
        transformed = jax.tree.leaves(list(itertools.compress((lhs, rhs), has_program)))
        sparse = rhs if has_program[0] else lhs  # a prologue would fill the zeros in
        for number, kind in enumerate(self.types):
            size = min(kind.size, _PERIOD)
            values: np.ndarray
            if not jnp.issubdtype(kind.dtype, jnp.floating):
                values = rng.integers(0, 256 if number < 2 else 2, size, np.uint8)
            elif number not in lhs + rhs:  # a program may divide by it, or take its root
                values = rng.integers(4, 12, size, np.uint8) / np.float32(8)
            elif number in transformed:  # likewise
                values = rng.integers(1, 3, size) if exact else 0.5 + rng.random(size, np.float32)
            else:
                values = 2 * rng.random(size, np.float32) - 1
                if exact:
                    values = np.sign(values) * (abs(values) < density if number in sparse else 1)
                    values /= 8 if number in rhs else 1
            yield values.astype(kind.dtype)

    def tolerance(self, dtype: np.dtype) -> float:
        if not jnp.issubdtype(dtype, jnp.floating):
            # A value that is nearly a tie may be requantised either way.
            return 1 if self.call.epilogue.steps else 0
        if self.call.problem.dtype.itemsize == 2:  # XLA's epilogue may round
            return max(map(accuracy.tolerance, (dtype, self.call.problem.dtype)))
        return accuracy.tolerance(dtype)

    def shared_prologues(self) -> Iterator[SharedPrologue]:
        def alone(index: int, *arrays: jax.Array) -> jax.Array:
            named = self.call.inputs(arrays)
            return self.call.prologues[index].apply(
                named[:2][index], named.prologue_operands[index]
            )

        for index, prologue in enumerate(self.call.prologues):
            if prologue.users > 1:
                side = ("lhs", "rhs")[index]
                yield SharedPrologue(side, prologue.users, functools.partial(alone, index))


class _Pool(Workload):
    """Runs a pool on `x` and `dy`, with what its choice of a plan costs elsewhere in a program.

    The pass that stores the argmax and the one that reads it run together, on the kernel or on XLA.
    Both are timed in the same program, so that both choose alike. A negation stands for each
    neighbour that XLA would fuse with the pool.
    """

    call: PoolCall

    def __init__(self, call: PoolCall, types: Sequence[Any]) -> None:
        x, dy = (jax.ShapeDtypeStruct(shape, call.dtype) for shape in (call.x_shape, call.y_shape))
        super().__init__(dataclasses.replace(call, divisor=1), [x, dy])  # which keeps sums exact

    def run(self, plan: Plan, platform: str, *arrays: jax.Array) -> list[jax.Array]:
        def one_pass(computes: Any, *inputs: jax.Array) -> list[jax.Array]:
            call = dataclasses.replace(self.call, computes=computes)
            spec = call.spec(plan.spec.device)
            is_partner = call != self.call
            own = pooling.fastest(spec) if is_partner and plan.kernel else plan.replace(spec=spec)
            return operation_of(call).run(own, [platform], call, *inputs)

        def beside_x(array: jax.Array) -> jax.Array:
            return -array if self.call.x_is_fused else array

        def beside_y(array: jax.Array) -> jax.Array:
            return -array if self.call.y_is_fused else array

        x, dy = beside_x(arrays[0]), beside_y(arrays[1])
        if self.call.pooling.has_argmax:
            y, argmax = one_pass("y_and_argmax", x)
            return [beside_y(y), beside_x(*one_pass("dx", dy, x, argmax))]
        if self.call.computes == "dx":
            return [beside_x(*one_pass("dx", dy))]
        return [beside_y(*one_pass("y", x))]


def workload_of(call: Any, types: Sequence[Any]) -> Workload:
    return {Call: _Convolution, PoolCall: _Pool}.get(type(call), Workload)(call, types)
