"""The benchmark that measures each elementwise operation for the planner."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_conv
from benchmarks import elementwise
from benchmarks.elementwise import OPERATIONS, PLACES, Row
from pallas_conv._src.kernels import cost


def test_the_planner_has_a_cost_for_each_operation_that_is_measured():
    stored = json.loads(cost.OPERATION_COSTS.read_bytes())
    assert all(list(stored[place]) == list(OPERATIONS) for place in PLACES)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_timed_only_where_it_is_defined(name):
    values = elementwise._repeated(OPERATIONS[name], jnp.linspace(-100, 100, 1001))
    assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("name", "place", "algorithm"),
    [
        *((name, "prologue", "xla") for name in ("sin", "cos", "tan", "pow")),
        *((name, "prologue", "implicit_gemm") for name in ("logistic", "log", "erfc")),
        ("sin", "epilogue", "implicit_gemm"),
        ("pow", "epilogue", "xla"),
    ],
)
def test_an_operation_is_fused_only_where_it_was_measured_to_gain(name, place, algorithm):
    layer = elementwise._layer(place, lambda y: y + OPERATIONS[name](abs(y) + 0.6), "auto")
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (elementwise._X, elementwise._W))
    [plan] = pallas_conv.explain(layer, x, w, device="H100")
    assert plan.algorithm == algorithm


def test_costs_are_multiples_of_a_sigmoids():
    rows = [
        Row(name, {"prologue": prologue, "epilogue": epilogue}, (1, 1), dict.fromkeys(PLACES, 1))
        for name, prologue, epilogue in [("sin", 1.0, 1.2), ("logistic", 0.5, 0.4)]
    ]
    assert elementwise.relative_costs(rows) == {
        "prologue": {"sin": 2, "logistic": 1},
        "epilogue": {"sin": 3, "logistic": 1},
    }


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit, match="1"):
        elementwise.main([])
    assert "needs a Hopper GPU" in capsys.readouterr().err
