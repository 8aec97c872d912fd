"""Computes sine and cosine on a register tile as accurately as CUDA, but without its branches.

CUDA's own have a long path for large arguments. Inlined for every element, its branches stop
neighbouring elements from overlapping, and take seconds to compile. Here a short path serves the
whole tile, and one loop goes back over the rare thread that has a large argument.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf, vector
from jaxlib.mlir.dialects import math as mlir_math

from pallas_conv._src.blocks.instructions import bits
from pallas_conv._src.blocks.launch import interpreting
from pallas_conv._src.blocks.loops import keep_rolled
from pallas_conv._src.blocks.shared import Layout, inline

_LARGE = 4096.0  # below it, the number of quarter turns has 12 bits
_ROUNDER = 1.5 * 2**23  # a sum with it has an integer in its lowest bits


def sin(x: jax.Array, layout: Layout) -> jax.Array:
    return _finish_large(_short_path(x, quarter_turns=0), layout, lax.sin, mlir_math.sin)


def cos(x: jax.Array, layout: Layout) -> jax.Array:
    return _finish_large(_short_path(x, quarter_turns=1), layout, lax.cos, mlir_math.cos)


def _short_path(x: jax.Array, quarter_turns: int) -> jax.Array:
    """Returns `sin(x + quarter_turns × π/2)`, or `x` itself where that is large."""
    turns, rest = lax.round(x * (2 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN), x
    for part in _parts_of_half_pi():
        rest -= turns * part
    square = rest * rest
    sines, cosines = _coefficients()
    sine = rest + rest * square * (sines[0] + square * (sines[1] + square * sines[2]))
    cosine = cosines[0] + square * (cosines[1] + square * cosines[2])
    cosine = 1 + square * (square * cosine - 0.5)

    quadrant = bits(turns + (_ROUNDER + quarter_turns))
    result = lax.select((quadrant & 1) != 0, cosine, sine)
    result = lax.select((quadrant & 2) != 0, -result, result)
    is_passed_on = abs(x) > _LARGE
    if not quarter_turns:
        is_passed_on |= x == 0  # which keeps its sign
    return lax.select(is_passed_on, x, result)


@functools.cache
def _parts_of_half_pi() -> list[float]:
    """Splits π/2 as Cody and Waite do: all parts but the last have 12 bits, to multiply exactly."""
    parts, rest = [], math.pi / 2
    for last_bit in (2**-11, 2**-24, 2**-37):
        parts.append(round(rest / last_bit) * last_bit)
        rest -= parts[-1]
    return [*parts, rest + math.cos(math.pi / 2)]  # that is what float64's π/2 lacks


@functools.cache
def _coefficients() -> tuple[list[float], list[float]]:
    """Fits (sin r - r) / r³ and (cos r - 1 + r²/2) / r⁴ in powers of r², up to r = π/4."""
    square = (np.polynomial.chebyshev.chebpts1(32) + 1) / 2 * (math.pi / 4) ** 2

    def fit(first_power: int, sign: int) -> list[float]:
        series = sum(sign * (-square) ** n / math.factorial(first_power + 2 * n) for n in range(8))
        return np.polynomial.polynomial.polyfit(square, series, deg=2, w=square).tolist()

    return fit(3, -1), fit(4, 1)


def _finish_large(
    tile: jax.Array,
    layout: Layout,
    stand_in: Callable[[jax.Array], jax.Array],
    cudas: Callable[[ir.Value], ir.Value],
) -> jax.Array:
    """Applies CUDA's function to the elements that the short path passed on."""
    if interpreting():
        return jnp.where(abs(tile) > _LARGE, stand_in(tile), tile)

    def body(array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        [length] = ir.VectorType(array.registers.flat[0].type).shape
        values = [vector.extract(r, [], [i]) for r in array.registers.flat for i in range(length)]
        values = _in_one_loop(cudas, values)
        registers = np.empty_like(array.registers)
        for i, register in enumerate(array.registers.flat):
            own = values[i * length : (i + 1) * length]
            registers.flat[i] = vector.from_elements(register.type, own)
        return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout)
    return inline(body, (tile, layout), result=result)


def _in_one_loop(
    function: Callable[[ir.Value], ir.Value], values: list[ir.Value]
) -> list[ir.Value]:
    """Applies `function` to the large values. Registers have no index, so the loop rotates them."""
    float32, int32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)

    def is_large(value: ir.Value) -> ir.Value:
        return arith.cmpf(arith.CmpFPredicate.OGT, mlir_math.absf(value), mgpu.c(_LARGE, float32))

    any_is_large = functools.reduce(arith.ori, map(is_large, values))
    trips = arith.select(any_is_large, mgpu.c(len(values), int32), mgpu.c(0, int32))
    loop = scf.ForOp(mgpu.c(0, int32), trips, mgpu.c(1, int32), values)  # type: ignore[call-arg, arg-type]
    with ir.InsertionPoint(loop.body):
        keep_rolled()
        first, *rest = loop.inner_iter_args
        scf.yield_([*rest, arith.select(is_large(first), function(first), first)])
    return list(loop.results)
