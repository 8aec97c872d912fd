"""Unmodified Flax NNX models, whose state lives in the model."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from comparisons import assert_close, passes, plans_of
from small_layers import X, normal

from pallas_conv import accelerate, conv_general_dilated

pytestmark = pytest.mark.usefixtures("exact_float32")

# NNX uses private parts of jax, so it can lag behind the newest. CI runs these on the oldest too.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class NnxBlock(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        ours = {"rngs": rngs, "kernel_init": lambda _, shape, dtype: jnp.asarray(normal(*shape))}
        self.conv = nnx.Conv(8, 8, (3, 3), **ours)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.same_norm = self.norm
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.up = nnx.ConvTranspose(8, 4, (2, 2), (2, 2), **ours)

    def __call__(self, x):
        return self.up(self.dropout(self.same_norm(nnx.relu(self.norm(self.conv(x)) + x))))


@pytest.mark.parametrize("form", ["model", "method", "argument", "partial", "held"])
def test_nnx_state_is_updated_in_place(form):
    model, twin = NnxBlock(), NnxBlock()
    fast = {
        "model": accelerate(model),
        "method": accelerate(model.__call__),
        "argument": functools.partial(accelerate(lambda model, x: model(x)), model),
        "partial": accelerate(functools.partial(NnxBlock.__call__, model)),
        "held": functools.partial(
            accelerate(lambda self, x: self.model(x)), types.SimpleNamespace(model=model)
        ),
    }[form]
    plans_of(fast, X)  # which must leave the variables alone
    for _ in range(2):
        assert_close(fast(X), twin(X))
        for each in (model, twin):
            each.up.bias[...] += 1
    assert_close(*(nnx.state(each, nnx.BatchStat) for each in (model, twin)))


def test_nnx_sees_new_weights_and_modes_and_differentiates():
    model = NnxBlock()
    fast = accelerate(model)
    assert [plan._fused for plan in plans_of(fast, X)] == ["bias, 2 sums over the pixels", "bias"]
    model.eval()
    assert plans_of(fast, X)[0]._fused == "bias, batch norm, residual, relu, batch norm"
    fast(X)
    model.up.bias[...] += 1
    assert_close(fast(X), model(X))

    def loss(model):
        return jnp.square(model(X)).sum()

    expected = nnx.jit(nnx.grad(loss))(model)
    assert_close(nnx.jit(nnx.grad(accelerate(loss)))(model), expected)
    assert_close(accelerate(nnx.grad(loss))(model), expected)


def test_nnx_hook():
    layer = NnxBlock().conv
    expected = layer(X)
    layer.conv_general_dilated = conv_general_dilated
    assert passes(layer, X) == ["y"]
    assert_close(layer(X), expected)


class State(nnx.Module):
    def __init__(self):
        self.total, self.calls, self.mode = jnp.zeros(()), nnx.Variable(0), "train"
        self.weight, self.table = nnx.Param(jnp.ones(())), nnx.Variable({"a": jnp.zeros(())})
        self.rngs, self.metric = nnx.Rngs(0), nnx.metrics.Average()


def share_a_variable(state, x):
    state.tied = state.weight
    state.tied[...] += x


def pop_a_variable(state, x):
    weight, state.weight = state.weight, nnx.Param(x)
    return weight


CHANGES = {
    "array_attribute": lambda state, x: setattr(state, "total", state.total + x),
    "replaced_variable": lambda state, x: setattr(state, "weight", nnx.Param(state.weight + x)),
    "python_number": lambda state, x: state.calls.set_value(state.calls.get_value() + 1),
    "inside_a_value": lambda state, x: state.table.get_raw_value().update(a=x),
    "sown": lambda state, x: state.sow(nnx.Intermediate, "seen", x) and None,
    "new_module": lambda state, x: setattr(state, "norm", nnx.LayerNorm(2, rngs=state.rngs)),
    "deleted": lambda state, x: vars(state).pop("total", None),
    "static_attribute": lambda state, x: setattr(state, "mode", state.mode + "!"),
    "metadata": lambda state, x: state.weight.set_metadata(tag="a"),
    "shared": share_a_variable,
    "popped": pop_a_variable,
    "metric": lambda state, x: state.metric.update(values=x),
    "rngs": lambda state, x: state.rngs.normal(()),
    "returned_itself": lambda state, x: {"state": state, "weight": state.weight},
    "returned_new": lambda state, x: nnx.List([state.weight, nnx.Param(x)]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_nnx_keeps_all_that_its_own_jit_keeps(name):
    def after_two_calls(fn):
        state = State()
        old_weight = state.weight
        results = [fn(state, jnp.float32(x)) for x in (1, 2)]
        # One graph shows what the results, the state and its first variable share.
        graphdef, values = nnx.flatten([state, old_weight, results], with_paths=False)
        as_data = [
            jax.random.key_data(x) if "key" in str(jax.typeof(x).dtype) else np.float32(x)
            for x in jax.tree.leaves(values)
        ]
        return graphdef, as_data

    ours, theirs = (after_two_calls(wrap(CHANGES[name])) for wrap in (accelerate, nnx.jit))
    assert ours[0] == theirs[0]
    assert_close(ours[1], theirs[1])


def test_an_nnx_training_step_traces_once_and_explain_sees_its_gradients():
    traces = []

    def step(model, optimizer, x, scale):
        traces.append(None)
        loss, grads = nnx.value_and_grad(lambda model: scale * jnp.square(model(x)).mean())(model)
        optimizer.update(model, grads)
        return loss

    def trained(step):
        model = nnx.Conv(8, 8, (3, 3), rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, X, scale) for scale in (1.0, 2.0, 3.0)]
        return (model, optimizer), jax.tree.leaves((losses, model, optimizer))

    objects, values = trained(accelerate(step))
    assert len(traces) == 1
    assert passes(accelerate(step), *objects, X, 1.0) == ["dw", "y"]
    expected = trained(nnx.jit(step))[1]
    assert_close(values, expected)
    assert_close(trained(accelerate(nnx.jit(step, donate_argnums=(0, 1))))[1], expected)


def test_an_nnx_model_of_an_outer_trace_can_be_read():
    model = nnx.Conv(8, 8, (3, 3), rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda model, x: model(x).sum())
    assert_close(jax.jit(lambda x: accelerate(gradient)(model, x))(X), gradient(model, X))


@pytest.mark.parametrize("form", ["plain", "refs", "cached_partial", "compiled"])
def test_nnx_statistics_are_kept_and_no_tracer_leaks(form):
    model, twin = (nnx.BatchNorm(8, rngs=nnx.Rngs(0)) for _ in range(2))
    if form == "refs":
        model = nnx.with_vars(model, ref=True)
    fast = accelerate(lambda model, x: (model(x), model))
    with jax.checking_leaks():
        if form == "compiled":
            fast = fast.lower(model, X).compile()
        bind = nnx.cached_partial if form == "cached_partial" else functools.partial
        for _ in range(2):
            assert_close(bind(fast, model)(X)[0], twin(X))
    assert_close(model.mean[...], twin.mean[...])


def test_nnx_refuses_what_cannot_be_followed():
    model, fast = State(), accelerate(lambda config: None)
    with pytest.raises(TypeError, match=r"config\.model is an NNX object in a class"):
        fast(type("Config", (), {"model": model}))
    model.noise = np.random.default_rng()
    with pytest.raises(TypeError, match=r"noise in config is a Generator"):
        fast(model)
