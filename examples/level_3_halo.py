"""Level 3: every byte is loaded once.

Level 2 waits for its loads: it fetches each pixel nine times, and the weights for every work tile.
Here one box, with a halo of one pixel, serves all nine taps, and the weights stay in shared memory.
That no longer fits `pipeline`, so the producer and the consumer are written out.
"""

import jax
import ladder
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv import blocks
from pallas_conv.blocks import Buffer, Matrix, Ring, Schedule, Window

CHANNELS = FEATURES = 64
ROWS, COLUMNS = 28, 8  # a work tile: 224 pixels of one image
PIXELS = ROWS * COLUMNS
BOX_COLUMNS = COLUMNS + 2


def conv(x: jax.Array, w: jax.Array, bias: jax.Array, *, interpret: bool = False) -> jax.Array:
    images, height, width, _ = x.shape
    x_spec = pl.BlockSpec(
        (None, pl.Element(ROWS + 2, (1, 1)), pl.Element(BOX_COLUMNS, (1, 1)), CHANNELS),
        lambda n, i, j: (n, i * ROWS, j * COLUMNS, 0),
    )
    y_spec = pl.BlockSpec((None, ROWS, COLUMNS, FEATURES), lambda n, i, j: (n, i, j, 0))
    x_gmem, w_gmem = Window(x, x_spec, swizzle=128), Window(w, pl.BlockSpec(), swizzle=128)
    y_gmem = Window(jax.ShapeDtypeStruct(x.shape, x.dtype), y_spec, swizzle=128)

    def kernel(x_gmem, w_gmem, y_gmem, x_ring, w_ring, y_smem):
        tiles = Schedule((images, pl.cdiv(height, ROWS), pl.cdiv(width, COLUMNS)))

        def producer():
            w_ring.fill(0, [w_gmem], ())
            pl.loop(0, tiles.count)(lambda number: x_ring.fill(number, [x_gmem], tiles[number]))
            x_ring.drain(tiles.count)

        def consumer(_):
            [w_smem] = w_ring.wait(0)

            @pl.loop(0, tiles.count)
            def _(number):
                [x_smem] = x_ring.wait(number)
                total = multiply(x_smem, w_smem)
                x_ring.release(number)

                plgpu.wait_smem_to_gmem(0)  # until the previous tile has left y_smem
                Matrix.of(y_smem[0]).T.write(total)
                y_gmem.store(tiles[number], y_smem[0])

        blocks.specialize(producer, consumer)

    rings = Ring(x_gmem.box, slots=2), Ring(w_gmem.box, slots=1)
    resources = x_gmem, w_gmem, y_gmem, *rings, Buffer(y_gmem.box)
    [y] = blocks.launch(kernel, *resources, blocks=132, warpgroups=2, interpret=interpret)
    return jax.nn.relu(y + bias)


def multiply(x_smem: blocks.Tile, w_smem: blocks.Tile) -> jax.Array:
    """A work tile's `features × pixels`."""
    acc = blocks.accumulator(FEATURES, PIXELS)
    for row in range(3):
        for column in range(3):
            weights = Matrix.of(w_smem).rows((3 * row + column) * CHANNELS, CHANNELS)
            # A tap's pixels are runs of 8 in the box, one in each of its rows: nothing is copied.
            pixels = Matrix.of(x_smem).rows(row * BOX_COLUMNS + column, PIXELS, pitch=BOX_COLUMNS)
            acc = blocks.gemm(acc, weights.T, pixels.T)
    return blocks.gemm_result(acc)


if __name__ == "__main__":
    ladder.main(conv)
