"""Random small programs in plain JAX: layers among slices, loops, norms, pools and resizes."""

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
    images: str = "normal"  # a name in `IMAGES`

    @classmethod
    def draw(cls, seed, channels):
        """An odd seed gives hard images, and only steps that are stable on those."""
        rng, hard = np.random.default_rng(seed), seed % 2 == 1

        def pick(choices):
            return list(choices)[rng.integers(len(choices))]

        names = [name for name in STEPS if not (hard and name in _FOR_NORMAL_IMAGES)]
        steps = tuple((pick(names), pick(KINDS), pick(ACTIVATIONS)) for _ in range(pick([1, 2, 2])))
        shape = (BATCH, *pick([(8, 8), (9, 7)]), pick(channels))
        dtype = pick(["bfloat16", "bfloat16", "float16", "float32"])
        donates, differentiates = pick([False, True]), pick([False, False, True])
        images = pick(sorted(IMAGES.keys() - {"normal"})) if hard else "normal"
        return cls(steps, shape, dtype, donates, differentiates, images)

    def arguments(self):
        """The images, and all the parameters in one flat vector."""
        rng, channels = np.random.default_rng(0), self.shape[-1]
        sizes = self.shape, (len(self.steps) * (2 * 9 * channels + 8) * channels + 1,)
        x, flat = (rng.standard_normal(size, np.float32) for size in sizes)
        return [each.astype(self.dtype) for each in (IMAGES[self.images](x), flat)]

    def over_all_taps(self, flags):
        """Spreads each flag on a parameter over the taps of its channel and feature."""
        parameters = _Parameters(flags.copy(), self.shape[-1])
        for _, kind, _ in self.steps:
            weights = _Layer(parameters, kind, None).weights  # a view
            weights |= weights.any((1, 2), keepdims=True)
        return parameters.flat

    def function(self):
        """It computes in the dtype of its arguments."""

        def forward(x, flat):
            parameters = _Parameters(flat, x.shape[-1])
            for step, kind, activation in self.steps:
                x = STEPS[step](x, _Layer(parameters, kind, ACTIVATIONS[activation]))
            return x

        def backward(x, flat):
            y, pull_back = jax.vjp(forward, x, flat)
            return pull_back(jnp.cos(y) if self.images == "normal" else _fixed_cotangent(y))

        fn = backward if self.differentiates else forward
        return jax.jit(fn, donate_argnums=0) if self.donates else fn


def _fixed_cotangent(y):
    """It does not depend on `y`, whose rounding at an offset would change a cosine entirely."""
    return np.random.default_rng(1).integers(-4, 5, y.shape).astype(y.dtype) / 4


def _with_a_pixel(value):
    def images(x):
        x[0, -1, -1, 0] = value
        return x

    return images


IMAGES = {
    "normal": lambda x: x,
    "offset": lambda x: x + 40,
    "nearly_flat": lambda x: 4 * x[:, :1, :1] + x / 16,
    "flat": lambda x: 32 * x[:, :1, :1] + 0 * x,
    "half_empty": lambda x: x * (np.arange(x.shape[2]) < 4)[:, None],
    "infinite": _with_a_pixel(np.inf),
    "nan": _with_a_pixel(np.nan),
}


def _wide(y):
    return y.astype(jnp.promote_types(y.dtype, jnp.float32))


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

    def convolve(self, x, w=None, stride=1, padding="SAME"):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "precision": "highest"}
        w = self.weights[0] if w is None else w
        return lax.conv_general_dilated(
            x, w, (stride, stride), padding, feature_group_count=self.groups, **options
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
    y = _wide(layer.convolve(x))
    mean, square = y.mean((0, 1, 2)), jnp.square(y).mean((0, 1, 2))
    y = (y - mean) * lax.rsqrt(square - mean**2 + 1e-5) * layer.scale + layer.bias
    return layer.activation(y.astype(x.dtype))


def _layer_norm(x, layer):
    return jax.nn.standardize(_wide(layer(x))).astype(x.dtype) + x


def _normalised(y, axes, two_passes):
    mean = y.mean(axes, keepdims=True)
    if two_passes:
        return (y - mean) * lax.rsqrt(y.var(axes, keepdims=True) + 1e-5)
    return (y - mean) * lax.rsqrt(jnp.square(y).mean(axes, keepdims=True) - mean**2 + 1e-5)


def _group_norm(y, two_passes=False):
    groups = _wide(y).reshape(*y.shape[:-1], 4, -1)
    return _normalised(groups, (1, 2, 4), two_passes).reshape(y.shape).astype(y.dtype)


def _between_layers(work):
    def step(x, layer):
        y = work(layer.convolve(x) * layer.gain + layer.bias) * layer.scale
        return layer(jax.nn.silu(y), layer.weights[1])

    return step


def _channels_first_norm(y):
    first = y.transpose(0, 3, 1, 2)
    groups = _wide(first).reshape(len(y), 2, -1)
    return _normalised(groups, 2, True).reshape(first.shape).astype(y.dtype).transpose(0, 2, 3, 1)


def _instance_norm(y):
    return _normalised(_wide(y), (1, 2), True).astype(y.dtype)


def _norm_of_a_join(x, layer):
    first, second = jnp.split(_group_norm(jnp.concatenate([layer(x), x], -1), True), 2, -1)
    return layer(first, layer.weights[1]) + second


def _upsampled(upsample):
    def step(x, layer):
        images, height, width, channels = x.shape
        y = layer(upsample(x, (images, 2 * height, 2 * width, channels)))
        return y[:, ::2, 1::2] + y[:, 1::2, ::2]

    return step


def _enlarged_result(enlarge):
    def step(x, layer):
        y = layer.activation(enlarge(x, layer) * layer.gain)
        return y[:, ::2, 1::2] + y[:, 1::2, ::2]

    return step


def _bilinear(x, layer):
    images, height, width, channels = x.shape
    return jax.image.resize(layer.convolve(x), (images, 2 * height, 2 * width, channels), "linear")


def _for_each_phase(w, axis):
    return jnp.concatenate([w * factor for factor in (1, -0.5, 0.25, -1)], axis)


def _pixel_shuffle(x, layer):
    images, height, width, channels = x.shape
    y = layer.convolve(x, _for_each_phase(layer.weights[0], -1))
    y = y.reshape(images, height, width, 2, 2, channels).swapaxes(2, 3)
    return y.reshape(images, 2 * height, 2 * width, channels)


def _windows(x):
    """Returns the 2×2 windows of images that have six rows and columns."""
    return x.reshape(len(x), 3, 2, 3, 2, -1)


def _padded_like(y, x):
    return jnp.pad(y, [(0, size - small) for size, small in zip(x.shape, y.shape, strict=True)])


def _of_unshuffled_pixels(x, layer):
    blocks = _windows(x[:, :6, :6]).swapaxes(2, 3).reshape(len(x), 3, 3, -1)
    return _padded_like(layer(blocks, _for_each_phase(layer.weights[0], -2)), x)


def _with_a_pool(x, layer):
    return _padded_like(_windows(layer(x[:, :6, :6])).mean((2, 4)), x)


def _with_a_dense_layer(x, layer):
    matrix = jnp.resize(layer.weights[1], (x.shape[-1],) * 2) * x.shape[-1] ** -0.5
    tokens = layer(x).reshape(len(x), -1, x.shape[-1])
    return x + jnp.tanh(jnp.matmul(tokens, matrix, precision="highest")).reshape(x.shape)


def _with_padding(mode):
    def step(x, layer):
        edge = len(layer.weights[0]) // 2
        padded = jnp.pad(x, [(0, 0), (edge, edge), (edge, edge), (0, 0)], mode)
        return layer.activation(layer.convolve(padded, padding="VALID") * layer.gain)

    return step


def _cropped(x, layer):
    edge = len(layer.weights[0]) - 1
    y = layer.convolve(x, padding=[(edge, edge)] * 2) * layer.gain + layer.bias
    return layer.activation(y[:, : x.shape[1], edge:])


def _with_a_shared_input(x, layer):
    """The layer can store its input, which a reversal reads before it."""
    shared = jnp.tanh(x * layer.scale)
    return shared[:, :, ::-1] + layer(shared)[:, ::-1]


def _masked_pool(x, layer):
    """Some windows hold nothing but −∞. The others' maxima are far apart, so no rounding ties."""
    is_kept = (np.arange(x.shape[1]) % 4 == 2)[:, None, None]
    ramp = 4 * (np.arange(x.shape[2]) % 3)[:, None].astype(x.dtype)
    y = jnp.where(is_kept, jnp.tanh(layer.convolve(x) * layer.gain), -jnp.inf) + ramp + layer.bias
    pooled = lax.reduce_window(y, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")
    return _finite(pooled) / 4


@jax.custom_jvp
def _finite(y):
    """Its gradient passes straight through, so a masked window has one too."""
    return jnp.where(jnp.isfinite(y), y, 0)


_finite.defjvps(lambda tangent, *_: tangent)


def _causal(x, layer):
    """Its later taps are masked, as in a PixelCNN."""
    taps = len(layer.weights[0])
    is_past = (np.arange(taps * taps) <= taps * taps // 2).reshape(taps, taps, 1, 1)
    return layer(x, layer.weights[0] * is_past)


def _with_an_unread_edge(x, layer):
    """With a stride of 4 and no padding, no output reads the last pixel of the last row."""
    y = layer.convolve(x, stride=4, padding="VALID") * layer.gain + layer.bias
    return _padded_like(layer.activation(y), x)


def _guarded_mean(y):
    """The squares are scaled down before they are summed."""
    largest = lax.stop_gradient(abs(y).max((1, 2), keepdims=True))
    return y / largest * lax.rsqrt(jnp.square(y / largest).mean((1, 2), keepdims=True))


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
    "guarded_mean": _between_layers(_guarded_mean),
    "masked_pool": _masked_pool,
    "causal": _causal,
    "unread_edge": _with_an_unread_edge,
    "joined_norm": _norm_of_a_join,
    "resize": _upsampled(lambda x, shape: jax.image.resize(x, shape, "nearest")),
    "repeat": _upsampled(lambda x, shape: x.repeat(2, 1).repeat(2, 2)),
    "bilinear": _enlarged_result(_bilinear),
    "shuffle": _enlarged_result(_pixel_shuffle),
    "unshuffle": _of_unshuffled_pixels,
    "pool": _with_a_pool,
    "dense_layer": _with_a_dense_layer,
    "wrap": _with_padding("wrap"),
    "reflect": _with_padding("reflect"),
    "crop": _cropped,
    "shared_input": _with_a_shared_input,
    "joined_rows": lambda x, layer: layer(jnp.concatenate([x[:, -2:], x[:, :-2]], 1)),
    "vmap": _over_a_split_batch,
    "scan": _over_stacked_weights,
    "map": lambda x, layer: lax.map(layer, x.reshape(-1, CHUNK, *x.shape[1:])).reshape(x.shape),
    "branch": _in_a_branch,
    "checkpoint": lambda x, layer: jax.checkpoint(functools.partial(layer))(x),
}
# A one-pass variance cancels at an offset, and JAX's resize spreads a NaN over a whole image.
_FOR_NORMAL_IMAGES = {"batch_norm", "layer_norm", "group_norm", "vmap", "bilinear"}
ACTIVATIONS = {  # smooth, so that a rounding cannot change a gradient entirely
    "none": lambda y: y,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "in_float32": lambda y: jax.nn.elu(_wide(y)).astype(y.dtype),
    "snake": lambda y: y + jnp.sin(y) ** 2,
    "guarded": lambda y: jnp.where(jnp.isfinite(y), y, 0),
}
