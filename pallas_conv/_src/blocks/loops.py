"""Gives kernels loops and index arithmetic. What is known while tracing stays a Python int."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_conv._src.blocks.canonical import LOOP_ANNOTATION
from pallas_conv._src.blocks.launch import interpreting

type Index = int | jax.Array


def divide(value: Index, divisor: int) -> tuple[Index, Index]:
    """Returns `divmod` of a value that is not negative, which spares the work for a sign."""
    if isinstance(value, int):
        return divmod(value, divisor)
    if divisor == 1:
        return value, 0
    pair = jnp.uint32(value), jnp.uint32(divisor)
    return lax.div(*pair).astype(jnp.int32), lax.rem(*pair).astype(jnp.int32)


def ceil_divide(value: Index, divisor: int) -> Index:
    return divide(value + (divisor - 1), divisor)[0]


def minimum(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else jnp.minimum(a, b)


def where(condition: bool | jax.Array, a: Index, b: Index) -> Index:
    return (a if condition else b) if isinstance(condition, bool) else jnp.where(condition, a, b)


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """Returns the index in `shape` of its element number `flat`, the last axis running fastest."""
    index: list[Index] = []
    for size in reversed(shape):
        flat, position = divide(flat, size)
        index.append(position)
    return tuple(reversed(index))


def nested[T](
    counts: Sequence[Index],
    body: Callable[[tuple[Index, ...], T], T],
    carry: T,
    rolled: bool = True,
) -> T:
    """Runs `carry = body(index, carry)` for each index below `counts`, the last running fastest.

    Unless they are `rolled`, the compiler unrolls short loops, which costs registers and time.
    """
    if not counts:
        return body((), carry)

    def inner(first: Index, carry: T) -> T:
        if rolled and not isinstance(first, int) and not interpreting():
            plgpu.inline_mgpu()(lambda _: keep_rolled())()
        return nested(counts[1:], lambda rest, carry: body((first, *rest), carry), carry, rolled)

    if isinstance(counts[0], int) and counts[0] == 1:
        return inner(0, carry)
    return lax.fori_loop(0, counts[0], inner, carry)


def repeat(count: Index, body: Callable[[Index], object]) -> None:
    """Runs `body(i)` for every `i` below `count`, in a rolled loop."""

    def step(index: Sequence[Index], _: None) -> None:
        body(*index)

    nested([count], step, None)


def keep_rolled() -> None:
    """Forbids the compiler to unroll the loop whose body is being lowered."""
    loop = ir.InsertionPoint.current.block.owner
    never = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    loop.attributes[LOOP_ANNOTATION] = never
