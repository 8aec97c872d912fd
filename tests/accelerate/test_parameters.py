"""The work on a model's parameters, gathered into few launches."""

import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import pallas_conv
from pallas_conv._src.accelerate import parameters, passes
from pallas_conv._src.jax_compat import jaxprs
from pallas_conv._src.planner import choose, profit
from pallas_conv._src.primitive import foreach
from pallas_conv._src.spec.elementwise import Elementwise, Operand, Step
from pallas_conv._src.spec.foreach import SUM, ForeachSpec, Job

BF16, F16, F32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
WIDTHS = (8, 12, 20, 8, 16, 4)
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 9, WIDTHS[0])).astype(BF16)
LAYERS = [
    {
        "w": RNG.standard_normal((3, before, after), np.float32) / 4,
        "bias": RNG.standard_normal(after, np.float32),
        "scale": RNG.standard_normal(after, np.float32),
        "variance": RNG.random(after, np.float32) + 0.5,
    }
    for before, after in itertools.pairwise(WIDTHS)
]


def model(layers, x):
    for layer in layers:
        w, numbers = layer["w"].astype(x.dtype), ("NWC", "WIO", "NWC")
        x = lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=numbers)
        x += layer["bias"].astype(x.dtype)
        gain = lax.rsqrt(layer["variance"].reshape(1, 1, -1) + 1e-3) * layer["scale"]
        x = jnp.tanh(x * gain).astype(x.dtype)
    return x


def types_of(*arrays):
    return tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays)


def run_kernel(jobs, arrays):
    def call(arrays, interpret):
        spec = ForeachSpec(tuple(jobs), harness.TARGET)
        return choose.plan(spec, "auto", interpret).launch(arrays)

    return harness.run(call, arrays)


def launches(fn, *args):
    """The number of jobs in each."""
    eqns = jaxprs.equations(jax.jit(fn).trace(*args).jaxpr)
    return sorted(len(eqn.outvars) for eqn in eqns if eqn.primitive is foreach.foreach_p)


def assert_as_ungathered(transform, *args):
    ours = transform(pallas_conv.accelerate(model))(*args)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            passes, "PASSES", [p for p in passes.PASSES if p is not parameters.gather_parameters]
        )
        theirs = transform(pallas_conv.accelerate(model))(*args)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = np.float32(a), np.float32(b)
        assert np.abs(a - b).max() <= 2**-7 * np.abs(b).max()


@pytest.mark.ragged
@pytest.mark.parametrize(("source", "target"), [(F32, BF16), (F32, F16), (BF16, F32)])
def test_the_kernel_on_arrays_of_any_size(source, target):
    steps = (
        Step("operand", (), F32),
        Step("convert_element_type", (0,), F32),
        Step("sub", (2, 1), F32),
        Step("convert_element_type", (3,), target),
    )
    program = Elementwise((Operand((), F32),), steps, saved=(4,))
    shapes = [(4,), (2, 4096), (3, 3, 20, 28), (4100,), (516,)]
    arrays = [
        [RNG.standard_normal(shape).astype(each) for each in (source, F32)] for shape in shapes
    ]
    jobs = [Job(program, types_of(*own), types_of(own[0].astype(target))) for own in arrays]

    for result, (a, b) in zip(run_kernel(jobs, arrays), arrays, strict=True):
        np.testing.assert_array_equal(result, (np.float32(a) - b).astype(target))


@pytest.mark.ragged
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_kernel_sums_each_column_of_each_array(dtype):
    def job(w, gain, constant):
        steps = (
            Step("operand", (), F32),
            Step("convert_element_type", (0,), F32),
            Step("constant", (), F32, repr(constant)),
            Step("add", (2, 3), F32),  # so that rows past the end would count
            Step(SUM, (4,), F32),
            Step("mul", (5, 1), F32),
            Step("sub", (2, 6), F32),
            Step("max", (7, 3), F32),
            Step(SUM, (8,), F32),
            Step("sub", (8, 9), F32),
            Step("convert_element_type", (10,), dtype),
        )
        program = Elementwise((Operand((), F32),), steps, saved=(11, 5, 9))
        return Job(program, types_of(w, gain), types_of(w, gain, gain))

    shapes = [(2, 4), (256, 16), (3, 3, 65, 20), (257, 48), (7, 7, 3, 36), (33, 4)]
    weights = [harness.integers(RNG, shape, dtype) for shape in shapes]
    weights[2][0, 1, 5, 19] = weights[3][256, 0] = np.nan
    gains = [harness.integers(RNG, (1,) * (w.ndim - 1) + w.shape[-1:], F32) for w in weights]
    constants = [1.0, 2.0, 2.0, -3.0, 0.5, 1.0]
    jobs = list(map(job, weights, gains, constants))

    results = itertools.batched(run_kernel(jobs, list(zip(weights, gains, strict=True))), 3)
    for found, w, gain, constant in zip(results, weights, gains, constants, strict=True):
        rows = tuple(range(w.ndim - 1))
        first = (np.float64(w) + constant).sum(rows, keepdims=True)
        terms = np.maximum(np.float64(w) - first * gain, constant)
        second = terms.sum(rows, keepdims=True)
        for each in zip(found, (terms - second, first, second), (dtype, F32, F32), strict=True):
            harness.assert_exact(*each)


def test_conversions_share_one_launch_and_norms_another():
    assert launches(pallas_conv.accelerate(model), LAYERS, X) == [5, 10]


def test_it_is_lowered_to_its_kernel():
    h100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=132, platform="cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        text = harness.lowered_for_cuda(pallas_conv.accelerate(model), LAYERS, X).as_text()
    assert "stablehlo.rsqrt" not in text


def test_weights_that_a_program_closes_over_are_left_for_xla_to_fold():
    assert not launches(functools.partial(pallas_conv.accelerate(model), LAYERS), X)
    assert not launches(pallas_conv.accelerate(functools.partial(model, LAYERS)), X)


def test_a_launch_holds_only_so_much_memory(monkeypatch):
    monkeypatch.setattr(parameters, "_MAX_BYTES", 4 * 3 * 8 * 16 * 2)
    monkeypatch.setattr(profit, "_MIN_LAUNCHES_SAVED", 2)
    assert launches(pallas_conv.accelerate(model), LAYERS, X) == [4, 5, 6]


def gradient(fn):
    return jax.grad(lambda *args: jnp.sum(fn(*args).astype(F32) ** 2))


def ensemble(fn):
    def mapped(layers, x):
        def member(w):
            return fn([layers[0] | {"w": w}, *layers[1:]], x)

        return jax.vmap(member)(jnp.stack([layers[0]["w"], -layers[0]["w"]]))

    return jax.jit(mapped)


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: fn,
        lambda fn: jax.jit(gradient(fn)),
        lambda fn: jax.jit(gradient(jax.checkpoint(fn))),
        lambda fn: jax.jit(lambda layers, x: jax.vmap(fn, (None, 0))(layers, x[:, None])),
        ensemble,
        lambda fn: lambda *args: checkify.checkify(fn, checkify.float_checks)(*args)[1],
    ],
    ids=["plain", "grad", "checkpoint", "vmap", "ensemble", "checkify"],
)
def test_transformations(transform):
    assert_as_ungathered(transform, LAYERS, X)


def test_a_transpose_in_one_layers_weights():
    def linear(weights, x):
        for w in weights:
            numbers = ("NWC", "WIO", "NWC")
            x = lax.conv_general_dilated(x, w.astype(BF16), (1,), "SAME", dimension_numbers=numbers)
        return x

    def transposed(fn, weights, x):
        of_first = jax.linear_transpose(lambda w: fn([w, *weights[1:]], x), weights[0])
        return of_first(jnp.ones((2, 9, WIDTHS[-1]), BF16))[0]

    weights = [layer["w"] for layer in LAYERS]
    fast = pallas_conv.accelerate(linear)
    assert launches(fast, weights, X) == [5]
    ours, theirs = (jax.jit(transposed, static_argnums=0)(fn, weights, X) for fn in (fast, linear))
    assert np.abs(ours - theirs).max() <= 2**-6 * np.abs(theirs).max()
