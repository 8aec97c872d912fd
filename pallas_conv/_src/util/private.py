"""The private parts of JAX that this package uses. No other module imports any.

A part that a new JAX lacks is `None` here, and is named in `missing`. The kernels are then off,
and every convolution runs on XLA.
"""

import dataclasses
import importlib
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from jax.interpreters import mlir

missing: list[str] = []


def _module(name: str, *attributes: str) -> Any:
    """The module, if it has all these attributes."""
    try:
        module = importlib.import_module(name)
        operator.attrgetter(*attributes)(module)
    except (ImportError, AttributeError) as error:
        missing.append(f"{name} ({error})")
        return None
    return module


# A primitive for TMA at any strides. Pallas's copies take plain slices only.
gpu_lowering = _module("jax._src.pallas.mosaic_gpu.lowering", "register_lowering_rule", "_as_index")
state = _module("jax._src.state", "AbstractRef", "ReadEffect", "WriteEffect")

# The accumulator's layout, and single PTX instructions on a tile.
fragmented_array = _module(
    "jax.experimental.mosaic.gpu.fragmented_array",
    "WGMMA_LAYOUT_ACC_32BIT",
    "FragmentedArray._pointwise",
    "FragmentedArray._lift_fast_instr",
)
gpu_utils = _module("jax.experimental.mosaic.gpu.utils", "memref_ptr", "is_smem_ref")
profiler = _module("jax.experimental.mosaic.gpu.profiler", "Cupti")

# For the interpreter: a thread for each warpgroup, races on strided slices, and recovery.
thread_map = _module("jax._src.pallas.mosaic.interpret.thread_map", "_run", "_run_jaxpr")
race_detection = _module("jax._src.pallas.mosaic.interpret.race_detection_state", "_slices_overlap")
gpu_callbacks = _module(
    "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks",
    "get_races",
    "reset_gpu_interpret_mode_state",
)
xla_client = _module("jaxlib.xla_client", "make_cpu_client", "DeviceList")

# The primitive's rules for dead results, `checkify` and `jet`.
dead_code = _module("jax.interpreters.partial_eval", "dce_rules")
checkify = _module("jax._src.checkify", "error_checks", "nan_error_check", "checkify_jaxpr")
jet = _module("jax.experimental.jet", "jet", "jet_rules", "JetTrace.process_custom_jvp_call")

# The store that the processes of a multi-host job share.
distributed = _module("jax._src.distributed", "global_state.client")

# Shardy's annotations for a program that is compiled with GSPMD.
config = _module("jax._src.config", "use_shardy_partitioner")

# The files of JAX's persistent cache.
lru_cache = _module("jax._src.lru_cache", "LRUCache")


def program_being_lowered() -> Any:
    """The whole jaxpr, or `None`. A lowering rule is given only its own equation."""
    return _lowering_variables().get("jaxpr")


def program_lowered_again(rules: Sequence[tuple[Any, Any]]) -> Any:
    """Returns a module for Shardy of the program being lowered, with other rules, or `None`."""
    variables = _lowering_variables()
    names = set(inspect.signature(mlir.lower_jaxpr_to_module).parameters) - {"donated_args"}
    if not (config and names.issubset(variables)):
        return None
    arguments = {name: variables[name] for name in names}
    parameters = arguments["lowering_parameters"]
    overrides = (*rules, *(parameters.override_lowering_rules or ()))
    arguments.update(
        donated_args=[False] * len(arguments["in_avals"]),
        lowering_parameters=dataclasses.replace(parameters, override_lowering_rules=overrides),
    )
    with config.use_shardy_partitioner(True):
        return mlir.lower_jaxpr_to_module(**arguments).module


def _lowering_variables() -> Mapping[str, Any]:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "lower_jaxpr_to_module":
        frame = frame.f_back
    return frame.f_locals if frame else {}
