"""Each pass on a graph, with a near miss that it must leave alone. Nothing is compiled."""

import jax
import jax.numpy as jnp
import pytest
from graphs import after, before, names
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from small_layers import NCHW, W_FIRST, X_FIRST, B, W, X, conv, layer

from pallas_conv._src.accelerate import fusion, layout, parameters, passes, pools, relu_masks
from pallas_conv._src.accelerate.graph import MOMENTS, Graph
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.reductions import duplicates, joins, variances

PIXELS = (0, 1, 2)


def is_left_alone(each, fn, *args, **options):
    graph = before(each, fn, *args, **options)
    return each(graph, Options(**options)) is graph


@pytest.mark.parametrize("each", passes.PASSES, ids=lambda each: each.__name__)
def test_a_graph_with_no_layer_keeps_its_nodes(each):
    graph = Graph.trace(lambda x, y: jnp.tanh(x + y).sum(PIXELS), X, X)
    assert names(each(graph, Options(has_parameters=True))) == names(graph)


def test_only_a_loop_with_a_convolution_is_rewritten():
    def loop(step):
        return lambda x, w: lax.scan(lambda x, _: (step(x, w), None), x, length=2)

    [scan] = after(passes.rewrite_nested, loop(conv), X, W).nodes
    assert scan.nested_names == {"pallas_conv"}
    assert is_left_alone(passes.rewrite_nested, loop(lambda x, w: x + w.sum()), X, W)


def test_a_mask_reads_the_relus_result():
    activation, mask = after(relu_masks.mask_by_result, lambda z: (jax.nn.relu(z), z > 0), X).nodes
    assert mask.inputs[0] is activation.output
    assert is_left_alone(relu_masks.mask_by_result, lambda z: (jax.nn.relu(z), z > 1), X)
    assert is_left_alone(relu_masks.mask_by_result, lambda z: (jax.nn.relu(z), z >= 0), X)


def test_channels_first_layers_have_no_transpose_between_them():
    def fn(x, w):
        return conv(lax.tanh(conv(x, w, layout=NCHW)), w, layout=NCHW)

    found = names(after(layout.make_channels_last, fn, X_FIRST, W_FIRST))
    assert found == ["transpose", "transpose", "pallas_conv", "tanh", "pallas_conv", "transpose"]


def test_equal_sums_become_one():
    def fn(other):
        return lambda x, w: (((y := conv(x, w)) * 2).sum(PIXELS), (y * other).sum(PIXELS))

    assert names(after(duplicates.merge_duplicates, fn(2), X, W)) == [
        "pallas_conv",
        "mul",
        "reduce_sum",
    ]
    assert is_left_alone(duplicates.merge_duplicates, fn(3), X, W)


def test_only_a_variance_of_16_bit_values_or_of_tf32_products_uses_moments():
    def fn(x, w):
        return conv(x, w).astype(jnp.float32).var(PIXELS)

    narrow = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert MOMENTS in names(after(variances.use_moments, fn, *narrow))
    assert MOMENTS in names(after(variances.use_moments, fn, X, W))
    with jax.default_matmul_precision("highest"):
        assert is_left_alone(variances.use_moments, lambda x, w: fn(x, w), X, W)


def test_a_sum_over_joined_channels_is_made_for_each_part():
    def fn(axis):
        return lambda x, w: jnp.concatenate([conv(x, w), x], axis).sum(PIXELS)

    graph = after(joins.sum_each_part, fn(-1), X, W)
    assert [node.inputs[0].shape for node in graph.nodes if node.name == "reduce_sum"] == [
        X.shape
    ] * 2
    assert is_left_alone(joins.sum_each_part, fn(1), X, W)


def test_conversions_of_weights_share_a_launch():
    def fn(x, weights):
        for w in weights:
            x = conv(x, w.astype(x.dtype))
        return x

    x = X.astype(jnp.bfloat16)
    found = names(after(parameters.gather_parameters, fn, x, [W] * 4, has_parameters=True))
    assert found == ["pallas_foreach", *["pallas_conv"] * 4]
    assert is_left_alone(parameters.gather_parameters, fn, x, [W] * 3, has_parameters=True)
    assert is_left_alone(parameters.gather_parameters, fn, x, [W] * 4, has_parameters=False)


def test_a_gathered_launch_takes_no_jobs_metadata():
    def fn(x, weights):
        for number, w in enumerate(weights):
            with set_xla_metadata(job=number):
                w = w.astype(x.dtype)
            x = conv(x, w)
        return x

    args = X.astype(jnp.bfloat16), [W] * 4
    launch, *_ = after(parameters.gather_parameters, fn, *args, has_parameters=True).nodes
    assert (launch.name, bool(launch.eqn.ctx.xla_metadata)) == ("pallas_foreach", False)


@pytest.mark.skipif(jax.device_count() > 1, reason="there `dw` may overlap with a sum over devices")
def test_dx_reads_its_weights_after_dw():
    def gradients(x, w, dy):
        return jax.vjp(conv, x, w)[1](dy)

    dw, dx = (node for node in after(fusion.fuse, gradients, X, W, X).nodes if node.is_layer)
    [barrier] = dw.output.users
    assert dx.inputs[1].made_by("optimization_barrier") is barrier
    assert barrier.outputs[1].is_output  # or XLA would take `dw` out of the barrier


def test_a_layer_and_its_epilogue_become_one_node():
    *_, launch = after(fusion.fuse, layer, X, W, B).nodes
    assert "pallas_conv" in launch.nested_names
    assert launch.output.is_output


def test_a_max_pool_and_its_gradient_share_the_argmax():
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1, 1), (1, 2, 1, 1), "VALID")

    def both(x):
        y, pull_back = jax.vjp(pool, x)
        return pull_back(y)

    forward, backward = after(pools.use_pool_kernels, both, X).nodes
    assert set(forward.outputs) < set(backward.inputs)


def test_each_graph_is_logged(caplog):
    with caplog.at_level("DEBUG", "pallas_conv"):
        jax.eval_shape(
            lambda *a: passes.evaluate(jax.make_jaxpr(layer)(*a), Options(), *a), X, W, B
        )
    headings = [record.getMessage().splitlines()[0] for record in caplog.records]
    assert headings == ["as traced:", "after make_channels_last:", "region of %0", "after fuse:"]
