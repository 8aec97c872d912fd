"""Standardisation and weight norm, gathered into one launch for each direction."""

import itertools

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_conv
from pallas_conv._src.accelerate import parameters, passes
from pallas_conv._src.accelerate.graph import Graph
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.primitive import foreach

WIDTHS = (12, 12, 20, 8, 36)
X = np.random.default_rng(0).standard_normal((2, 5, WIDTHS[0]), np.float32)


def by_hand(w, gain, axes):
    w -= w.mean(axes, keepdims=True)
    return w / jnp.sqrt(jnp.square(w).mean(axes, keepdims=True) + 1e-5)


def by_std(w, gain, axes):
    return (w - w.mean(axes, keepdims=True)) / (w.std(axes, keepdims=True) + 1e-5)


def as_in_nfnet(w, gain, axes):
    mean, variance = jnp.mean(w, axes, keepdims=True), jnp.var(w, axes, keepdims=True)
    scale = lax.rsqrt(jnp.maximum(variance * (w.size // gain.size), 1e-4))
    scale *= gain.reshape(mean.shape)
    return w * scale - mean * scale


def by_norm(w, gain, axes):
    norm = jnp.linalg.vector_norm(w, axis=axes, keepdims=True)
    return w / norm * gain.reshape(norm.shape)


def flattened(w, gain, axes):
    matrix, axis = (w.reshape(-1, gain.size), 0) if 0 in axes else (w.reshape(gain.size, -1), 1)
    return jax.nn.standardize(matrix, axis).reshape(w.shape)


SPELLINGS = [by_hand, by_std, as_in_nfnet, by_norm, flattened]


def layers_for(layout, widths=WIDTHS):
    rng, layers = np.random.default_rng(1), []
    for sizes in itertools.pairwise(widths):
        shape = [dict(zip("IOW", (*sizes, 3), strict=True))[axis] for axis in layout]
        gain = rng.random(sizes[1], np.float32) + 0.5
        layers.append({"w": rng.standard_normal(shape, np.float32) + 0.3, "gain": gain})
    return layers


def conv(x, w, layout="WIO"):
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", layout, "NWC"))


def network(normalise, layout="WIO", summed="WI"):
    def apply(layers, x):
        for layer in layers:
            w = normalise(layer["w"], layer["gain"], tuple(sorted(map(layout.index, summed))))
            x = jnp.tanh(conv(x, w.astype(x.dtype), layout) / 4)
        return x

    return apply


def step(apply):
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.sin(apply(*args).astype(jnp.float32))))


def launches(fn, *args, **options):
    """The number of jobs in each launch that has sums."""
    eqns = jaxprs.equations(jax.jit(pallas_conv.accelerate(fn, **options)).trace(*args).jaxpr)
    calls = [eqn.params["call"] for eqn in eqns if eqn.primitive is foreach.foreach_p]
    return [len(call.jobs) for call in calls if call.jobs[0].sum_count]


def gathered(fn, *args, on_kernel=False, changes=True):
    """Runs the passes up to this one, with exact layers, so that only the gathering can differ."""
    with jax.default_matmul_precision("highest"):
        graph = Graph.trace(fn, *args)
    for each in passes.PASSES[: passes.PASSES.index(parameters.gather_parameters)]:
        graph = each(graph, Options())
    options = Options(interpret=on_kernel and not harness.ON_GPU, has_parameters=True)
    after = parameters.gather_parameters(graph, options)
    assert (after is not graph) == changes
    return [jax.jit(each.run)(*jax.tree.leaves(args)) for each in (after, graph)]


def assert_close(ours, theirs, tolerance=2e-5):
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(np.nan_to_num(b)).max())


@pytest.mark.parametrize("layout", ["WIO", "OIW"])
@pytest.mark.parametrize("normalise", SPELLINGS)
def test_each_direction_takes_one_launch(normalise, layout):
    train, layers = step(network(normalise, layout)), layers_for(layout)
    assert launches(train, layers, X) == [4, 4]
    assert launches(train, layers, X, precision="BF16_BF16_F32") == [4, 4]
    assert launches(train, layers, X.astype(jnp.bfloat16)) == [4, 4]
    assert_close(*gathered(train, layers, X))


@pytest.mark.parametrize(("normalise", "layout"), [(by_hand, "WIO"), (as_in_nfnet, "OIW")])
def test_the_kernel_runs_both_directions(normalise, layout):
    train, layers = step(network(normalise, layout)), layers_for(layout)
    assert_close(*gathered(train, layers, X, on_kernel=True))


@pytest.mark.parametrize("normalise", SPELLINGS)
def test_xla_is_left_no_sum_over_weights(normalise):
    h100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=132, platform="cuda")
    fast = pallas_conv.accelerate(step(network(normalise)))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        text = harness.lowered_for_cuda(fast, layers_for("WIO"), X).as_text()
    assert "sqrt" not in "".join(line for line in text.splitlines() if "custom_call" not in line)


def test_flax_weight_norm():
    model = nn.Sequential([nn.WeightNorm(nn.Conv(width, (3,))) for width in WIDTHS[1:]])
    train, variables = step(model.apply), model.init(jax.random.key(0), X)
    assert launches(train, variables, X) == [4, 4]
    assert_close(*gathered(train, variables, X))


def test_equinox_weight_norm():
    eqx = pytest.importorskip("equinox")
    pairs = zip(itertools.pairwise(WIDTHS), jax.random.split(jax.random.key(0), 4), strict=True)
    layers = [eqx.nn.WeightNorm(eqx.nn.Conv1d(*sizes, 3, padding=1, key=k)) for sizes, k in pairs]
    arrays, rest = eqx.partition(layers, eqx.is_array)

    train = step(lambda arrays, x: jax.vmap(eqx.nn.Sequential(eqx.combine(arrays, rest)))(x.mT))

    assert launches(train, arrays, X) == [4, 4]
    assert_close(*gathered(train, arrays, X))


def with_sums_on_the_wrong_axis(w, gain, axes):
    return w - w.mean(axes)[:, None]


def with_a_sum_of_another_size(w, gain, axes):
    return w * (gain + jnp.ones((2, gain.size)).sum(0)) - w.mean(axes)


def with_a_stopped_gradient(w, gain, axes):
    return w / lax.stop_gradient(w.std(axes))


@pytest.mark.parametrize(
    ("apply", "in_gradient"),
    [
        (network(by_hand, summed="WO"), False),
        (network(by_hand, summed="I"), False),
        (network(by_hand, summed="WIO"), False),
        (network(with_sums_on_the_wrong_axis), False),
        (network(with_a_sum_of_another_size), True),
        (network(with_a_stopped_gradient), False),
    ],
    ids=["channels", "taps", "all", "broadcast", "constant", "stopped"],
)
def test_near_misses_keep_their_meaning(apply, in_gradient):
    layers = layers_for("WIO", widths=(12,) * 5)  # so that sizes cannot tell the axes apart
    assert not launches(apply, layers, X)
    assert_close(*gathered(step(apply), layers, X, changes=in_gradient))


def test_features_that_fill_no_vector_are_left_to_xla():
    train, layers = step(network(by_hand)), layers_for("WIO", widths=(12, 8, 6, 8, 4))
    assert launches(train, layers, X) == [3, 3]
    assert_close(*gathered(train, layers, X))


def test_tall_and_narrow_weights_are_left_to_xla():
    layers = layers_for("WIO", widths=(8192, 4, 4))
    assert not launches(network(by_hand), layers, jnp.zeros((1, 5, 8192)))


def test_shared_weights_and_a_penalty():
    def apply(layers, x):
        weights = [by_hand(each["w"], None, (0, 1)) for each in layers]
        for w in (*weights, *weights):
            x = jnp.tanh(conv(x, w) / 4)
        return x + 0.01 * sum(jnp.sum(each["w"] ** 2) for each in layers)

    layers = layers_for("WIO", widths=(12,) * 4)
    assert launches(step(apply), layers, X) == [3, 3]
    assert_close(*gathered(step(apply), layers, X))


def test_a_launch_does_not_wait_for_a_later_step():
    def two_steps(layers, x):
        for _ in range(2):
            _, slopes = step(network(by_hand))(layers, x)
            layers = jax.tree.map(lambda w, slope: w - 0.1 * slope, layers, slopes)
        return layers

    assert launches(two_steps, layers_for("WIO"), X) == [4, 4, 4]
    assert_close(*gathered(two_steps, layers_for("WIO"), X))


def test_the_gradients_of_group_norms_end_in_one_launch():
    blocks = [(nn.Conv(w, (3,), use_bias=False), nn.GroupNorm(2), nn.relu) for w in (16, 24, 16)]
    model = nn.Sequential([layer for block in blocks for layer in block])
    train, variables = step(model.apply), model.init(jax.random.key(0), X)
    assert launches(train, variables, X) == [6]
    assert_close(*gathered(train, variables, X, on_kernel=True))


def test_explain_lists_the_launches():
    fast = pallas_conv.accelerate(step(network(by_hand)))
    report = repr(pallas_conv.explain(fast, layers_for("WIO"), X, device="H100"))
    assert report.count("4 arrays, 2,496 values") == 2


def test_a_large_mean_does_not_cancel_and_a_nan_stays_in_its_feature():
    def side_by_side(layers, x):
        return jnp.concatenate([conv(x, by_hand(each["w"], None, (0, 1))) for each in layers], -1)

    layers = layers_for("WIO", widths=(12,) * 4)
    layers[0]["w"] += 1000
    layers[1]["w"][2, 11, 11] = np.nan
    assert launches(step(side_by_side), layers, X) == [3, 3]
    for fn in (side_by_side, lambda *args: step(side_by_side)(*args)[1]):
        ours, theirs = gathered(fn, layers, X, on_kernel=True)
        assert sum(np.isnan(each).any(tuple(range(each.ndim - 1))).sum() for each in ours) == 1
        assert_close(ours, theirs, tolerance=1000 * 2**-20)  # a few roundings of the mean


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: jax.grad(lambda *args: jnp.sum(fn(*args)[1][0]["w"] ** 2)),
        lambda fn: (
            lambda layers, x: jax.vmap(fn, (0, None))(
                jax.tree.map(lambda w: jnp.stack([w, w + 1]), layers), x
            )
        ),
    ],
    ids=["grad", "ensemble"],
)
def test_transformations(transform):
    train, layers = step(network(as_in_nfnet)), layers_for("WIO")
    with jax.default_matmul_precision("highest"):
        both = [jax.jit(transform(fn))(layers, X) for fn in (pallas_conv.accelerate(train), train)]
    assert_close(*map(jax.tree.leaves, both))


@pytest.mark.parametrize("normalise", [by_hand, as_in_nfnet])
def test_a_layer_with_one_feature_is_left_out(normalise):
    train, layers = step(network(normalise)), layers_for("WIO", (*WIDTHS, 1))
    assert launches(train, layers, X) == [4, 4]
    assert_close(*gathered(train, layers, X))


@pytest.mark.parametrize("sizes", ["batch, 5, 12", "2, width, 12", "batch, width, 12"])
def test_a_step_is_exported_with_symbolic_sizes(sizes):
    train, layers = step(network(by_hand)), layers_for("WIO")
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), X.dtype)
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(jax.jit(pallas_conv.accelerate(train)))(layers, symbolic)
        both = exported.call(layers, X), jax.jit(train)(layers, X)
    assert_close(*map(jax.tree.leaves, both))
