"""What the interpreter keeps between the calls of a kernel."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_conv


def test_a_later_call_compiles_nothing(caplog):
    x, w = jnp.ones((1, 4, 8, 16)), jnp.ones((1, 1, 16, 16))
    layer = jax.jit(lambda x, w: pallas_conv.conv(x, w, algorithm="implicit_gemm", interpret=True))
    compiled, doubled = layer.lower(x, w).compile(), 2 * x
    for _ in range(2):  # a process's first makes JAX import a setting that is in every cache's key
        compiled(x, w).block_until_ready()
    jax.config.update("jax_log_compiles", True)  # for the interpreter's threads too
    try:
        result = np.asarray(compiled(doubled, w))
    finally:
        jax.config.update("jax_log_compiles", False)
    np.testing.assert_array_equal(result, 32)
    assert "Compiling" not in caplog.text
