"""Group norms and the like, as each library spells them."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import pytest


def flax_norm(module):
    return lambda y, b: module.apply({"params": {"scale": b, "bias": b}}, y)


def haiku_norm(y, b):
    hk = pytest.importorskip("haiku")
    network = hk.without_apply_rng(hk.transform(lambda y: hk.GroupNorm(2)(y)))
    return network.apply({"group_norm": {"scale": b, "offset": b}}, y)


def keras_norm(y, b, groups=2):
    norm = pytest.importorskip("keras").layers.GroupNormalization(groups)
    with jax.ensure_compile_time_eval():
        norm.build(y.shape)
    return norm.stateless_call([b, b], [], y)[0]


def equinox_norm(y, b):
    norm = eqx.tree_at(lambda norm: (norm.weight, norm.bias), eqx.nn.GroupNorm(2, 8), (b, b))
    return jax.vmap(norm)(y)


def flattened_norm(y, b):
    return jax.nn.standardize(y.reshape(len(y), 2, -1)).reshape(y.shape) * b[:, None, None]


def squeeze_excite(y, b):
    pixels = y.reshape(len(y), -1, y.shape[-1])
    return (pixels * jax.nn.sigmoid(pixels.mean(1, keepdims=True) * b)).reshape(y.shape)


CHANNELS_LAST = {
    "flax": flax_norm(nn.GroupNorm(2)),
    "flax_one_group": flax_norm(nn.GroupNorm(1)),
    "flax_instance": flax_norm(nn.InstanceNorm()),
    "haiku": haiku_norm,
    "keras": keras_norm,
    "keras_instance": functools.partial(keras_norm, groups=-1),
    "squeeze_excite": squeeze_excite,
}


CHANNELS_FIRST = {"equinox": equinox_norm, "flattened": flattened_norm}
