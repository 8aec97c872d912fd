"""An argument that is no pytree has its changes followed, or is refused by name."""

import argparse
import dataclasses
import functools
import gc
import io
import logging
import pathlib
import random
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, counted, passes
from small_layers import B, W, X, conv, layer

from pallas_conv import accelerate

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error:pallas_conv"),
]


class Plain:
    def __init__(self, train):
        self.train = train


class Slotted:
    __slots__ = ("train",)
    __init__ = Plain.__init__


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: Plain


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class WithStaticField:
    inner: Plain = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
class RegisteredStatic(Frozen):
    pass


HOLDERS = {  # how an argument holds the config, and how it is taken out again
    "itself": (lambda config: config, lambda held: held),
    "frozen_dataclass": (Frozen, lambda held: held.inner),
    "static_field": (WithStaticField, lambda held: held.inner),
    "partial": (lambda config: functools.partial(print, config), lambda held: held.args[0]),
    "jaxs_partial": (
        lambda config: jax.tree_util.Partial(functools.partial(print, config)),
        lambda held: held.func.args[0],
    ),
    "registered_static": (RegisteredStatic, lambda held: held.inner),
    "class": (lambda config: type("Holder", (), {"_inner": config}), lambda held: held._inner),
    "object_array": (lambda config: np.array([config]), lambda held: held[0]),
    "weak_reference": (weakref.ref, lambda held: held()),
    "method": (lambda config: config.__init__, lambda held: held.__self__),
}


@pytest.mark.parametrize(
    ("kind", "holder"),
    [(Plain, holder) for holder in HOLDERS]
    + [(kind, "itself") for kind in (Slotted, types.SimpleNamespace, argparse.Namespace)],
)
def test_a_changed_object_is_seen(kind, holder):
    hold, take = HOLDERS[holder]
    fast, traces = counted(lambda x, held: x * 2 if take(held).train else x)
    config = kind(train=True)
    held = hold(config)
    for config.train in (True, False, True, False):
        assert_close(fast(X, held), X * 2 if config.train else X)
    assert len(traces) == 2


@dataclasses.dataclass
class WithProperty:
    train = property(lambda self: self._train, lambda self, value: setattr(self, "_train", value))


class DictWithAttributes(dict):
    pass


@pytest.mark.parametrize(
    "make",
    [
        WithProperty,
        DictWithAttributes,
        lambda: type("Config", (), {}),
        lambda: types.ModuleType("c"),
    ],
    ids=["private_attribute", "dict_with_attributes", "class", "module"],
)
def test_a_setting_is_seen_wherever_it_is_kept(make):
    config, fast = make(), accelerate(lambda x, config: x * 2 if config.train else x)
    for config.train in (True, False):
        assert_close(fast(X, config), X * 2 if config.train else X)


def test_a_returned_object_is_the_one_that_was_passed():
    fast = accelerate(lambda x, config: (x, config))
    for config in (types.SimpleNamespace(train=True), types.SimpleNamespace(train=True)):
        assert fast(X, config)[1] is config


def test_a_change_to_the_model_itself_or_inside_its_array_is_seen():
    class Model:
        bias = None

        def __call__(self, x):
            return layer(x, W, self.bias)

    model = Model()
    model.bias = B.copy()
    fast = accelerate(model)
    fast(X)
    model.bias[0] += 1
    assert_close(fast(X), model(X))


def test_an_unchanged_object_traces_once_whatever_it_holds():
    @dataclasses.dataclass
    class Config:
        parts: list

    arrays = [np.float32([1, np.nan]), jnp.ones(2), float("nan")]
    functions = [jax.nn.relu, functools.partial(jax.nn.leaky_relu, negative_slope=0.2)]
    config = Config(
        [*arrays, *functions, threading.Lock(), logging.getLogger(), jnp, pathlib.Path("a")]
    )
    config.parts.append(config)
    fast, traces = counted(lambda x, config: conv(x, W))
    for _ in range(3):
        fast(X, config)
    assert len(traces) == 1


SETTINGS = {  # two values, and what the function makes of one
    "dtype": (jnp.float32, jnp.bfloat16, lambda x, dtype: x.astype(dtype)),
    "function": (jnp.sin, jnp.cos, lambda x, fn: fn(x)),
    "numpy_scalar": (np.float32(2), np.float32(3), jnp.multiply),
    "numpy_array": (np.ones(2), np.zeros(2), jnp.multiply),
    "jax_array": (jnp.ones(2), jnp.zeros(2), jnp.multiply),
    "int_or_float": (1, 1.0, lambda x, n: jnp.full(2, n)),
    "sign_of_zero": (0.0, -0.0, jnp.copysign),
    "order_of_a_dict": (
        {"a": 1, "b": 2},
        {"b": 2, "a": 1},
        lambda x, d: x * next(iter(d.values())),
    ),
}
NAMESPACES = {
    "class": lambda: type("Config", (), {}),
    "module": lambda: types.ModuleType("config"),
    "object": types.SimpleNamespace,
}


@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize("name", SETTINGS)
def test_any_value_is_seen_in_a_nested_namespace(name, namespace):
    *values, use = SETTINGS[name]
    config, x = NAMESPACES[namespace](), jnp.ones(2)
    config.model = NAMESPACES[namespace]()
    fast = accelerate(lambda x, config: use(x, config.model.value))
    for config.model.value in values:
        np.testing.assert_array_equal(fast(x, config), use(x, config.model.value), strict=True)


class Trainer:
    def __init__(self):
        self.params = {"w": jnp.asarray(W), "b": [jnp.asarray(B)]}
        self.helper = types.SimpleNamespace(trainer=self, lock=threading.Lock())

    def plain(self, x):
        return layer(x, self.params["w"], self.helper.trainer.params["b"][0])

    predict = accelerate(plain)


FORMS = {
    "decorated_method": lambda method, trainer: accelerate(method).__get__(trainer),
    "bound_method": lambda method, trainer: accelerate(method.__get__(trainer)),
    "partial": lambda method, trainer: accelerate(functools.partial(method, trainer)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_arrays_in_an_object_are_traced(form):
    trainer, traces = Trainer(), []
    fast = FORMS[form](lambda self, x: traces.append(None) or self.plain(x), trainer)
    for _ in range(3):
        trainer.params["w"] *= 2
        trainer.params["b"][0] += 1
        assert_close(fast(X), trainer.plain(X))
    assert len(traces) == 1
    assert passes(fast, X) == ["y"]


def test_a_gradient_reaches_the_arrays_in_an_object():
    def loss(method, w):
        trainer = Trainer()
        trainer.params["w"] = w
        return method(trainer, X).sum()

    assert_close(*(jax.grad(loss, 1)(method, W) for method in (Trainer.predict, Trainer.plain)))


def test_an_objects_array_is_a_constant_if_it_must_be():
    class Uncopied(types.SimpleNamespace):
        def __deepcopy__(self, memo):
            return self

    for make, use in ((types.SimpleNamespace, float), (Uncopied, jnp.asarray)):
        config, fast = make(), accelerate(lambda x, config: x * use(config.scale))
        for config.scale in (jnp.float32(2), jnp.float32(3)):
            assert_close(fast(X, config), X * config.scale)


def test_no_array_outlives_the_call():
    fast = accelerate(lambda trainer, x, rows: trainer.predict(x)[:rows])
    gc.disable()
    try:
        for rows in (1, 1, 2):
            holder, x = Trainer(), jnp.array(X)
            arrays = [weakref.ref(array) for array in (holder.params["w"], x)]
            fast(holder, x, rows)
            holder.params = x = None
            assert [array() for array in arrays] == [None, None]
    finally:
        gc.enable()


def test_clearing_jaxs_caches_frees_the_constants():
    fast, config = accelerate(lambda x, config: x * config.scale), type("Config", (), {})
    config.scale = jnp.ones(8)
    array = weakref.ref(config.scale)
    fast(X, config)
    del config.scale
    jax.clear_caches(), gc.collect()
    assert array() is None


HIDDEN = {
    "numpy_generator": lambda: np.random.default_rng(0),
    "its_method": lambda: np.random.default_rng(0).normal,
    "random_state": lambda: np.random.RandomState(0),
    "random": random.Random,
    "iterator": lambda: iter([1.0]),
    "generator": lambda: (x for x in [1.0]),
    "file": io.StringIO,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_object_with_hidden_state_is_refused(name):
    fast = accelerate(lambda x, source: x)
    with pytest.raises(TypeError, match=r"^source\S* is a \w+, whose changes .* Pass only"):
        fast(X, HIDDEN[name]())
    with pytest.raises(TypeError, match=r"^source\['a'\]\.rng"):
        fast(X, {"a": types.SimpleNamespace(rng=HIDDEN[name]())})


CHANGES = {
    "count": lambda self, x: setattr(self, "count", self.count + 1),
    "last": lambda self, x: setattr(self, "last", x),
    "log": lambda self, x: self.log.append(1),
    "table": lambda self, x: self.table.fill(1),
    "w": lambda self, x: setattr(self, "w", self.w + 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_function_that_changes_an_object_is_refused(name):
    held = types.SimpleNamespace(count=0, log=[], table=np.zeros(2), w=jnp.zeros(2))
    if name != "w":  # with no array to trace, the function gets the object itself
        del held.w
    with pytest.raises(TypeError, match=rf"changes self\.{name}\S*, .* Return the new value"):
        accelerate(CHANGES[name])(held, X)


def test_a_function_may_change_its_copy_of_a_pytree_as_under_jit():
    batch = {"x": X, "y": B}
    assert_close(accelerate(lambda batch: batch.pop("x") + batch.pop("y"))(batch), X + B)
    assert len(batch) == 2


def test_a_cached_property_may_be_filled_and_is_followed():
    class Config:
        scale = functools.cached_property(lambda self: 2.0)

    config, fast = Config(), accelerate(lambda x, config: x * config.scale)
    assert_close(fast(X, config), X * 2)
    config.scale = 3.0
    assert_close(fast(X, config), X * 3)


def test_a_private_cache_may_be_filled_but_not_with_arrays():
    fast = accelerate(lambda config, value: config._flags_cache.setdefault("struct", value))
    assert fast(types.SimpleNamespace(_flags_cache={}), True) is True
    with pytest.raises(TypeError, match=r"changes config\._flags_cache\['struct'\]"):
        fast(types.SimpleNamespace(_flags_cache={}), X)


def test_objects_with_equal_contents_keep_their_identities():
    first, second = Plain(True), Plain(True)
    fast = accelerate(lambda x, mode: x * {first: 1, second: 2}[mode])
    assert_close([fast(X, first), fast(X, second)], [X, 2 * X])


def test_each_call_gets_a_result_of_its_own():
    fast = accelerate(lambda x, held: (types.SimpleNamespace(y=2 * x, of=held.inner), {"a"}))
    for x in (X, -X):
        held = Frozen(types.SimpleNamespace())
        result, names = fast(x, held)
        assert_close(result.y, 2 * x)
        assert result.of is held.inner
        assert names.pop() == "a"


CLOSURES = {
    "lambda": lambda self: lambda x: self.plain(x),
    "gradient": lambda self: jax.grad(lambda x: self.plain(x).sum()),
    "transformed_method": lambda self: jax.vmap(jax.vmap(self.scaled)),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_a_function_that_closes_over_its_object_sees_its_arrays(name):
    class Holder(Trainer):
        def scaled(self, x):
            return x * self.params["b"][0]

    holder = Holder()
    holder.first = holder.run = CLOSURES[name](holder)
    fast, traces = counted(lambda holder, x: holder.run(x))
    for _ in range(3):
        holder.params = jax.tree.map(lambda array: 2 * array, holder.params)
        assert_close(fast(holder, X), holder.run(X))
    assert len(traces) == 1


def test_a_closure_keeps_an_array_that_its_object_has_replaced():
    first = jnp.ones(2)
    held = types.SimpleNamespace(a=None, b=None, initial=lambda: first)
    fast = accelerate(lambda held: held.a[0] - held.initial())
    for held.a, held.b in [([first], [2 * first]), ([3 * first], [first]), ([-first], [0 * first])]:
        assert_close(fast(held), held.a[0] - first)


@pytest.mark.parametrize("use", [jnp.multiply, lambda x, table: jax.jit(lambda x: x * table)(x)])
def test_a_change_to_an_earlier_calls_numpy_array_reaches_no_other(use):
    fast, x = accelerate(lambda x, config: use(x, config.table)), jnp.ones(64)
    earlier, later = (types.SimpleNamespace(table=np.ones(64, np.float32)) for _ in range(2))
    fast(x, earlier)
    earlier.table += 1
    assert_close(fast(x, later), x)
    assert_close(jax.grad(lambda x: fast(x, later).sum())(x), x)


@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_wide_numpy_array_is_refused_once_jax_has_its_old_values(dtype, namespace):
    config, fast = NAMESPACES[namespace](), accelerate(lambda x, config: x * config.table)
    config.table, config.unread = np.ones(8, dtype), np.array([1e300, np.nan])
    fast(X, config)
    config.unread[0] = 0
    assert_close(fast(X, config), X)
    config.table *= 2
    with pytest.raises(TypeError, match=r"^config\.table is a \w+64 NumPy .* Assign a new array"):
        fast(X, config)
    config.table = config.table.copy()
    assert_close(fast(X, config), 2 * X)


def test_subclasses_of_paths_and_loggers_may_be_used():
    path, logger = type("Path", (pathlib.PurePosixPath,), {}), type("Log", (logging.Logger,), {})
    fast, traces = counted(lambda x, path, log: log.debug("%s", str(path)) or x * len(path.name))
    arguments = path("a/bc"), logger("log", logging.INFO)
    for _ in range(2):
        assert_close(fast(X, *arguments), 2 * X)
    assert len(traces) == 1


def test_a_static_list_of_names_is_followed():
    @jax.tree_util.register_pytree_node_class
    @dataclasses.dataclass
    class Named:
        x: jax.Array
        names: list

        def tree_flatten(self):
            return (self.x,), self.names

        @classmethod
        def tree_unflatten(cls, names, children):
            return cls(*children, names)

    fast, named = accelerate(lambda named: named.x * len(named.names)), Named(jnp.ones(()), [])
    for count in range(3):
        assert fast(named) == fast(Named(named.x, list(named.names))) == count
        named.names.append(str(count))
