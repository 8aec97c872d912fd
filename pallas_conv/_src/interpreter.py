"""Runs a kernel in Pallas's interpreter, behind a callback that hides the interpreter's effects.

Those effects are ordered, and neither a lowering rule nor `jax.checkpoint` can carry them.
"""

import functools
import threading

import jax
import numpy as np
from jax._src import dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from pallas_conv._src import planner

_lock = threading.Lock()  # the interpreter keeps its simulated memory in globals
_run_kernel = jax.jit(planner.run, static_argnums=0)


def run(plan: planner.Plan, result: jax.ShapeDtypeStruct, *arrays: jax.Array) -> jax.Array:
    """`planner.run(plan, *arrays)`, as a pure function."""
    return jax.pure_callback(functools.partial(_run_on_host, plan), result, *arrays)


def _run_on_host(plan: planner.Plan, *arrays: jax.Array) -> np.ndarray:
    # The caller's settings may reach this thread. The interpreter fills fresh memory with NaN.
    with _lock, jax.disable_jit(False), jax.enable_x64(False), jax.debug_nans(False):
        try:
            y = np.asarray(_run_kernel(plan, *arrays))
            jax.effects_barrier()  # the kernel's clean-up comes after its result
        except BaseException:
            # Either leftover would make every later kernel fail too.
            gpu_callbacks.reset_gpu_interpret_mode_state()
            dispatch.runtime_tokens.clear()
            raise
    return y
