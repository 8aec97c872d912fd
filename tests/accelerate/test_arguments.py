"""What `accelerate` makes of numbers and donation, and its ahead-of-time stages."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_close, counted
from jax import lax
from small_layers import B, W, X, conv, layer

from pallas_conv import accelerate

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error:pallas_conv"),
]


TRACEABLE = {
    "scale": lambda x, n: conv(x, W) * (n / 2),
    "index": lambda x, n: conv(x, W)[:, n],
    "key": lambda x, n: x + jax.random.normal(jax.random.fold_in(jax.random.key(0), n)),
    "in_a_loop": lambda x, n: lax.fori_loop(0, n, lambda _, x: conv(x, W), x),
    "sixteen_bits": lambda x, n: jnp.asarray(x, jnp.bfloat16) * (n / 10),
    "cancellation": lambda x, n: x / (1 - (0.99999 - n * 1e-6)),
    "type_test": lambda x, n: x * 2 if isinstance(n, int) else x,
    "unused": lambda x, n: x,
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_a_number_is_traced_as_by_jit(name):
    fast, traces = counted(TRACEABLE[name])
    for n in (1, 2, 3, 1):
        assert_close(fast(X, n), jax.jit(TRACEABLE[name])(X, n))
    assert len(traces) == 1


@pytest.mark.parametrize("x64", [False, True])
def test_a_number_has_jits_type_and_one_too_large_for_that_is_a_constant(x64):
    fast = accelerate(lambda n: n)
    with jax.enable_x64(x64):
        largest = 2**63 - 1 if x64 else 2**31 - 1
        for n in (1, 1.5, 1j, largest, -largest - 1):
            assert jax.typeof(fast(n)) == jax.typeof(jax.jit(lambda n: n)(n))
        assert [type(fast(n)) for n in (largest + 1, -largest - 2, True)] == [int, int, bool]


CONSTANT = {
    "branch": lambda x, n: conv(x, W) if n > 1 else x,
    "size": lambda x, n: conv(x, W)[:, :n],
    "python_loop": lambda x, n: functools.reduce(lambda x, _: conv(x, W), range(n), x),
    "in_a_key": lambda x, n: x * {"block1": 2.0, "block2": 3.0, "block3": 4.0}[f"block{n}"],
    "static_argument": lambda x, n: jax.jit(jnp.roll, static_argnums=(1, 2))(x, 1, n),
    "loop_with_a_gradient": lambda x, n: jax.grad(
        lambda x: lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x).sum()
    )(x),
}


@pytest.mark.parametrize("name", CONSTANT)
def test_a_number_is_a_constant_if_tracing_it_raises(name):
    fast = accelerate(CONSTANT[name])
    for n in (1, 2, 3):
        assert_close(fast(X, n), jax.jit(CONSTANT[name], static_argnums=1)(X, n))


def kinds(*numbers):
    """Which of these are constants. It is part of a result, to show how that was traced."""
    return "".join("t" if isinstance(n, jax.Array) else "c" for n in numbers)


def beside_a_size(x, size, step, rate):
    return kinds(size, step, rate), x[:size] * step * rate


def for_one_shape(x, n, rate):
    return kinds(n, rate), (x[:n] if len(x) > 2 else x * n) * rate


def behind_a_branch(x, mode, n):
    return kinds(mode, n), x[:n] if mode else x * n


def with_two_divisors(x, threshold, a, b):
    return kinds(threshold, a, b), x * (1 / a + 1 / b if threshold > 0 else 0)


def using_a_dtype(x, threshold, rate):
    return kinds(threshold, rate), x * rate.astype(x.dtype) if threshold > 0 else x


SHORT, LONG = np.ones(2, np.float32), np.ones(3, np.float32)
HISTORIES = {  # calls, each with the numbers that must be constants in it
    beside_a_size: [((LONG, 1, 5, 0.1), "ctt"), ((LONG, 2, 6, 0.2), "ctt")],
    for_one_shape: [((SHORT, 2, 0.1), "tt"), ((LONG, 2, 0.1), "ct")],
    behind_a_branch: [((LONG, 0, 2), "ct"), ((LONG, 1, 2), "cc")],
    with_two_divisors: [((LONG, 0.5, 0.0, 0.0), "ctt"), ((LONG, 0.5, 1.0, 2.0), "ctt")],
    using_a_dtype: [((LONG, 0.5, 0.1), "ct"), ((LONG, -0.5, 0.1), "ct")],
}


@pytest.mark.parametrize("fn", HISTORIES, ids=lambda fn: fn.__name__)
def test_the_present_call_alone_decides_which_numbers_are_constants(fn):
    for calls in itertools.permutations(HISTORIES[fn]):
        fast, traces = counted(fn)
        for _ in range(2):
            traces.clear()
            assert [fast(*args)[0] for args, _ in calls] == [expected for _, expected in calls]
        assert not traces


def test_numbers_that_change_beside_a_constant_trace_no_more():
    fast, traces = counted(beside_a_size)
    fast(LONG, 2, 0, 0.0), traces.clear()
    for step in range(8):
        assert_close(fast(LONG, 2, step, step / 8)[1], LONG[:2] * step * step / 8)
    assert not traces


@pytest.mark.parametrize("needed", [[], [137], range(300)], ids=["none", "one", "all"])
def test_hundreds_of_numbers_take_few_traces_and_leave_a_rate_traced(needed):
    def fn(x, config):
        return x * sum(int(config["sizes"][i]) for i in needed) * config["rate"]

    fast, traces = counted(fn)
    sizes = [float(i) for i in range(300)]
    fast(LONG, {"sizes": sizes, "rate": 0.5})
    assert len(traces) <= 24
    traces.clear()
    assert_close(fast(LONG, {"sizes": sizes, "rate": 2.0}), LONG * sum(needed) * 2)
    assert not traces


def test_the_functions_own_error_is_raised_as_it_is():
    with pytest.raises(IndexError, match="list index out of range"):
        accelerate(lambda x, n, rate: [x][n] * rate)(X, 3, 0.5)


def test_a_number_that_the_function_holds_is_a_constant_as_under_jit():
    for partial in (functools.partial, jax.tree_util.Partial):
        assert accelerate(partial(kinds, 1.5))(2.5) == "ct"


def test_what_still_traces_again_is_named_once():
    fast = accelerate(lambda x, options: x[:, : options["rows"]] * options["scale"])
    with pytest.warns(RuntimeWarning, match=r"changes in options\['rows'\]\.") as warnings:
        for rows in range(1, 8):
            fast(X, {"rows": rows, "scale": rows / 2})
    assert len(warnings) == 1


@pytest.mark.parametrize(
    "fn", [lambda x, flag: jnp.where(~flag, x, -x), lambda x, flag: x * flag.astype(x.dtype)]
)
def test_a_bool_may_be_used_as_an_array(fn):
    fast = accelerate(fn)
    for flag in (True, False):
        assert_close(fast(X, flag), jax.jit(fn)(X, flag))


def test_a_bool_is_otherwise_pythons_own():
    assert_close(accelerate(lambda x, train: 2 * x if train is True else x)(X, True), 2 * X)


def test_a_returned_number_is_an_array_unless_it_was_passed_as_a_constant():
    def metrics(x):
        return {"rate": 0.1, "count": len(x)}

    ours, theirs = (jax.tree.map(jax.typeof, jit(metrics)(X)) for jit in (accelerate, jax.jit))
    assert ours == theirs
    assert all(isinstance(each, jax.Array) for each in accelerate(metrics)(X).values())
    fast = accelerate(lambda x, rows: (x[:, :rows], rows))
    assert_close(fast(*fast(X, 2))[0], X[:, :2])


def test_disable_jit_runs_the_function_as_it_is():
    with jax.disable_jit():
        assert accelerate(lambda x: float(x[0]))(LONG) == 1


def test_a_jitted_function_still_donates():
    fast = accelerate(jax.jit(lambda x, w: conv(x, w), donate_argnums=0))
    for _ in range(2):
        x, w = jnp.array(X), jnp.array(W)
        assert_close(fast(x, w), conv(X, W))
        assert (x.is_deleted(), w.is_deleted()) == (True, False)


def test_an_inner_jit_donates_nothing_as_under_jit():
    step, x = jax.jit(lambda x, w: conv(x, w), donate_argnums=0), jnp.array(X)
    accelerate(lambda x: step(2 * x, W))(x)
    assert_close(accelerate(lambda x: step(x, W) + x)(x), conv(X, W) + X)
    assert not x.is_deleted()


@pytest.mark.parametrize("after", [lambda y: y, lambda y: jax.nn.relu(y + 1)])
def test_a_weak_type_stays_weak(after):
    def fn(x, w):
        return lax.scan(lambda x, _: (after(conv(x, w)), None), after(conv(x, w)), length=2)[0]

    x, w = jnp.full(X.shape, 1.0), jnp.full(W.shape, 0.5)
    assert jax.typeof(accelerate(fn)(x, w)) == jax.typeof(fn(x, w))
    assert jax.typeof(fn(x, w)).weak_type


def test_lower_and_trace_are_as_on_a_jitted_function(monkeypatch):
    monkeypatch.setenv("PALLAS_CONV_DEVICE", "none")  # or on a GPU it may get a kernel
    fast, types = accelerate(layer), [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (X, W, B)]
    traced, usual = fast.trace(*types), jax.jit(layer).trace(*types)
    assert isinstance(traced, jax.stages.Traced)
    assert "pallas_conv" in str(traced.jaxpr)
    lowered = fast.lower(*types)
    assert "convolution" in lowered.as_text()
    compiled = lowered.compile()
    for ours, theirs in ((traced, usual), (lowered, usual.lower()), (compiled, usual.lower())):
        assert (ours.in_tree, ours.out_tree) == (theirs.in_tree, theirs.out_tree)
        assert (ours.out_info.shape, ours.in_avals) == (X.shape, theirs.in_avals)
    assert_close(compiled(X, W, B), layer(X, W, B))
    assert compiled.memory_analysis().output_size_in_bytes >= X.nbytes
    assert_close(jax.export.export(fast)(*types).call(X, W, B), layer(X, W, B))


def test_a_compiled_function_takes_new_numbers_but_the_same_constants():
    def fn(x, scale, rows, *, train):
        return {"y": conv(x, W)[:, :rows] * scale, "train": train}

    compiled = accelerate(fn).lower(X, 1.0, 2, train=True).compile()
    result = compiled(X, 3.0, 2, train=True)
    assert result["train"] is True
    assert_close(result["y"], fn(X, 3.0, 2, train=True)["y"])
    with pytest.raises(TypeError, match="rows is not what this program was compiled for"):
        compiled(X, 1.0, 3, train=True)
    with pytest.raises(TypeError, match="train is not"):
        compiled(X, 1.0, 2, train=False)
