"""Copies whole arrays by blocks: plain, with the axes reordered, or with a pointwise operation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.output import Output, Staging
from pallas_conv._src.blocks.shared import Stages, Tile, buffer_room
from pallas_conv._src.blocks.sm90.pipeline import pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Window, align_channels
from pallas_conv._src.spec import device, elementwise
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.elementwise.program import NUMBERS
from pallas_conv._src.util.integers import round_up

type Operation = Callable[..., jax.Array]

_SIDE = 64  # a tile is a square of the result
_CONSUMERS, _MAX_SLOTS = 4, 8
_BYTES = frozenset(map(np.dtype, ("int8", "uint8", "float8_e4m3fn", "float8_e5m2")))


def copy(
    x: jax.Array, *others: jax.Array, op: Operation | None = None, interpret: bool = False
) -> jax.Array:
    """Returns a copy of `x`, or with an elementwise function, `op(x, *others)`. See `reorder`."""
    return reorder(x, range(jnp.ndim(x)), *others, op=op, interpret=interpret)


def reorder(
    x: jax.Array,
    axes: Sequence[int],
    *others: jax.Array,
    op: Operation | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Returns `x.transpose(axes)`, or `op(x.transpose(axes), *others)`, from one kernel.

    `op` is an elementwise JAX function such as `jnp.add`, and `others` broadcast to the result.
    Arrays are bfloat16, float16, float32 or int32. Without `op`, `x` may have an 8-bit type too.
    """
    only_moves_bytes = op is None and x.dtype in _BYTES
    if not only_moves_bytes:
        check_dtype("x", x.dtype)
    order = tuple(axis + x.ndim if axis < 0 else axis for axis in axes)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"axes must be a permutation of the {x.ndim} axes of x; got {axes}")
    if others and op is None:
        raise ValueError(f"op must say how to combine x with the other arrays; got {op}")
    shape = tuple(x.shape[axis] for axis in order)
    if only_moves_bytes and x.size:
        bits = jnp.asarray(x).view(np.uint8)
        return _reorder(bits, (), order, Elementwise(), bits.dtype, interpret).view(x.dtype)
    if only_moves_bytes:
        return jnp.zeros(shape, x.dtype)
    try:
        program, operands = elementwise.trace(lambda t: op(t, *others) if op else t, shape, x.dtype)
    except elementwise.NotFusableError as error:
        raise ValueError(f"op must be an elementwise function, but {error}") from None
    dtype = program.steps[-1].dtype if program.steps else x.dtype
    check_dtype("op's result", dtype)
    if x.size == 0:
        return jnp.zeros(shape, dtype)
    return _reorder(x, operands, order, program, dtype, interpret)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _reorder(
    x: jax.Array,
    operands: Sequence[jax.Array],
    order: tuple[int, ...],
    program: Elementwise,
    dtype: np.dtype,
    interpret: bool,
) -> jax.Array:
    """Merges the axes that stay together, so that tiles are full however short those are."""
    shape = tuple(x.shape[axis] for axis in order)
    runs = _runs(shape, order, operands)
    operands = [
        each.reshape([math.prod(each.shape[i] for i in run) for run in runs]) for each in operands
    ]
    sources = sorted(runs, key=lambda run: order[run[0]])
    x = x.reshape([math.prod(shape[i] for i in run) for run in sources])
    order = tuple(map(sources.index, runs))
    if len(runs) < 2:  # one long row, which any rows of a tile's width cover as well
        x, *operands = map(_as_rows, (x, *operands))
        order = (0, 1)
    kinds = tuple(elementwise.Operand(each.shape, each.dtype) for each in operands)
    program = dataclasses.replace(program, operands=kinds)
    result = _launch(x, operands, order, program, dtype, interpret)
    return result.ravel()[: math.prod(shape)].reshape(shape)


def _runs(
    shape: Sequence[int], order: Sequence[int], operands: Sequence[jax.Array]
) -> list[list[int]]:
    """Returns the result's axes, in runs that are one axis in memory for every array."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    rank = sorted(order[axis] for axis in long).index
    runs = [[axis] for axis in long[:1]]
    for before, axis in itertools.pairwise(long):
        joins = rank(order[axis]) == rank(order[before]) + 1
        if joins and all((each.shape[axis] > 1) == (each.shape[before] > 1) for each in operands):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _as_rows(array: jax.Array) -> jax.Array:
    if array.size == 1:
        return array.reshape(1, 1)
    return jnp.pad(array, (0, round_up(array.size, _SIDE) - array.size)).reshape(-1, _SIDE)


def _launch(
    x: jax.Array,
    operands: Sequence[jax.Array],
    order: tuple[int, ...],
    program: Elementwise,
    dtype: np.dtype,
    interpret: bool,
) -> jax.Array:
    # A tile spans the result's last axis and the input's. If they are one, it spans the last two.
    shape, last = tuple(x.shape[axis] for axis in order), x.ndim - 1
    transposes = order[last] != last
    rows = order.index(last) if transposes else last - 1
    block = [_SIDE if axis in (rows, last) else 1 for axis in range(x.ndim)]
    grid, inverse = tuple(map(pl.cdiv, shape, block)), np.argsort(order)
    spec = pl.BlockSpec([block[i] for i in inverse], lambda *index: [index[i] for i in inverse])
    source = Window(TMA, align_channels(x), spec, swizzle=min(128, _SIDE * x.dtype.itemsize))

    staging = Staging.of(tuple(block), (), dtype, program, swizzled=True)
    room = buffer_room(device.SM90) - staging.bytes(_CONSUMERS)
    if (stages := Stages.filling(room, [source.box], _MAX_SLOTS)).count < 1:
        raise ValueError(f"op reads {len(operands)} arrays, too many to fit in shared memory")
    output = Output(
        TMA,
        jax.ShapeDtypeStruct(shape, dtype),
        pl.BlockSpec(block, lambda *index: index),
        program,
        operands,
        consumers=_CONSUMERS,
    )

    def kernel(source: Window, ring: Ring, output: Output) -> None:
        def read(index: tuple[Index, ...], tiles: list[Tile], _: None) -> jax.Array:
            return (Matrix.of(*tiles).T if transposes else Matrix.of(*tiles)).read()

        pipeline(ring, [source], grid=grid, begin=output.prefetch, step=read, finish=output.store)

    ring = Ring.of(stages, readers=_CONSUMERS)
    ctas = min(device.kernel_sms(interpret), math.prod(grid))
    request = Launch((source, ring, output), ctas, warpgroups=_CONSUMERS + 1)
    return output.results(launch_with(kernel, request, "reorder", interpret))[0]


def check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype not in NUMBERS:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or int32; got {dtype}")
