"""Says what a trial runs for a convolution."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from pallas_conv._src.compile.workload import Arrays, SharedPrologue, Workload
from pallas_conv._src.measure import accuracy
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.workload import data, sample
from pallas_conv._src.spec import device
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.elementwise.moments import Moments

# These operations change an error in a sum by about as much as they change the sum.
_PROPORTIONATE = {
    *("convert_element_type", "select_n", "neg", "abs", "max", "min", "clamp"),
    *("add", "sub", "mul", "square"),
}
_BOUNDED = {"logistic", "tanh", "erf", "sin", "cos"}  # these make a large sum's error stand out


class ConvWorkload(Workload):
    call: Call

    def result_types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(*each) for each in self.call.result_types]

    def periods(self, exact: bool) -> Iterator[np.ndarray]:
        return data.periods(self.call, self.types, exact)

    def tolerance(self, dtype: np.dtype) -> float:
        if not jnp.issubdtype(dtype, jnp.floating):
            # A value that is nearly a tie may be requantised either way.
            return 1 if self.call.epilogue.steps else 0
        multiplied = self.call.spec(device.UNKNOWN_GPU).problem.dtype
        if multiplied.itemsize == 2:  # XLA's epilogue may round
            return max(map(accuracy.tolerance, (dtype, multiplied)))
        return accuracy.tolerance(dtype)

    def matches(self, results: Arrays, expected: Arrays) -> jax.Array:
        epilogue = self.call.epilogue
        if epilogue.stats:
            results, expected = ([*a[:-1], *_rows(epilogue, a[-1])] for a in (results, expected))
        return super().matches(results, expected)

    def magnifies_rounding(self) -> bool:
        has_exact_sums = not any(prologue.program.steps for prologue in self.call.prologues)
        harmless, from_sums = _PROPORTIONATE | (_BOUNDED if has_exact_sums else set()), {0}
        for number, step in enumerate(self.call.epilogue.steps, start=1):
            if from_sums.intersection(step.inputs):
                if step.operation not in harmless or step.dtype not in FLOATS:
                    return True
                from_sums.add(number)
        return False

    def matches_sample(self, results: Arrays, arguments: Arrays) -> jax.Array:
        call, (lhs, rhs, *operands) = self.call.with_separate_inputs(arguments)
        stored = lhs
        if call.has_unrounded_inputs:
            call = call.on_rounded_inputs()
            lhs, rhs = lhs.astype(call.problem.dtype), rhs.astype(call.problem.dtype)
        problem, at = call.problem, sample.coordinates(call.problem)

        def sampled(array: jax.Array) -> jax.Array:
            whole = jnp.broadcast_to(array, results[0].shape)
            return whole.transpose(call.order(call.roles[-1]))[at]

        inputs = zip(call.roles, (lhs, rhs), strict=False)
        sums = sample.sums(problem, {r: array.transpose(call.order(r)) for r, array in inputs}, at)
        # An epilogue may have a step in it, so it gets the whole range that rounding explains.
        slack = accuracy.tolerance(problem.dtype) / 2 * accuracy.scale(sums)
        nearby = jnp.stack([sums - slack, sums, sums + slack]).astype(call.acc_dtype)
        ranges = call.finish(nearby, *(sampled(operand)[None] for operand in operands))
        found = list(map(sampled, results[: len(ranges)]))
        expected = list(map(_nearest_in_range, found, ranges))
        if self.call.stores_input:
            found.append(results[len(ranges)])
            expected.append(stored)
        if call.epilogue.stats:  # which are checked against the result that they sum
            found.append(results[-1])
            expected.append(
                call.epilogue.with_separate_stats(lambda *_: results[:-1], operands)[-1]
            )
        return self.matches(found, expected)

    def shared_prologues(self) -> Iterator[SharedPrologue]:
        def alone(index: int, *arrays: jax.Array) -> jax.Array:
            named = self.call.inputs(arrays)
            return self.call.prologues[index].apply(
                named[:2][index], named.prologue_operands[index]
            )

        for index, prologue in enumerate(self.call.prologues):
            # Before a preset's rounding, every plan runs its prologues apart.
            if prologue.users > 1 and not self.call.has_unrounded_inputs:
                side = ("lhs", "rhs")[index]
                yield SharedPrologue(side, prologue.users, functools.partial(alone, index))


def _nearest_in_range(values: jax.Array, ranges: jax.Array) -> jax.Array:
    """Moves each value into the range of its column. A range that is not finite says nothing."""
    nearest = jnp.fmin(jnp.fmax(values, ranges.min(0)), ranges.max(0))
    return jnp.where(jnp.isfinite(ranges).all(0), nearest, values)


def _rows(epilogue: Elementwise, stats: jax.Array) -> list[jax.Array]:
    """Splits stats, whose rows differ in size. Any moments are taken about a common centre."""
    rows = list(stats[: epilogue.sum_count])
    if epilogue.ends_in_moments:
        moments = Moments(*stats[epilogue.sum_count :])
        rows += moments.about(jnp.zeros_like(moments.centre))
    return rows
