"""Level 1: a convolution as nine matrix products, one for each tap, with nothing overlapped.

For each tap, TMA loads the work tile's pixels at that tap's offset, with zeros for the padding. The
tensor cores multiply them by the tap's weights, and everything waits for each step in turn.
"""

import jax
import ladder
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv import blocks
from pallas_conv.blocks import MATRIX_LAYOUT, Buffer, Matrix, Ring, Window

CHANNELS = FEATURES = 64
ROWS, COLUMNS = 28, 8  # a work tile: 224 pixels of one image
PIXELS = ROWS * COLUMNS


def conv(x: jax.Array, w: jax.Array, bias: jax.Array, *, interpret: bool = False) -> jax.Array:
    images, height, width, _ = x.shape
    # Along a pl.Element axis an index counts pixels, from one pixel of padding before the image.
    x_spec = pl.BlockSpec(
        (None, pl.Element(ROWS, (1, 1)), pl.Element(COLUMNS, (1, 1)), CHANNELS),
        lambda n, i, j, row, column: (n, i * ROWS + row, j * COLUMNS + column, 0),
    )
    w_spec = pl.BlockSpec(
        (None, None, CHANNELS, FEATURES), lambda n, i, j, row, column: (row, column, 0, 0)
    )
    y_spec = pl.BlockSpec((None, ROWS, COLUMNS, FEATURES), lambda n, i, j: (n, i, j, 0))
    inputs = [Window(x, x_spec, swizzle=128), Window(w, w_spec, swizzle=128)]
    y_gmem = Window(jax.ShapeDtypeStruct(x.shape, x.dtype), y_spec, swizzle=128)

    def kernel(inputs, ring, y_gmem, y_smem):
        def begin(tile, consumer):
            return blocks.zeros((FEATURES, PIXELS), MATRIX_LAYOUT)

        def step(index, stage, total):
            pixels, weights = map(Matrix.of, stage)
            return total + blocks.gemm_result(blocks.gemm(None, weights.T, pixels.T))

        def finish(tile, consumer, total):
            plgpu.wait_smem_to_gmem(0)  # until the previous tile has left y_smem
            Matrix.of(y_smem[0]).T.write(total)
            y_gmem.store(tile, y_smem[0])

        grid = (images, pl.cdiv(height, ROWS), pl.cdiv(width, COLUMNS))
        blocks.pipeline(
            ring, inputs, grid=grid, steps=(3, 3), begin=begin, step=step, finish=finish
        )

    ring = Ring(*(window.box for window in inputs), slots=1)
    resources = inputs, ring, y_gmem, Buffer(y_gmem.box)
    [y] = blocks.launch(kernel, *resources, blocks=132, warpgroups=2, interpret=interpret)
    return jax.nn.relu(y + bias)


if __name__ == "__main__":
    ladder.main(conv)
