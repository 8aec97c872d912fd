"""Level 4: the tensor cores never wait.

In level 3 they are idle while the consumer stores its tile, and XLA then reads `y` again for the
bias and the ReLU. Here two consumers take every other work tile, so that one multiplies while the
other runs its epilogue, and that epilogue finishes the layer in registers.
"""

import jax
import ladder
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from level_3_halo import multiply

from pallas_conv import blocks
from pallas_conv.blocks import MATRIX_LAYOUT, Buffer, Matrix, Ring, Schedule, Window

CHANNELS = FEATURES = 64
ROWS, COLUMNS = 28, 8  # a work tile: 224 pixels of one image
PIXELS = ROWS * COLUMNS
BOX_COLUMNS = COLUMNS + 2
CONSUMERS = 2


def conv(x: jax.Array, w: jax.Array, bias: jax.Array, *, interpret: bool = False) -> jax.Array:
    images, height, width, _ = x.shape
    x_spec = pl.BlockSpec(
        (None, pl.Element(ROWS + 2, (1, 1)), pl.Element(BOX_COLUMNS, (1, 1)), CHANNELS),
        lambda n, i, j: (n, i * ROWS, j * COLUMNS, 0),
    )
    y_spec = pl.BlockSpec((None, ROWS, COLUMNS, FEATURES), lambda n, i, j: (n, i, j, 0))
    x_gmem = Window(x, x_spec, swizzle=128)
    parameters = [Window(w, pl.BlockSpec(), swizzle=128), Window(bias[None], pl.BlockSpec())]
    y_gmem = Window(jax.ShapeDtypeStruct(x.shape, x.dtype), y_spec, swizzle=128)

    def kernel(x_gmem, parameters, y_gmem, x_ring, parameter_ring, y_smem):
        tiles = Schedule((images, pl.cdiv(height, ROWS), pl.cdiv(width, COLUMNS)))

        def producer():
            parameter_ring.fill(0, parameters, ())

            @pl.loop(0, tiles.count)
            def _(number):
                x_ring.fill(number, [x_gmem], tiles[number], reader=number % CONSUMERS)

            x_ring.drain(tiles.count)

        def consumer(me):
            w_smem, bias_smem = parameter_ring.wait(0)

            @pl.loop(me, tiles.count, step=CONSUMERS)
            def _(number):
                [x_smem] = x_ring.wait(number, reader=me)
                total = multiply(x_smem, w_smem)
                x_ring.release(number)

                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                Matrix.of(y_smem[me]).T.write(epilogue(total, bias_smem))
                y_gmem.store(tiles[number], y_smem[me])

        blocks.specialize(producer, consumer)

    x_ring = Ring(x_gmem.box, slots=2, readers=CONSUMERS)
    boxes = [window.box for window in parameters]
    parameter_ring = Ring(*boxes, slots=1, readers=CONSUMERS, together=True)
    resources = x_gmem, parameters, y_gmem, x_ring, parameter_ring, Buffer(y_gmem.box, CONSUMERS)
    [y] = blocks.launch(
        kernel, *resources, blocks=132, warpgroups=CONSUMERS + 1, interpret=interpret
    )
    return y


def epilogue(total: jax.Array, bias_smem: blocks.Tile) -> jax.Array:
    """Each thread reads the biases of the features that it holds."""
    bias = bias_smem.read(MATRIX_LAYOUT.reduce(1)).reshape(FEATURES).astype(total.dtype)
    bias = plgpu.layout_cast(jax.lax.broadcast_in_dim(bias, total.shape, (0,)), MATRIX_LAYOUT)
    return blocks.pointwise(jax.nn.relu, total + bias, layout=MATRIX_LAYOUT)


if __name__ == "__main__":
    ladder.main(conv)
