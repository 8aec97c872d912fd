"""The table of dtypes agrees with the cards and with JAX."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_conv._src.spec import device
from pallas_conv._src.spec.dtypes import TRAITS, traits


def test_hopper_takes_every_listed_dtype():
    assert set(device.SM90.dtypes) == set(TRAITS)


@pytest.mark.parametrize("dtype", [dtype for dtype in TRAITS if traits(dtype).nan_above], ids=str)
def test_only_a_magnitude_above_the_limit_rounds_to_nan(dtype):
    limit = np.float32(traits(dtype).nan_above)
    rounded = jnp.array([limit, -limit, np.nextafter(limit, np.inf)]).astype(dtype)
    assert jnp.isnan(rounded).tolist() == [False, False, True]


@pytest.mark.parametrize(("name", "accumulator"), [("int16", "int32"), ("float8_e5m2", "float32")])
def test_a_dtype_that_is_not_listed_has_an_accumulator_but_no_tensor_cores(name, accumulator):
    row = traits(jnp.dtype(name))
    assert (row.accumulator, row.mma_type) == (accumulator, None)
