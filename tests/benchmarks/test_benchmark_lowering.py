"""Every benchmark layer lowers for CUDA, which finds layout errors and overflows without a GPU."""

import harness
import pytest

from benchmarks.layers import cases, passes


def distinct_passes(layer):
    """The fused pass holds the plain one, and has the kernel of a dx that is shaped like it."""
    is_symmetric = layer.cin == layer.cout and {*layer.stride, *layer.lhs_dilation} == {1}
    return ("fused", "dw") if is_symmetric else ("fused", "dx", "dw")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "name"),
    [
        pytest.param(layer, name, id=f"{layer.name}_{name}")
        for layer in cases.load()
        for name in distinct_passes(layer)
    ],
)
def test_lowers_to_a_pallas_kernel(layer, name):
    call = passes.our_call(layer, name, "pallas")
    harness.assert_lowers_to_a_kernel(call, passes.operand_shapes(layer))
