"""Whatever reshapes a model has, the work around a layer reaches fusion in the layer's shape."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_accelerate import (
    NCHW,
    W_FIRST,
    X_FIRST,
    B,
    W,
    X,
    assert_close,
    assert_same,
    conv,
    exact_float32,
    fused,
    layer,
    normal,
    with_gradients,
)

from pallas_conv import accelerate
from pallas_conv._src.accelerate import layout
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.program import Program
from pallas_conv._src.accelerate.view import View
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.spec.elementwise import tracing

__all__ = ["exact_float32"]


def laid_out(fn, *args):
    """The program that the first pass makes."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    return jax.make_jaxpr(lambda *a: layout.evaluate(jaxpr, a, Options(), jaxprs.bind))(*args)


def obstacles(jaxpr, shape):
    """What is done to large arrays, but for what a kernel on images of this shape can do."""
    found = []
    for eqn in Program(jaxpr).eqns:
        name, avals = eqn.primitive.name, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        large = {aval.shape for aval in avals if aval.size > shape[0] * shape[-1]}
        if "call" in eqn.params or not large or avals[0].size == W.size:
            continue
        is_sum = name == "reduce_sum" and eqn.params["axes"] in ((1, 2), (0, 1, 2))
        if large != {shape} or not (
            is_sum or tracing.is_elementwise(eqn) or name == "broadcast_in_dim"
        ):
            found.append(name)
    return found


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


@pytest.mark.parametrize("name", [*CHANNELS_LAST, *CHANNELS_FIRST])
def test_a_norm_between_layers_has_their_shape_in_both_directions(name):
    is_first = name in CHANNELS_FIRST
    norm = (CHANNELS_LAST | CHANNELS_FIRST)[name]
    convolve = functools.partial(conv, layout=NCHW) if is_first else conv
    args = (X_FIRST, W_FIRST, B) if is_first else (X, W, B)

    @with_gradients
    def step(x, w, b):
        return convolve(jax.nn.silu(norm(convolve(x, w), b)).astype(x.dtype), w)

    for dtype in (jnp.float32, jnp.bfloat16):
        found = obstacles(laid_out(step, *(array.astype(dtype) for array in args)), X.shape)
        assert found == (["transpose"] * 3 if is_first else [])  # `x`, the result and `dx`
    assert_close(accelerate(step)(*args), jax.jit(step)(*args))


def test_a_norm_of_an_argument_takes_the_shape_of_the_layer_after_it():
    def fn(x, w, b):
        return conv(keras_norm(x, b), w)

    assert obstacles(laid_out(fn, X, W, B), X.shape) == []
    assert_same(fn, X, W, B)


def test_reshapes_far_from_any_layer_stay_as_they_are():
    flat = Program(laid_out(lambda x, w, b: (conv(x, w), keras_norm(x, b)), X, W, B))
    assert (1, 2, 4) in [eqn.params.get("axes") for eqn in flat.eqns]


def test_a_16_bit_sum_over_a_group_is_rounded_once():
    def total(x, w):
        return lax.reduce_sum(conv(x, w).reshape(1, 4, 1, 2), (1, 3))

    x = np.full((1, 2, 2, 2), [30000, -30000], np.float16)
    with jax.default_device(jax.devices("cpu")[0]):  # on a GPU lax's own sum overflows
        assert accelerate(total)(x, np.eye(2, dtype=x.dtype)[None, None]) == 0


def test_vmap_of_a_function_that_takes_a_batch_fuses():
    def network(x, w, b):
        y = layer(x, w, b)
        y = nn.avg_pool(jnp.concatenate([y[..., :3], y[..., 3:] * 2], -1), (2, 1), (2, 1))
        y = jax.nn.softplus(conv(jnp.pad(y, ((0, 0), (1, 1), (1, 1), (0, 0))), w, "VALID") + y)
        return conv(CHANNELS_LAST["flax"](y, b), w)

    fn, args = jax.vmap(network, (0, None, None)), (normal(3, *X.shape), W, B)
    assert fused(jax.vmap(layer, (0, None, None)), *args) == ["bias, relu"]
    flat = Program(laid_out(fn, *args))
    large = [eqn for eqn in flat.eqns if eqn.outvars[0].aval.size > 6 * 8]
    assert [eqn.outvars for eqn in large if eqn.outvars[0].aval.ndim != 4] == [flat.outputs]
    assert "pad" not in [eqn.primitive.name for eqn in large]
    assert_same(fn, *args)


def test_an_activation_after_a_pixel_shuffle_is_fused_but_a_residual_is_not():
    def shuffled(x, w):
        return conv(x, w).reshape(2, 6, 5, 2, 2, 2).swapaxes(2, 3).reshape(2, 12, 10, 2)

    def fn(x, w, b, skip):
        return jnp.tanh(shuffled(x, w) + b[:2]) + skip

    args = X, W, B, normal(2, 12, 10, 2)
    assert fused(fn, *args) == ["bias, tanh"]
    assert_same(fn, *args)


def random_shape(rng, size):
    shape = [1] * rng.integers(1, 5)
    for prime in (2, 3):
        while size % prime == 0:
            shape[rng.integers(len(shape))] *= prime
            size //= prime
    return shape


def test_random_views_equal_numpys(monkeypatch):
    def broadcast(array, shape, axes):
        units = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        assert list(axes) == sorted(axes)
        return np.broadcast_to(array.reshape(units), shape)

    monkeypatch.setattr(lax, "reshape", np.reshape)  # so that nothing is compiled
    monkeypatch.setattr(lax, "transpose", np.transpose)
    monkeypatch.setattr(lax, "broadcast_in_dim", broadcast)
    rng = np.random.default_rng(0)
    for _ in range(500):
        value = np.arange(72).reshape(random_shape(rng, 72))
        view = View.of(value)
        for step in rng.integers(3, size=5):
            if step == 0:
                order = rng.permutation(value.ndim)
                value, view = value.transpose(order), view.transposed(order)
            elif step == 1:
                value = value.reshape(random_shape(rng, value.size))
                view = view.reshaped(value.shape) or View.of(value)
            else:
                axis, places = rng.integers(value.ndim + 1), range(value.ndim)
                value = np.stack([value, value], axis)
                view = view.moved({i: i + int(i >= axis) for i in places}, value.shape)
        np.testing.assert_array_equal(view.value(), value, strict=True)

        other = View.of(value.reshape(random_shape(rng, value.size))).reshaped(value.shape)
        if other:
            np.testing.assert_array_equal(view.arranged(other.axes), other.array, strict=True)
