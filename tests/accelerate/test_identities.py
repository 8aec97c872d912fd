"""Operations that return their input do not stop fusion, and keep what they mean."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, assert_same, count, equations, fused, plans_of, with_gradients
from graphs import after, names
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from small_layers import NCHW, W_FIRST, X_FIRST, B, W, X, conv, halves_its_gradient

from pallas_conv import accelerate
from pallas_conv._src.accelerate import identities

pytestmark = pytest.mark.usefixtures("exact_float32")

SAVES_Y = jax.checkpoint_policies.save_only_these_names("y")


def one_device(axis_type=AxisType.Auto):
    return jax.make_mesh((1,), ("data",), (axis_type,))


def pinned(y):
    return lax.with_sharding_constraint(y, jax.NamedSharding(one_device(), P("data")))


def named(y):
    return checkpoint_name(y, "y")


IDENTITIES = {
    "name": named,
    "constraint": pinned,
    "copy": jnp.copy,
    "device_put": lambda y: jax.device_put((y, y))[1],
    "whole_slice": lambda y: lax.slice(y, (0,) * y.ndim, y.shape),
    "conversion": lambda y: lax.convert_element_type_p.bind(
        y, new_dtype=y.dtype, weak_type=False, sharding=None
    ),
}


def block(identity, x, w, b):
    y = identity(conv(x, w)) * b
    y = identity(jnp.tanh(identity(y - y.mean((0, 1, 2)))))
    return identity(jax.nn.silu(identity(conv(y, w)) + x))


def work(fn, *args):
    """Returns what each kernel does beside its convolution, and why it does no more."""
    return [(plan._prologue, plan._fused, plan.reason) for plan in plans_of(accelerate(fn), *args)]


@pytest.mark.parametrize("name", IDENTITIES)
@pytest.mark.parametrize("transform", [lambda fn: fn, with_gradients], ids=["forward", "step"])
def test_the_plans_are_those_without_it(name, transform):
    fn, plain = (transform(functools.partial(block, f)) for f in (IDENTITIES[name], lambda y: y))
    assert work(fn, X, W, B) == work(plain, X, W, B)


def test_values_and_gradients_are_the_same():
    def all_of_them(y):
        return functools.reduce(lambda y, identity: identity(y), IDENTITIES.values(), y)

    assert_same(functools.partial(block, all_of_them), X, W, B)


def test_channels_first_layers_keep_their_layout():
    def fn(x, w):
        return conv(pinned(named(jnp.tanh(conv(x, w, layout=NCHW)))), w, layout=NCHW)

    assert count("transpose", accelerate(fn), X_FIRST, W_FIRST) == 3  # `x`, `w` and the result


def to_the_host(y):
    sharding = jax.NamedSharding(one_device(), P(), memory_kind="pinned_host")
    return lax.with_sharding_constraint(y, sharding)


def over_two_devices(y):
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (AxisType.Auto,))
    return lax.with_sharding_constraint(y, jax.NamedSharding(mesh, P("data")))


NEAR_MISSES = {
    "optimization_barrier": lax.optimization_barrier,
    "stop_gradient": lax.stop_gradient,
    "device_put": lambda y: jax.device_put(y, jax.devices()[0]),
    "slice": lambda y: y[:, 1:],
    "reduce_precision": lambda y: lax.reduce_precision(named(y), 8, 7),
    "reduce_precision of the model's own": lambda y: lax.reduce_precision(y, 8, 23),
    "sharding_constraint to the host": to_the_host,
    "sharding_constraint over two devices": over_two_devices,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_does_something_stays(name):
    def fn(x, w):
        return jnp.tanh(NEAR_MISSES[name](conv(x, w)))

    assert name.split()[0] in names(after(identities.drop_identities, fn, X, W, drops_names=True))


def test_a_program_with_no_convolution_is_left_alone():
    fn = accelerate(lambda x: jnp.copy(pinned(named(x))))
    assert [count(name, fn, X) for name in ("name", "copy", "custom_jvp_call")] == [1, 1, 0]


def test_a_copy_of_an_argument_is_another_buffer():
    x = jnp.asarray(X)
    _, copy = accelerate(lambda x, w: (conv(x, w), jnp.copy(x)))(x, W)
    x.delete()
    np.testing.assert_array_equal(copy, X)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_the_results_lie_on_the_constraints_mesh(in_a_loop):
    def fn(x, w):
        def step(x):
            return pinned(jnp.tanh(pinned(conv(x, w))))

        y = lax.fori_loop(0, 2, lambda _, x: step(x), step(x)) if in_a_loop else step(x)
        return y, y.sum(), 2 * w, x

    assert fused(fn, X, W)[0] == "tanh"
    for result, expected in zip(accelerate(fn)(X, W), jax.jit(fn)(X, W), strict=True):
        assert (result.sharding, result.committed) == (expected.sharding, expected.committed)
        assert jax.typeof(result) == jax.typeof(expected)


def test_only_a_reshard_that_keeps_the_type_is_dropped():
    def fn(spec):
        return lambda x, w: jnp.tanh(jax.reshard(conv(x, w), spec))

    with jax.set_mesh(one_device(AxisType.Explicit)):
        x = jax.device_put(X, P("data"))
        assert fused(fn(P("data")), x, W) == ["tanh"]
        assert accelerate(fn(P()))(x, W).sharding == jax.jit(fn(P()))(x, W).sharding


def loss(w, x):
    return jnp.sin(named(conv(x, w)) + B).sum()


ORDERS = {  # of `accelerate`, `checkpoint` and `grad`
    "checkpoint_outside": lambda remat: jax.grad(remat(accelerate(loss))),
    "checkpoint_inside": lambda remat: jax.grad(accelerate(remat(loss))),
    "all_inside": lambda remat: accelerate(jax.grad(remat(loss))),
    "mapped": lambda remat: jax.grad(
        lambda w, x: jax.vmap(remat(accelerate(loss)), (None, 0))(w, x[:, None]).sum()
    ),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_policy_still_saves_a_named_result(order):
    def step(policy):
        return ORDERS[order](functools.partial(jax.checkpoint, policy=policy))

    def convolutions_in_the_backward_pass(policy):
        jaxpr = jax.make_jaxpr(step(policy))(W, X)
        [again] = (eqn for eqn in equations(jaxpr) if eqn.params.get("differentiated"))
        return sum(eqn.primitive.name == "pallas_conv" for eqn in equations(again.params["jaxpr"]))

    assert convolutions_in_the_backward_pass(SAVES_Y) == 1
    assert convolutions_in_the_backward_pass(None) == 2
    assert_close(jax.jit(step(SAVES_Y))(W, X), jax.jit(jax.grad(loss))(W, X))


def test_a_saved_result_is_the_next_layers_prologue():
    def fn(w, x):
        return jnp.sin(conv(jnp.tanh(named(conv(x, w))), w)).sum()

    step = jax.value_and_grad(jax.checkpoint(fn, policy=SAVES_Y))
    assert count("reduce_precision", step, W, X) == 1
    assert count("reduce_precision", accelerate(step), W, X) == 0
    assert_close(accelerate(step)(W, X), jax.jit(step)(W, X))


def test_a_result_that_does_not_move_gets_no_tangent():
    """The root of zero has an infinite slope, which an array of zeros would turn into NaN."""

    def fn(x, w):
        return jnp.tanh(named(conv(x, w))), jnp.zeros_like(w), jnp.argmax(x)

    def slope(fn):
        def total(x):
            y, zeros, _ = fn(x, W)
            return y.sum() + jnp.sqrt(zeros).sum()

        return jax.jit(lambda x: jax.jvp(total, [x], [x]))(X)

    assert_close(slope(accelerate(fn)), slope(fn))


def test_explain_names_a_name_that_stays():
    [plan] = plans_of(accelerate(lambda x, w: halves_its_gradient(named(conv(x, w)))), X, W)
    assert "it meets a checkpoint_name" in plan.reason
