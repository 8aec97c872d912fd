"""Describes the dtypes that kernels compute in."""

import jax.numpy as jnp
import numpy as np

FLOATS = frozenset(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
