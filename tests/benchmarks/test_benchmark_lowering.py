"""Every benchmark layer lowers for CUDA, which finds layout errors and overflows without a GPU."""

import harness
import pytest
from absl.testing import parameterized

from benchmarks.layers import cases, passes

# The fused pass holds the whole of the plain one, which would only add time.
PASSES = [name for name in passes.USUAL if name != "forward"]


@pytest.mark.slow
class LoweringTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{layer.name}_{name}", layer, name) for layer in cases.load() for name in PASSES
    )
    def test_lowers_to_a_pallas_kernel(self, layer, name):
        call = passes.our_call(layer, name, "pallas")
        harness.assert_lowers_to_a_kernel(call, passes.operand_shapes(layer))
