"""Splits K, for a deep sum over so few pixels that its tiles would leave most of the GPU idle.

The steps of channels are shared among `split_k` work tiles, which store their accumulators as they
are. One small pass of XLA's then adds those partials in a fixed order, and runs the epilogue.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_conv._src.kernels import cost
from pallas_conv._src.kernels.implicit_gemm import geometry
from pallas_conv._src.kernels.implicit_gemm.geometry import Config, Halo
from pallas_conv._src.kernels.kernel import Inputs, Outputs, Run
from pallas_conv._src.spec.coefficients import Section
from pallas_conv._src.spec.elementwise import Elementwise, Step
from pallas_conv._src.spec.joined import Source, whole
from pallas_conv._src.spec.spec import Spec
from pallas_conv._src.util.integers import cdiv

_MIN_SAVED_TAPS = 16  # of a work tile. Fewer take less time than the pass takes to start
_MAX_SPLITS = 32  # each is an operand of the pass


class Coefficients(Section, key="split_k"):
    partial_traffic: float  # the time to add the partials, over that of any other pass


def choices(spec: Spec, tile: Config, ctas: int) -> list[int]:
    """Lists the counts over 1 with which such tiles fill one wave of `ctas`, or half of one."""
    problem = spec.problem
    # Stats and checksums need whole sums. A plan with `separate_stats` has none here.
    if spec.epilogue.stats or problem.spreads_nan:
        return []
    room = ctas // math.prod(geometry.grid(problem, tile))
    if room < 2:
        return []
    steps, taps = geometry.k_steps(problem, tile), geometry.boxes_of(problem, Halo.NONE).taps
    longest = {cdiv(steps, min(count, _MAX_SPLITS)) for count in (room, room // 2)}
    return sorted({cdiv(steps, n) for n in longest if (steps - n) * taps >= _MIN_SAVED_TAPS})


def launched(spec: Spec, config: Config) -> Spec:
    """Returns what is left to the kernel itself."""
    return spec if config.split_k == 1 else _of_partials(spec)


@functools.lru_cache(maxsize=256)
def _of_partials(spec: Spec) -> Spec:
    problem = dataclasses.replace(spec.problem, out_dtype=spec.problem.acc_dtype)
    return spec.replace(problem=problem, epilogue=Elementwise())


def run[C: Config, A](
    launch: Run[C, A], spec: Spec, config: C, allocation: A, inputs: Inputs, *, interpret: bool
) -> Outputs:
    if config.split_k == 1:
        return launch(spec, config, allocation, inputs, interpret=interpret)
    bare = inputs._replace(operands=())
    partials = launch(launched(spec, config), config, allocation, bare, interpret=interpret)
    finished = finish(spec, partials.result, inputs.operands)
    return finished._replace(stored_input=partials.stored_input)


def finish(spec: Spec, partials: jax.Array, operands: Sequence[Source]) -> Outputs:
    """Adds the splits, which lie one after another in each pixel, and runs the epilogue."""
    problem, epilogue = spec.problem, spec.epilogue
    partials = partials.reshape(*problem.y_shape[:-1], -1, problem.features)
    # Written out, the sum has one order, and XLA fuses it with what follows.
    splits = (partials[..., split, :] for split in range(partials.shape[-2]))
    acc = functools.reduce(operator.add, splits)
    values = epilogue.evaluate(Step.__call__, acc, list(map(whole, operands)))
    result, *saved = (
        jnp.broadcast_to(value, problem.y_shape).astype(dtype)
        for value, dtype in zip(values, (problem.out_dtype, *epilogue.saved_dtypes), strict=True)
    )
    return Outputs(result, saved)


def finish_cycles(spec: Spec, config: Config) -> float:
    if config.split_k == 1:
        return 0
    problem, epilogue = spec.problem, spec.epilogue
    partials = config.split_k * problem.acc_dtype.itemsize
    results = sum(dtype.itemsize for dtype in (problem.out_dtype, *epilogue.saved_dtypes))
    traffic = math.prod(problem.y_shape) * (partials + results)
    traffic += sum(operand.bytes for operand in epilogue.operands)
    return cost.pass_cycles(spec, spec.coefficients[Coefficients].partial_traffic * traffic)
