"""Convolution problems for the kernels' tests, their inputs, and their results in float64."""

import dataclasses
import math

import hypothesis
import jax.numpy as jnp
import numpy as np
from harness import integers
from hypothesis import strategies as st

from pallas_conv._src.spec.problem import Axis, PaddingMode, Problem
from pallas_conv._src.tools import reference

BF16, F16, F32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
F8, I8, U8, I32 = map(np.dtype, (jnp.float8_e4m3fn, np.int8, np.uint8, np.int32))


def layer(
    x_shape, features, computes="y", *, groups=1, dtype=BF16, out=None, exact=False, **spatial
):
    """A problem. Each spatial option is one value, or a list with one for each axis."""
    batch, *sizes, channels = x_shape
    axes = []
    for i, size in enumerate(sizes):
        own = {name: each[i] if isinstance(each, list) else each for name, each in spatial.items()}
        reach = (own.setdefault("taps", 3) - 1) * own.get("dilation", 1)
        low, high = own.pop("padding", (reach // 2, reach - reach // 2))
        axes.append(Axis(size, low=low, high=high, **own))
    out = dtype if out is None else out
    return Problem(batch, tuple(axes), channels, features, groups, dtype, out, exact, computes)


def random_problem(rng, computes, *, pixels, depthwise=False):
    """An odd geometry with up to about `pixels` pixels, in which no array is empty."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    while True:
        rank, batch, transposed = pick(1, 2, 2, 2, 3), pick(1, 2, 3, 5, 9), pick(0, 0, 0, 1)
        side = round((pixels / batch) ** (1 / rank))
        axes = tuple(
            Axis(
                size=int(rng.integers(1, side + 2)),
                taps=pick(1, 2, 3, 3, 3, 4, 5, 7, pick(9, 33) if rank == 1 else 3),
                stride=pick(1, 1, 1, 2, 2, 3),
                dilation=pick(1, 1, 1, 2, 3),
                low=pick(-2, -1, 0, 1, 1, 2, 5),
                high=pick(-2, -1, 0, 1, 1, 2, 5),
                lhs_dilation=pick(1, 2, 2, 3) if transposed else 1,
            )
            for _ in range(rank)
        )
        if depthwise:
            groups, channels, features = pick(3, 8, 24, 50, 96, 264), 1, pick(1, 1, 1, 2)
        else:
            groups = pick(1, 1, 1, 2, 3)
            channels, features = (pick(1, 3, 8, 12, 16, 33, 64, 72, 136) for _ in range(2))
        dtype = pick(BF16, BF16, F16, F32)
        sizes = (channels * groups, features * groups, groups)
        problem = Problem(batch, axes, *sizes, dtype, pick(dtype, F32), computes=computes)
        if 0 < problem.multiply_adds < 20_000 * pixels and math.prod(problem.y_shape) < 2e6:
            return problem


def quick(examples):
    """Hypothesis with the same examples on every run, and no clock."""
    checks = list(hypothesis.HealthCheck)
    options = {"derandomize": True, "deadline": None, "suppress_health_check": checks}
    return hypothesis.settings(max_examples=examples, **options)


def axes(*, size, taps, step, padding):
    """A strategy for axes within these limits that have an output."""
    steps, pad = st.just(1) | st.integers(1, step), st.integers(-padding, padding)
    every = st.builds(
        Axis, st.integers(1, size), st.integers(1, taps), steps, steps, pad, pad, steps
    )
    return every.filter(lambda axis: axis.outputs > 0)


def inputs(problem, rng):
    """Integers. In float32 the first has more bits than bfloat16, and if exact than TF32."""
    first, second = problem.input_shapes
    if problem.acc_dtype == I32:  # any bytes, and signed weights whatever the input
        return rng.integers(0, 256, first).astype(problem.dtype), integers(rng, second, I8, 127)
    most = 3 if problem.dtype != F32 else 5000 if problem.exact_float32 else 600
    return integers(rng, first, problem.dtype, most), integers(rng, second, problem.dtype)


def expected(problem, a, b):
    if problem.is_upsampled:
        return _expected_with_upsampling(problem, a, b)
    if problem.padding_mode != PaddingMode.ZEROS:
        return _expected_with_padding(problem, a, b)
    options = {
        name: [getattr(axis, name) for axis in problem.axes]
        for name in ("stride", "dilation", "lhs_dilation")
    }
    options |= {"padding": [(axis.low, axis.high) for axis in problem.axes]}
    options |= {"groups": problem.groups}
    if problem.computes == "dx":
        return reference.gradients(np.zeros(problem.x_shape), b, a, **options)[0]
    if problem.computes == "dw":
        return reference.gradients(a, np.zeros(problem.w_shape), b, **options)[1]
    return reference.conv(a, b, **options)


def _expected_with_upsampling(problem, a, b):
    if problem.computes != "dx":
        for index, axis in enumerate(problem.axes, start=1):
            a = np.repeat(a, axis.upsampling, index)
        return expected(problem.after_upsampling(), a, b)
    split = [n for axis in problem.axes for n in (axis.size, axis.upsampling)]
    larger = expected(problem.after_upsampling(), a, b).reshape(problem.batch, *split, -1)
    return larger.sum(tuple(range(2, larger.ndim - 1, 2)))


def _expected_with_padding(problem, a, b):
    edges = [(0, 0), *((max(axis.low, 0), max(axis.high, 0)) for axis in problem.axes), (0, 0)]
    sources = np.arange(math.prod(problem.x_shape)).reshape(problem.x_shape)
    sources = np.pad(sources, edges, problem.padding_mode.replace("circular", "wrap"))
    axes = tuple(
        dataclasses.replace(axis, size=size, low=min(axis.low, 0), high=min(axis.high, 0))
        for axis, size in zip(problem.axes, sources.shape[1:-1], strict=True)
    )
    padded = dataclasses.replace(problem, axes=axes, padding_mode=PaddingMode.ZEROS)
    if problem.computes != "dx":
        return expected(padded, a.ravel()[sources], b)
    dx = np.zeros(problem.x_shape)
    np.add.at(dx.reshape(-1), sources, expected(padded, a, b))
    return dx
