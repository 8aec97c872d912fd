"""A Flax `TrainState` with optax, Keras and Haiku, used as their own guides use them."""

import concurrent.futures
import threading
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from comparisons import assert_close, passes, plans_of
from flax.training.train_state import TrainState
from small_layers import X

from pallas_conv import accelerate

# Neither is on every GPU machine.
hk, keras = map(pytest.importorskip, ("haiku", "keras"))

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error:pallas_conv"),
]


def test_a_train_state_traces_once_and_learns_as_under_jit():
    model, traces = nn.Conv(8, (3, 3)), []

    def train_step(state, x):
        traces.append(None)
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), state.step), x.shape)
        grads = jax.grad(lambda p: jnp.square(state.apply_fn(p, x + noise) - x).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads)

    def trained(step):
        tx = optax.sgd(optax.cosine_decay_schedule(0.1, 10), momentum=0.9)
        state = TrainState.create(
            apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx
        )
        for _ in range(8):
            state = step(state, X)
        return state.step, state.params

    result = trained(accelerate(train_step))
    assert len(traces) == 1
    assert_close(result, trained(jax.jit(train_step)))


def keras_model(built=True):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    layers.append(keras.layers.Dropout(0.5, seed=1))
    return keras.Sequential([keras.Input(X.shape[1:]), *layers] if built else layers)


KERAS_FORMS = {
    "model": accelerate,
    "closure": lambda model: accelerate(lambda x, **options: model(x, **options)),
    "argument": lambda model: jax.tree_util.Partial(accelerate(type(model).__call__), model),
}


@pytest.mark.parametrize("form", KERAS_FORMS)
def test_keras_variables_are_read_and_updated_at_each_call(form):
    model, twin = keras_model(), keras_model()
    fast = KERAS_FORMS[form](model)
    assert plans_of(fast, X)[0]._fused.endswith("relu")
    plans_of(lambda x: fast(x, training=True), X)  # which must leave the variables alone
    for _ in range(2):
        assert_close(fast(X, training=True), twin(X, training=True))
        assert_close(fast(X), twin(X))
        for each in (model, twin):
            each.set_weights([2 * weight for weight in each.get_weights()])
    assert_close(model.get_weights(), twin.get_weights())


def test_keras_traces_no_more_for_new_weights_but_sees_new_settings():
    model, traces = keras_model(), []
    fast = accelerate(lambda model, x: traces.append(None) or model(x))
    fast(model, X), traces.clear()
    model.set_weights([-weight for weight in model.get_weights()[:-1]] + [np.ones(8)])
    assert_close(fast(model, X), model(X))
    assert not traces
    model.layers[2].max_value = 0.1
    assert_close(fast(model, X), model(X))


def in_a_scope_of_its_own(model):
    def fn(x):
        with keras.StatelessScope():
            return model(x)

    return fn


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, in_a_scope_of_its_own])
def test_new_keras_weights_reach_an_inner_function(wrap):
    model = keras_model()
    fast = accelerate(wrap(lambda x: model(x)))
    fast(X)
    model.set_weights([2 * weight for weight in model.get_weights()])
    assert_close(fast(X), model(X))


def test_a_keras_models_losses_are_those_of_its_present_weights():
    layer = keras.layers.Conv2D(8, 3, kernel_regularizer="l2", activity_regularizer="l1")
    layer.build(X.shape)

    def loss(x):
        return layer(x).mean() + sum(layer.losses)

    fast = accelerate(loss)
    for _ in range(2):
        assert_close(fast(X), loss(X))
        layer.set_weights([2 * weight for weight in layer.get_weights()])


@pytest.mark.parametrize("form", KERAS_FORMS)
def test_a_keras_model_keeps_the_losses_of_its_last_call(form):
    model = keras.Sequential([keras_model(), keras.layers.ActivityRegularization(l1=0.1)])
    model.layers[0].layers[0].activity_regularizer = keras.regularizers.L2()
    fast = KERAS_FORMS[form](model)
    for x in (X, 2 * X):
        model(x)
        expected = model.losses
        plans_of(fast, X)  # which must leave them alone
        assert_close(model.losses, expected)
        model(-3 * x), fast(x)
        assert len(expected) == 2
        assert_close(model.losses, expected)


def test_an_accelerated_keras_layer_adds_to_the_losses_of_the_layer_that_calls_it():
    class Twice(keras.Layer):
        def __init__(self, wrap):
            super().__init__()
            self.inner = keras.layers.ActivityRegularization(l2=1.0)
            self.run = wrap(lambda x: self.inner(x))

        def call(self, x):
            return self.run(2 * self.run(x))

    ours, theirs = Twice(accelerate), Twice(lambda fn: fn)
    for layer in (ours, theirs, ours):
        layer(X)
    assert len(theirs.losses) == 2
    assert_close(ours.losses, theirs.losses)


class Scale(keras.Layer):
    def __init__(self):
        super().__init__()
        self._factor, self.factors, self.table = 1.0, [1.0], np.ones(1, np.float32)
        self._config, self.stop_at = types.SimpleNamespace(factor=1.0), 1.0

    def call(self, x):
        return x * self._factor * self.factors[0] * self.table * self._config.factor * self.stop_at


KERAS_SETTINGS = {
    "dtype_policy": lambda model: setattr(model.layers[-1], "dtype_policy", "mixed_bfloat16"),
    "activation": lambda model: setattr(model.layers[0], "activation", keras.activations.tanh),
    "trainable": lambda model: setattr(model.layers[1], "trainable", False),
    "private": lambda model: setattr(model.layers[-1], "_factor", 2.0),
    "in_a_private_object": lambda model: setattr(model.layers[-1]._config, "factor", 2.0),
    "named_like_keras_own": lambda model: setattr(model.layers[-1], "stop_at", 2.0),
    "in_a_list": lambda model: model.layers[-1].factors.__setitem__(0, 2.0),
    "in_an_array": lambda model: model.layers[-1].table.fill(2),
}


@pytest.mark.parametrize("form", ["model", "closure"])
@pytest.mark.parametrize("name", KERAS_SETTINGS)
def test_a_new_keras_setting_is_seen(name, form):
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), Scale()]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    fast = KERAS_FORMS[form](model)
    before = fast(X, training=True)
    KERAS_SETTINGS[name](model)
    after, expected = fast(X, training=True), model(X, training=True)
    assert after.dtype == expected.dtype
    assert not np.array_equal(before, after)
    np.testing.assert_allclose(np.float32(after), np.float32(expected), 2**-7, 1e-5)


def test_keras_masks_enter_and_leave_a_call():
    mask, pool = keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()
    fast_mask, fast_pool = accelerate(mask), accelerate(pool)
    for x in jnp.float32([[[[0], [1], [3]]], [[[0], [0], [3]]]]):
        assert_close([pool(fast_mask(x)), fast_pool(mask(x))], [pool(mask(x))] * 2)
        assert_close(fast_pool(x), pool(x))


def test_fitting_a_keras_model_does_not_trace_it_again():
    model, traces = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), []
    fast, data = accelerate(lambda x: traces.append(None) or model(x)), [np.ones((2, 3))] * 2
    model.compile("sgd", "mse")
    for _ in range(2):
        model.fit(*data, validation_data=data, verbose=0)
        traces.clear()
        assert_close(fast(data[0]), model(data[0]))
    assert not traces


def test_a_keras_layer_that_counts_its_calls_is_refused():
    class Counter(Scale):
        def call(self, x):
            self._factor += 1
            return super().call(x)

    with pytest.raises(TypeError, match=r"changes counter\w*\._factor"):
        accelerate(Counter())(X)


def test_two_accelerated_functions_can_share_a_jit_of_a_keras_model():
    model = keras_model()
    inner = jax.jit(lambda x: model(x))
    functions = accelerate(inner), accelerate(inner)
    for _ in range(2):
        assert_close([fast(X) for fast in functions], [model(X)] * 2)
        model.set_weights([2 * weight for weight in model.get_weights()])


def test_keras_is_patched_only_while_some_thread_traces():
    def methods():
        return dict(vars(keras.StatelessScope)), dict(vars(keras.Layer))

    before, model = methods(), keras_model()
    started, other_has_ended = threading.Event(), threading.Event()

    def slow(x):
        started.set()
        assert other_has_ended.wait(60)
        return in_a_scope_of_its_own(model)(x)

    fast = accelerate(slow)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(fast, X)
        assert started.wait(60)
        with pytest.raises(ZeroDivisionError):
            accelerate(lambda x: 1 / 0)(X)
        other_has_ended.set()
        first.result()
    assert methods() == before
    model.set_weights([2 * weight for weight in model.get_weights()])
    assert_close(fast(X), model(X))


def test_a_keras_model_is_built_by_its_first_call():
    model = keras_model(built=False)
    assert_close(accelerate(model)(X), model(X))


def test_a_compiled_keras_model_reads_its_variables():
    model = keras_model()
    compiled = accelerate(model).lower(X).compile()
    model.set_weights([2 * weight for weight in model.get_weights()])
    assert_close(compiled(X), model(X))


def test_a_stateless_keras_training_step():
    model = keras_model()

    def loss(trainable, others, x):
        y, others = model.stateless_call(trainable, others, x, training=True)
        return jnp.sin(y).sum(), others

    groups = model.trainable_variables, model.non_trainable_variables
    args = *([variable.value for variable in group] for group in groups), X
    step = jax.value_and_grad(loss, has_aux=True)
    assert passes(accelerate(step), *args) == ["dw", "y"]
    (ours, (kernel, _, *norm)), (theirs, expected) = accelerate(step)(*args), jax.jit(step)(*args)
    assert_close((ours, kernel, norm), (theirs, expected[0], expected[2:]))  # the bias has none


def test_haiku():
    @hk.transform_with_state
    def network(x, is_training):
        y = hk.Conv2D(8, 3, with_bias=False)(x)
        return jax.nn.relu(hk.BatchNorm(True, True, 0.9)(y, is_training))

    params, state = network.init(jax.random.key(0), X, True)
    fast = accelerate(network.apply)
    assert plans_of(fast, params, state, None, X, False)[0]._fused.endswith("relu")
    for is_training in (True, False):
        y, new = fast(params, state, None, X, is_training=is_training)
        assert_close((y, new), network.apply(params, state, None, X, is_training))
        state = new
