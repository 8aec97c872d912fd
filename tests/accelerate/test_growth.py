"""The work of tracing grows no faster than the program. It is counted in calls, and not timed."""

import cProfile
import functools
import pstats
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, plans_of
from hypothesis import given, settings
from hypothesis import strategies as st
from small_layers import B, W, X, conv, layer

from pallas_conv import accelerate
from pallas_conv._src.accelerate.graph import Graph
from pallas_conv._src.accelerate.patterns import pads

pytestmark = pytest.mark.usefixtures("exact_float32")


def repeated(step):
    def network(depth, x, w, b):
        for _ in range(depth):
            x = step(x, w, b)
        return x

    return network


def batch_norm(y):
    wide = y.astype(jnp.float32)
    return ((wide - wide.mean((0, 1, 2))) * jax.lax.rsqrt(wide.var((0, 1, 2)) + 1)).astype(y.dtype)


def replaced_channels(x, w, b):
    return jnp.concatenate([x[..., :2], layer(x, w, b)[..., :4], x[..., 6:]], -1)


def periodic_stencil(x, w, b):
    return x + 0.1 * conv(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "wrap"), w, "VALID")


def densely_joined(depth, x, w, b):
    for _ in range(depth):
        tiled = jnp.tile(w, (1, 1, x.shape[-1] // 8, 1))
        x = jnp.concatenate([x, conv(jax.nn.relu(batch_norm(x)), tiled)], -1)
    return x


def doubled_indices(depth, x, w, b):
    indices = jnp.arange(12) * 0.5
    for _ in range(depth):
        indices = (indices + indices) * 0.5
    return conv(x[:, jnp.floor(indices).astype(int)], w)


def decayed_weights(depth, x, w, b):
    for _ in range(depth):
        w = w * 0.999
    return conv(x, w)


def nested_joins(depth, x, w, b):
    y = x
    for _ in range(depth):
        y = jnp.concatenate([y, x], -1)
    return conv(y, jnp.tile(w, (1, 1, depth + 1, 1)) / depth)


def long_epilogue(depth, x, w, b):
    y = conv(x, w)
    for _ in range(depth):
        y = (y + jnp.tanh(y)) * 0.5
    return y


def long_prologue(depth, x, w, b):
    for _ in range(depth):
        x = x + jnp.sin(x)
    return conv(x, w)


def many_sums(depth, x, w, b):
    y = conv(x, w)
    return sum((y * (b + i)).sum((0, 1, 2)) for i in range(depth))


def repeated_sums(depth, x, w, b):
    y = conv(x, w)
    for _ in range(depth):
        y = y.sum(1, keepdims=True)
    return y


NETWORKS = {
    "residual": repeated(lambda x, w, b: x + layer(x, w, b)),
    "normalised_residual": repeated(lambda x, w, b: x + conv(jax.nn.relu(batch_norm(x)), w)),
    "replaced_channels": repeated(replaced_channels),
    "periodic_stencil": repeated(periodic_stencil),
    "densely_joined": densely_joined,
    "doubled_indices": doubled_indices,
    "decayed_weights": decayed_weights,
    "nested_joins": nested_joins,
    "long_epilogue": long_epilogue,
    "long_prologue": long_prologue,
    "many_sums": many_sums,
    "repeated_sums": repeated_sums,
}


def calls_to_trace(fn):
    arguments = (jax.ShapeDtypeStruct(each.shape, jnp.bfloat16) for each in (X, W, B))
    accelerate(layer).trace(X, W, B)  # does the imports
    jax.clear_caches()
    with cProfile.Profile() as profile:
        accelerate(fn).trace(*arguments)
    return pstats.Stats(profile).total_calls


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_five_times_the_depth_takes_at_most_six_times_the_calls(name, trains):
    def at(depth):
        network = functools.partial(NETWORKS[name], depth)
        loss = jax.grad(lambda *args: jnp.square(network(*args)).sum(), (0, 1, 2))
        return calls_to_trace(loss if trains else network)

    shallow = at(13)
    assert at(65) < 6 * shallow


@pytest.mark.parametrize(
    "name", ["decayed_weights", "nested_joins", "doubled_indices", "repeated_sums"]
)
def test_a_long_chain_needs_no_deep_stack(name):
    fn = functools.partial(NETWORKS[name], 600)
    assert len(plans_of(accelerate(fn), X, W, B)) == 1


@pytest.mark.parametrize("name", NETWORKS)
def test_a_program_past_the_limits_keeps_its_values(name):
    fn = functools.partial(NETWORKS[name], 18)
    assert_close(accelerate(fn)(X, W / 2, B), jax.jit(fn)(X, W / 2, B))


LONG = {
    **{
        mode: functools.partial(jnp.pad, pad_width=((0, 0), (2, 2), (0, 0)), mode=mode)
        for mode in ("reflect", "wrap", "edge")
    },
    "resize": lambda x: jax.image.resize(x, (1, 2 * x.shape[1], 1), "nearest"),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_signal_takes_no_memory_to_trace(name):
    def fn(x, w):
        layout = "NWC", "WIO", "NWC"
        return jax.lax.conv_general_dilated(LONG[name](x), w, (1,), "VALID", None, None, layout)

    def peak(length):
        shapes = (1, length, 1), (5, 1, 1)
        tracemalloc.start()
        accelerate(fn).trace(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(100)  # fills the caches
    assert peak(4 * 10**6) < 8 * 2**20  # an index for each sample would take 32 MB


def pad_of(fn, size):
    return pads.with_own_pixels(*Graph.trace(fn, jnp.zeros(size)).outputs)


def indices_of(pad, size):
    return np.pad(np.arange(size), pad.edges, "wrap" if pad.mode == "circular" else str(pad.mode))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.data(), st.integers(1, 5))
def test_joined_slices_are_a_pad_only_if_numpy_agrees(data, size):
    ends = st.tuples(st.integers(0, size), st.integers(0, size)).map(sorted)
    pieces = st.lists(st.tuples(ends, st.sampled_from([1, -1])), max_size=2)
    parts = [*data.draw(pieces), ((0, size), 1), *data.draw(pieces)]

    def joined(xp, x):
        return xp.concatenate([x[first:stop][::step] for (first, stop), step in parts])

    if found := pad_of(functools.partial(joined, jnp), size):
        np.testing.assert_array_equal(indices_of(found, size), joined(np, np.arange(size)))


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
@pytest.mark.parametrize("edges", [(0, 1), (3, 0), (2, 2), (7, 5)])
def test_jaxs_own_pads_are_found(mode, edges):
    found = pad_of(lambda x: jnp.pad(x, edges, mode), 4)
    np.testing.assert_array_equal(indices_of(found, 4), np.pad(np.arange(4), edges, mode))
