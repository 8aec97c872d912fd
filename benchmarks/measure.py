"""Compiles, checks and times the passes of one layer."""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jax.stages import Compiled, Lowered

import pallas_conv
from benchmarks import check, limit, passes
from benchmarks.layers import Layer
from benchmarks.results import Row
from pallas_conv._src import accuracy, timing


@dataclasses.dataclass
class _Programs:
    ours: Compiled
    error: Future[Compiled]
    xla: Future[Compiled] | None  # None where nothing is timed


def measure(layer: Layer, names: Sequence[str], algorithm: str, interpret: bool) -> list[Row]:
    """A row for each pass. What goes wrong is recorded in the row, and not raised."""
    rows = [Row(layer.name, layer.family, name, limit.microseconds(layer, name)) for name in names]
    key = jax.random.key(0)
    ready = []
    # Compiling is most of the run, so XLA compiles in threads while this one lowers our kernels.
    # Only the timed side autotunes: it gets one thread, and has the GPU to itself until both
    # pools have drained.
    with ThreadPoolExecutor(1) as tuned, ThreadPoolExecutor() as untuned:
        generator = jax.jit(functools.partial(passes.random_operands, layer)).lower(key)
        generate = untuned.submit(generator.compile, check.UNTUNED)
        for row in rows:
            with _recording_failure(row):
                error = untuned.submit(_lower_check(layer, row).compile, check.UNTUNED)
                xla = None if interpret else tuned.submit(_lower_xla(layer, row).compile)
                call = passes.our_call(layer, row.pass_name, algorithm, interpret)
                ready.append((row, _Programs(_compile_ours(call, layer, row, xla), error, xla)))

    for row, programs in ready:
        with _recording_failure(row):
            _run(layer, row, programs, generate.result()(key))
    return rows


def _lower_xla(layer: Layer, row: Row) -> Lowered:
    return jax.jit(passes.xla_call(layer, row.pass_name)).lower(passes.operand_shapes(layer))


def _lower_check(layer: Layer, row: Row) -> Lowered:
    shapes = passes.operand_shapes(layer)
    result = jax.eval_shape(passes.xla_call(layer, row.pass_name), shapes)
    return jax.jit(functools.partial(check.error, layer, row.pass_name)).lower(result, shapes)


def _compile_ours(
    call: passes.Call, layer: Layer, row: Row, xla: Future[Compiled] | None
) -> Compiled:
    shapes = passes.operand_shapes(layer)
    start = time.perf_counter()
    lowered = jax.jit(call).lower(shapes)
    lowering_seconds = time.perf_counter() - start

    (plan,) = pallas_conv.explain(call, shapes)
    row.algorithm, row.reason = plan.algorithm, plan.reason
    if xla and plan.algorithm == "xla":
        xla.result()  # ours will autotune too, and two at once would disturb each other

    start = time.perf_counter()
    compiled = lowered.compile()
    row.compile_seconds = lowering_seconds + time.perf_counter() - start
    if memory := compiled.memory_analysis():
        row.temporary_bytes = memory.temp_size_in_bytes
    return compiled


def _run(layer: Layer, row: Row, programs: _Programs, operands: passes.Operands) -> None:
    jax.block_until_ready(operands)
    start = time.perf_counter()
    result = jax.block_until_ready(programs.ours(operands))
    row.first_call_seconds = time.perf_counter() - start

    error_of = programs.error.result()
    row.error = float(error_of(result, operands))
    allowed = accuracy.tolerance(layer.dtype, layer.precision)
    if not row.error <= allowed:  # a NaN fails too
        row.failure = f"wrong values: the error is {row.error:.1e}, above {allowed:.1e}"

    if programs.xla:
        xla = programs.xla.result()
        row.xla_error = float(error_of(xla(operands), operands))
        row.our_us, row.xla_us = timing.kernel_microseconds([programs.ours, xla], operands)


@contextlib.contextmanager
def _recording_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exception(error, limit=-3, chain=False)
        row.failure = f"{type(error).__name__}: {error}"
