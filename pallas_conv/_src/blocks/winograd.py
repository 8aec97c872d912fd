"""Does Winograd's F(2,3): two outputs of a three-tap filter from four products instead of six.

For inputs d0..d3 and taps g0..g2, product `i` is that of `winograd_input_tiles(d)[i]` and
`winograd_weight_tiles(g)[i]`. The fused kernel takes the inputs and the outputs a part at a time.
Every function here is elementwise, and takes register tiles and arrays alike.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

# Each product's input is one of the four, plus or minus another.
INPUTS = ((0, -1, 2), (1, +1, 2), (2, -1, 1), (3, -1, 1))


def inputs_of(product: int) -> tuple[int, int]:
    first, _, second = INPUTS[product]
    return first, second


def transform_input(product: int, first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns one product's input, from the two that `inputs_of` names."""
    return first + second if INPUTS[product][1] > 0 else first - second


def winograd_weight_tiles(taps: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the four products' weights, in float32, from three neighbouring taps."""
    first, middle, last = (tap.astype(jnp.float32) for tap in taps)
    ends, half = 0.5 * first + 0.5 * last, 0.5 * middle
    return [first, ends + half, ends - half, last]


def transform_output(second: jax.Array, third: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns both outputs, but for the first product in the one and the last in the other.

    The tensor cores can add those afterwards, so two accumulators are enough.
    """
    total = second + third
    return total, total - 2 * third  # each can overwrite an input, which spares a tile of registers


def winograd_input_tiles(inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the four products' inputs, from four neighbouring inputs."""
    return [transform_input(i, inputs[a], inputs[b]) for i, (a, _, b) in enumerate(INPUTS)]


def winograd_output_tiles(products: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns two neighbouring outputs, in float32, from the four products."""
    first, *middle, last = (product.astype(jnp.float32) for product in products)
    even, odd = transform_output(*middle)
    return [even + first, odd + last]
