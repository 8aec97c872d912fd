"""The small layers and arrays that the tests of `accelerate` are made of."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


X, W, B = normal(2, 6, 5, 8), normal(3, 3, 8, 8) / 8, normal(8)


X_FIRST, W_FIRST = X.transpose(0, 3, 1, 2), W.transpose(3, 2, 0, 1)


def conv(x, w, padding="SAME", layout=NHWC):
    return lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=layout)


def layer(x, w, b):
    return jax.nn.relu(conv(x, w) + b)


@jax.custom_vjp
def halves_its_gradient(y):
    return jnp.tanh(y)


halves_its_gradient.defvjp(lambda y: (jnp.tanh(y), None), lambda _, g: (g / 2,))


def variables_of(model, *args):
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *args))
    return jax.tree.map(lambda leaf: np.abs(normal(*leaf.shape)) / 4, shapes)
