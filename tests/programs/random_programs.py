"""Random small programs in plain JAX: layers among slices, loops, norms, upsampling and casts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BATCH, CHUNK = 4, 2


@dataclasses.dataclass(frozen=True)
class Program:
    """Each step maps images to images of the same shape and dtype."""

    steps: tuple  # each a name in `STEPS`, a kind of layer and an activation
    shape: tuple
    dtype: str
    donates: bool
    differentiates: bool

    @classmethod
    def draw(cls, seed, channels):
        rng = np.random.default_rng(seed)

        def pick(choices):
            return list(choices)[rng.integers(len(choices))]

        steps = tuple((pick(STEPS), pick(KINDS), pick(ACTIVATIONS)) for _ in range(pick([1, 2, 2])))
        shape = (BATCH, *pick([(8, 8), (9, 7)]), pick(channels))
        dtype = pick(["bfloat16", "bfloat16", "float16", "float32"])
        return cls(steps, shape, dtype, donates=pick([False, True]), differentiates=pick([0, 0, 1]))

    def arguments(self):
        """The images, and all the parameters in one flat vector."""
        rng, channels = np.random.default_rng(0), self.shape[-1]
        sizes = self.shape, (len(self.steps) * (2 * 9 * channels + 8) * channels + 1,)
        return [rng.standard_normal(size, np.float32).astype(self.dtype) for size in sizes]

    def function(self):
        """It computes in the dtype of its arguments."""

        def forward(x, flat):
            parameters = _Parameters(flat, x.shape[-1])
            for step, kind, activation in self.steps:
                x = STEPS[step](x, _Layer(parameters, kind, ACTIVATIONS[activation]))
            return x

        def backward(x, flat):
            y, pull_back = jax.vjp(forward, x, flat)
            return pull_back(jnp.cos(y))

        fn = backward if self.differentiates else forward
        return jax.jit(fn, donate_argnums=0) if self.donates else fn


class _Parameters:
    """Slices of one vector. The first begins at element 1, so none is aligned."""

    def __init__(self, flat, channels):
        self.flat, self.channels, self.used = flat, channels, 1

    def take(self, *shape):
        first, self.used = self.used, self.used + np.prod(shape)
        return self.flat[first : self.used].reshape(shape)


KINDS = {"dense": (3, None), "pointwise": (1, None), "depthwise": (3, 1), "grouped": (3, 8)}


class _Layer:
    def __init__(self, parameters, kind, activation):
        channels, (taps, group) = parameters.channels, KINDS[kind]
        self.groups, self.activation = channels // (group or channels), activation
        self.weights = parameters.take(2, taps, taps, channels // self.groups, channels)
        self.bias, self.scale = parameters.take(channels), parameters.take(channels)
        self.gain = (taps * taps * channels / self.groups) ** -0.5

    def convolve(self, x, w=None):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "precision": "highest"}
        w = self.weights[0] if w is None else w
        return lax.conv_general_dilated(
            x, w, (1, 1), "SAME", feature_group_count=self.groups, **options
        )

    def __call__(self, x, w=None):
        return self.activation(self.convolve(x, w) * self.gain + self.bias)


def _in_chunks(x, layer):
    def step(i, x):
        part = layer(lax.dynamic_slice_in_dim(x, CHUNK * i, CHUNK))
        return lax.dynamic_update_slice_in_dim(x, part, CHUNK * i, 0)

    return lax.fori_loop(0, BATCH // CHUNK, step, x)


def _on_a_shifted_view(x, layer):
    """Its input and its output both start one element into a larger array."""
    flat, part = x.ravel(), (CHUNK, *x.shape[1:])
    place = slice(1, 1 + np.prod(part))
    return flat.at[place].set(layer(flat[place].reshape(part)).ravel()).reshape(x.shape)


def _with_a_sliced_residual(x, layer):
    return jnp.concatenate([layer(x[:CHUNK]) + x[CHUNK:], x[:CHUNK]])


def _batch_norm(x, layer):
    y = layer.convolve(x).astype(jnp.float32)
    mean, square = y.mean((0, 1, 2)), jnp.square(y).mean((0, 1, 2))
    y = (y - mean) * lax.rsqrt(square - mean**2 + 1e-5) * layer.scale + layer.bias
    return layer.activation(y.astype(x.dtype))


def _layer_norm(x, layer):
    return jax.nn.standardize(layer(x).astype(jnp.float32)).astype(x.dtype) + x


def _normalised(y, axes, two_passes):
    mean = y.mean(axes, keepdims=True)
    if two_passes:
        return (y - mean) * lax.rsqrt(y.var(axes, keepdims=True) + 1e-5)
    return (y - mean) * lax.rsqrt(jnp.square(y).mean(axes, keepdims=True) - mean**2 + 1e-5)


def _group_norm(y, two_passes=False):
    groups = y.astype(jnp.float32).reshape(*y.shape[:-1], 4, -1)
    return _normalised(groups, (1, 2, 4), two_passes).reshape(y.shape).astype(y.dtype)


def _between_layers(work):
    def step(x, layer):
        y = work(layer.convolve(x) * layer.gain + layer.bias) * layer.scale
        return layer(jax.nn.silu(y), layer.weights[1])

    return step


def _channels_first_norm(y):
    first = y.transpose(0, 3, 1, 2)
    groups = first.astype(jnp.float32).reshape(len(y), 2, -1)
    return _normalised(groups, 2, True).reshape(first.shape).astype(y.dtype).transpose(0, 2, 3, 1)


def _instance_norm(y):
    return _normalised(y.astype(jnp.float32), (1, 2), True).astype(y.dtype)


def _norm_of_a_join(x, layer):
    first, second = jnp.split(_group_norm(jnp.concatenate([layer(x), x], -1), True), 2, -1)
    return layer(first, layer.weights[1]) + second


def _upsampled(upsample):
    def step(x, layer):
        images, height, width, channels = x.shape
        y = layer(upsample(x, (images, 2 * height, 2 * width, channels)))
        return y[:, ::2, 1::2] + y[:, 1::2, ::2]

    return step


def _over_a_split_batch(x, layer):
    step = jax.vmap(lambda part: _group_norm(layer(part)) + part)
    return step(x.reshape(-1, CHUNK, *x.shape[1:])).reshape(x.shape)


def _over_stacked_weights(x, layer):
    last, outputs = lax.scan(lambda x, w: (layer(x, w),) * 2, x, layer.weights)
    return last + outputs[0]


def _in_a_branch(x, layer):
    return lax.cond(jnp.isfinite(x).all(), layer, jnp.negative, x)


STEPS = {
    "plain": lambda x, layer: layer(x),
    "residual": lambda x, layer: x + layer(x),
    "in_chunks": _in_chunks,
    "update": lambda x, layer: x.at[1:3].set(layer(x[1:3])),
    "shifted": _on_a_shifted_view,
    "sliced_residual": _with_a_sliced_residual,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _between_layers(_group_norm),
    "two_pass_group_norm": _between_layers(functools.partial(_group_norm, two_passes=True)),
    "channels_first_norm": _between_layers(_channels_first_norm),
    "instance_norm": _between_layers(_instance_norm),
    "squeeze_excite": _between_layers(lambda y: y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True))),
    "joined_norm": _norm_of_a_join,
    "resize": _upsampled(lambda x, shape: jax.image.resize(x, shape, "nearest")),
    "repeat": _upsampled(lambda x, shape: x.repeat(2, 1).repeat(2, 2)),
    "vmap": _over_a_split_batch,
    "scan": _over_stacked_weights,
    "map": lambda x, layer: lax.map(layer, x.reshape(-1, CHUNK, *x.shape[1:])).reshape(x.shape),
    "branch": _in_a_branch,
    "checkpoint": lambda x, layer: jax.checkpoint(functools.partial(layer))(x),
}
ACTIVATIONS = {  # smooth, so that a rounding cannot change a gradient entirely
    "none": lambda y: y,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "in_float32": lambda y: jax.nn.elu(y.astype(jnp.float32)).astype(y.dtype),
    "guarded": lambda y: jnp.where(jnp.isfinite(y), y, 0),
}
