"""The presets that round a float32 layer's inputs to 16 bits, against float64 on rounded inputs."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations import assert_close, with_gradients

import pallas_conv
from pallas_conv import accelerate, explain
from pallas_conv._src.tools import reference

BF16, F16 = "BF16_BF16_F32", "F16_F16_F32"
ROUNDED_TO = {BF16: jnp.bfloat16, F16: jnp.float16}
TOLERANCE = 2e-6  # of a float32 sum. One rounding to float16 is a hundred times that
PADDING = [(1, 1)]


def integers(seed, shape, most):
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(np.float32)


def weights(seed):
    """Returns weights that round to -1, 0 or 1, so a later layer's input is exact in any order."""
    return integers(seed, (3, 16, 16), 1) * np.float32(1 + 2**-12 + 2**-13)


X, DY = (integers(seed, (2, 12, 16), 2500) for seed in (0, 1))  # with more bits than float16 has
W, V, BIAS = weights(2), weights(3), integers(4, (16,), 100)


def plain(x, w, **options):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, w, (1,), PADDING, dimension_numbers=layout, **options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def in_float64(preset, wanted, given):
    """Computes one of "x", "w" and "y" from the other two, rounded. So do all its gradients."""

    def compute(given):
        arrays = {"x": X, "w": W} | jax.tree.map(np.asarray, given)
        x, w, y = (arrays.get(name, DY).astype(ROUNDED_TO[preset]) for name in "xwy")
        dx, dw = reference.gradients(x, w, y, padding=PADDING)
        return np.float32({"x": dx, "w": dw, "y": reference.conv(x, w, padding=PADDING)}[wanted])

    result = jax.ShapeDtypeStruct(W.shape if wanted == "w" else X.shape, np.float32)
    return jax.pure_callback(compute, result, given, vmap_method="sequential")


def _pull_back(preset, wanted, given, cotangent):
    known = given | {wanted: cotangent}
    others = {name: {key: known[key] for key in known if key != name} for name in given}
    return ({name: in_float64(preset, name, others[name]) for name in given},)


in_float64.defvjp(lambda *args: (in_float64(*args), args[-1]), _pull_back)


def exact(preset):
    return lambda x, w: in_float64(preset, "y", {"x": x, "w": w})


def block(conv, x, w, v, bias):
    return conv(jax.nn.relu(conv(x, w) + bias), v) + x


def first_derivatives(fn):
    return lambda *args: with_gradients(fn)(DY, *args)


def second_derivatives(fn):
    def curvature(*args):
        _, pull_back = jax.vjp(lambda *args: first_derivatives(fn)(*args)[1:3], *args)
        return pull_back((X[::-1], V))

    return curvature


def mapped(fn):
    def on_two(x, w, *rest):
        return jax.vmap(fn, (0, 0, None, None))(jnp.stack([x, -x]), jnp.stack([w, V]), *rest).sum(0)

    return on_two


def scanned(fn):
    return lambda x, *rest: lax.scan(lambda _, x: (0, fn(x, *rest)), 0, x[None])[1][0]


def with_own_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *args: (fn(*args), args), lambda args, dy: jax.vjp(fn, *args)[1](dy))
    return wrapped


def under_context(preset, fn):
    def run(*args):
        with jax.default_matmul_precision(preset):
            return fn(*args)

    return run


def ours(way, preset, derive, construct=lambda fn: fn, **options):
    """Returns derivatives of `block`, with the preset asked for in one of several ways."""

    def model(conv):
        return construct(functools.partial(block, conv))

    def fused(x, w, v, bias):
        conv = functools.partial(pallas_conv.conv, precision=preset, **options)
        return conv(conv(x, w, bias), v, prologue="relu", residual=x)

    with_option = functools.partial(accelerate, precision=preset, **options)
    named = functools.partial(plain, precision=preset)
    drop_in = functools.partial(
        pallas_conv.conv_transpose, strides=(1,), padding="SAME", precision=preset, **options
    )
    return {
        "around": lambda: with_option(derive(model(plain))),
        "inside": lambda: derive(with_option(model(plain))),
        "conv": lambda: derive(construct(fused)),
        "named": lambda: accelerate(derive(model(named)), **options),
        "context": lambda: under_context(preset, derive(accelerate(model(plain), **options))),
        "drop-in": lambda: derive(model(drop_in)),
        "around conv": lambda: derive(
            with_option(model(functools.partial(pallas_conv.conv, activation=jnp.positive)))
        ),
        "twice": lambda: with_option(derive(accelerate(model(plain), **options))),
    }[way]()


def assert_matches(results, preset, derive, construct=lambda fn: fn):
    expected = derive(construct(functools.partial(block, exact(preset))))(X, W, V, BIAS)
    assert {array.dtype for array in results} == {np.dtype(np.float32)}
    assert_close(results, expected, TOLERANCE)


@pytest.mark.usefixtures("never_xla")
@pytest.mark.parametrize(
    ("way", "preset"), [("around", BF16), ("around", F16), ("inside", BF16), ("conv", F16)]
)
def test_kernels_round_the_inputs_of_all_three_passes_and_no_result(way, preset):
    fn = ours(way, preset, first_derivatives, interpret=not harness.ON_GPU)
    assert "stablehlo.convolution" not in jax.jit(fn).lower(X, W, V, BIAS).as_text()
    assert_matches(jax.jit(fn)(X, W, V, BIAS), preset, first_derivatives)


@pytest.mark.parametrize("preset", [BF16, F16])
@pytest.mark.parametrize(
    "way", ["around", "inside", "conv", "named", "context", "drop-in", "around conv", "twice"]
)
def test_every_way_to_ask_means_the_same(way, preset):
    results = jax.jit(ours(way, preset, first_derivatives))(X, W, V, BIAS)
    assert_matches(results, preset, first_derivatives)


@pytest.mark.parametrize("preset", [BF16, F16])
def test_xla_rounds_the_inputs_too(preset):
    fn = ours("conv", preset, first_derivatives, algorithm="xla")
    assert_matches(jax.jit(fn)(X, W, V, BIAS), preset, first_derivatives)


@pytest.mark.parametrize("way", ["around", "inside", "conv"])
@pytest.mark.parametrize("construct", [mapped, scanned, jax.checkpoint, with_own_vjp])
def test_it_holds_inside_other_constructs(way, construct):
    results = jax.jit(ours(way, BF16, first_derivatives, construct))(X, W, V, BIAS)
    assert_matches(results, BF16, first_derivatives, construct)


@pytest.mark.parametrize("construct", [mapped, scanned, jax.checkpoint])
def test_it_holds_with_other_constructs_between_accelerate_and_the_gradient(construct):
    fn = construct(accelerate(functools.partial(block, plain), precision=BF16))
    assert_matches(first_derivatives(fn)(X, W, V, BIAS), BF16, first_derivatives, construct)


@pytest.mark.parametrize("way", ["around", "inside", "conv", "twice"])
def test_second_derivatives_round_only_inputs(way):
    results = jax.jit(ours(way, BF16, second_derivatives))(X, W, V, BIAS)
    assert_matches(results, BF16, second_derivatives)


def test_a_tangent_is_rounded_as_an_input_is():
    _, tangent = jax.jvp(accelerate(plain, precision=BF16), (X, W), (DY, V))
    assert_close(tangent, exact(BF16)(DY, W) + exact(BF16)(X, V), TOLERANCE)


def test_arrays_of_an_outer_trace_get_their_gradients():
    def closing_over(x, *rest):
        return accelerate(lambda x: block(plain, x, *rest), precision=BF16)(x)

    assert_matches(first_derivatives(closing_over)(X, W, V, BIAS), BF16, first_derivatives)


HARD = {
    "ties": np.float32(1 + 2**-8) * 2 ** integers(5, X.shape, 3) + (X > 0) * np.float32(2**-20),
    "offset": 1000 + X / 2500,
    "tiny": X * np.float32(1e-10),  # subnormal in float16
    "huge": X * np.float32(1e30),
}


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct", "xla"])
@pytest.mark.parametrize(
    ("data", "preset"), [("ties", BF16), ("offset", F16), ("tiny", F16), ("huge", BF16)]
)
def test_hard_values_are_rounded_once_to_nearest(data, preset, algorithm):
    conv = functools.partial(pallas_conv.conv, precision=preset, algorithm=algorithm)
    run = conv if algorithm == "xla" else functools.partial(harness.run, conv)
    assert_close(run(HARD[data], W), exact(preset)(HARD[data], W), TOLERANCE)


@pytest.mark.parametrize("preset", ROUNDED_TO)
@pytest.mark.parametrize("wanted", ["x", "w"])
def test_the_transpose_of_a_linear_function_is_not_rounded(wanted, preset):
    arrays, fast = {"x": X, "w": W}, accelerate(plain, precision=preset)
    transposed = jax.linear_transpose(lambda a: fast(**arrays | {wanted: a}), arrays[wanted])
    given = {name: array for name, array in arrays.items() if name != wanted} | {"y": DY}
    assert_close(transposed(DY)[0], in_float64(preset, wanted, given), TOLERANCE)


def test_only_the_inputs_can_overflow_float16():
    layer, ones = accelerate(plain, precision=F16), np.ones_like(W)
    assert layer(np.full_like(X, 60_000), ones).max() == 48 * 60_000
    assert np.isinf(layer(np.full_like(X, 70_000), ones)).all()


def test_a_gradient_passes_a_relu_whose_result_float16_flushes():
    def total(x):
        return plain(jax.nn.relu(x), np.ones_like(W)).sum()

    assert accelerate(jax.value_and_grad(total), precision=F16)(np.full_like(X, 1e-9))[1].min() > 0


def test_upsampling_is_not_folded_into_rounded_weights():
    def upsampling(conv, x, w):
        return conv(jnp.repeat(x, 2, axis=1), w)

    fn, w = functools.partial(upsampling, plain), integers(6, W.shape, 2500)
    result = accelerate(fn, precision=BF16)(X[:, :6], w)
    assert_close(result, upsampling(exact(BF16), X[:, :6], w), TOLERANCE)
    for fast_math in (False, True):
        fast = accelerate(fn, precision=BF16, fast_math=fast_math)
        [plan] = explain(fast, X, w, device="H100")
        assert plan._problem.is_upsampled == fast_math


def multiplied(fn, *args):
    """Returns the dtype that `explain` shows for each layer."""
    return [plan._cells["x"].split()[0] for plan in explain(fn, *args, device="H100")]


@pytest.mark.parametrize("conv", [plain, pallas_conv.conv])
@pytest.mark.parametrize("own", ["highest", "default", "TF32_TF32_F32", F16])
def test_a_layer_keeps_its_own_precision_and_the_contexts(conv, own):
    def named(x, w):
        return conv(conv(x, w, precision=own), w)

    kept = "float16" if own == F16 else "float32"
    assert multiplied(accelerate(named, precision=BF16), X, W) == [kept, "bfloat16"]
    assert multiplied(under_context(own, accelerate(conv, precision=BF16)), X, W) == [kept]


@pytest.mark.parametrize("conv", [plain, pallas_conv.conv])
def test_the_option_takes_any_precision_and_leaves_matrix_products_alone(conv):
    fn = accelerate(lambda x, w: conv(x, w) @ w[0], precision=lax.Precision.HIGHEST)
    [plan] = explain(fn, X, W, device="H100")
    assert plan._problem.exact_float32
    [product] = [line for line in fn.lower(X, W).as_text().splitlines() if "dot_general" in line]
    assert "HIGHEST" not in product


def test_a_dot_algorithm_that_spells_out_a_preset_is_that_preset():
    algorithm = lax.DotAlgorithm(jnp.float16, jnp.float16, jnp.float32)
    assert multiplied(accelerate(plain, precision=algorithm), X, W) == ["float16"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64, jnp.int32])
def test_other_dtypes_are_not_rounded(dtype):
    # XLA has no convolution of int32 on a GPU.
    with jax.enable_x64(True), jax.default_device("cpu" if dtype == jnp.int32 else None):
        x, w = (100 * X).astype(dtype), W.astype(dtype)
        np.testing.assert_array_equal(
            accelerate(plain, precision=F16)(x, w), accelerate(plain)(x, w), strict=True
        )


def test_one_function_keeps_a_program_for_each_precision():
    without = accelerate(plain)
    without(X, W)
    for preset in (BF16, F16):
        expected = exact(preset)(X, W)
        assert_close(accelerate(plain, precision=preset)(X, W), expected, TOLERANCE)
        assert_close(under_context(preset, without)(X, W), expected, TOLERANCE)
        assert_close(under_context(preset, pallas_conv.conv)(X, W), expected, TOLERANCE)


@pytest.mark.parametrize("value", ["bf16", jnp.bfloat16, 16, True, ("high",), (BF16, BF16)])
def test_a_bad_precision_is_refused_at_once(value):
    with pytest.raises(ValueError, match=r"precision must be .*'BF16_BF16_F32'"):
        accelerate(plain, precision=value)


def test_explain_says_which_layers_round():
    [plan] = explain(accelerate(plain, precision=BF16), X, W, device="H100")
    assert plan._cells["options"] == "rounded from float32"
    assert multiplied(functools.partial(plain, precision=BF16), X, W) == ["float32"]  # as lax does


def test_explain_names_no_border_that_the_function_lacks():
    fn = accelerate(lambda x, w: jax.nn.relu(plain(x, w)), precision=BF16)
    [plan] = explain(lambda x, w: jnp.tanh(fn(x, w)), X, W, device="H100")
    assert "fusion stops" not in plan.reason


def test_a_value_that_only_layers_read_is_stored_once_in_16_bits():
    step = accelerate(first_derivatives(functools.partial(block, plain)), precision=BF16)
    plans = explain(step, X, W, V, BIAS, device="H100")
    assert {plan._problem.dtype.name for plan in plans} == {"bfloat16"}
    assert plans[0]._fused == "bias, relu"
    assert plans[0]._call.result_dtypes == (jnp.bfloat16,)
    [masked] = [plan._call for plan in plans if "select_n" in plan._fused]
    assert [each.dtype for each in masked.epilogue.operands if each.shape == X.shape] == [
        jnp.bfloat16
    ]


def test_a_concatenation_is_still_read_in_its_parts():
    def joining(x, w):
        return plain(jnp.concatenate([jax.nn.relu(plain(x, w)), x], -1), jnp.tile(w, (1, 2, 1)))

    first, second = explain(accelerate(joining, precision=BF16), X, W, device="H100")
    assert (first._call.result_dtypes, second._prologue) == ((jnp.bfloat16,), "2 joined")


def test_xla_is_expected_to_be_slower_than_on_a_16_bit_layer():
    def microseconds(dtype):
        x, w = (jax.ShapeDtypeStruct(s, dtype) for s in ((64, 28, 28, 128), (3, 3, 128, 128)))
        conv = functools.partial(pallas_conv.conv, precision=BF16, algorithm="xla")
        return explain(conv, x, w, device="H100")[0]._estimate.microseconds

    assert microseconds(jnp.float32) > 1.5 * microseconds(jnp.bfloat16)
