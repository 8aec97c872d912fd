"""What the planner needs to know about the device that a program is lowered for."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    hopper: bool = False
    cores: int = 0  # streaming multiprocessors


H100 = Device("NVIDIA H100", hopper=True, cores=132)
UNKNOWN_GPU = Device("an unknown GPU")  # lowering for CUDA on a machine that has none
# They differ in their multiprocessors' number and speed, but not in what one of those holds.
_HOPPER_CORES = {"H100": 132, "H100 PCIE": 114, "H100 NVL": 132, "H200": 132, "GH200": 132}
_HOPPER_CORES |= {"H800": 132, "H20": 78}
_OTHERS = ("CPU", "TPU", "T4", "L4", "V100", "A100", "B200")


def named(name: str) -> Device:
    """The device that a user asks about without having it."""
    model = name.upper().removeprefix("NVIDIA ") if isinstance(name, str) else None
    if model in _HOPPER_CORES:
        return Device(f"NVIDIA {model}", hopper=True, cores=_HOPPER_CORES[model])
    if model in _OTHERS:
        return Device(model)
    known = ", ".join(map(repr, (*_HOPPER_CORES, *_OTHERS)))
    raise ValueError(f"device must be None or one of {known}; got {name!r}")


def kernel_cores(interpret: bool) -> int:
    """How many blocks a kernel that is called directly should launch. It may need a Hopper GPU."""
    target = current("cuda")
    if not (interpret or target.hopper or target == UNKNOWN_GPU):
        raise ValueError(f"this needs a Hopper GPU or interpret=True; the GPU is {target.name}")
    return target.cores or H100.cores


def current(platform: str | None = None) -> Device:
    """The target on `platform`: JAX's abstract device if it names one, else the attached one."""
    if platform not in (None, "cuda", "gpu"):
        return Device(platform.upper())
    attached = jax.config.jax_default_device or jax.default_backend()
    if isinstance(attached, str):
        attached = jax.local_devices(backend=attached)[0]
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract is not None and abstract.device_kind not in (attached.device_kind, "cpu"):
        hopper = any(model in abstract.device_kind for model in _HOPPER_CORES)
        return Device(abstract.device_kind, hopper, abstract.num_cores or H100.cores)
    if attached.platform != "gpu":
        return Device(attached.platform.upper()) if platform is None else UNKNOWN_GPU
    hopper = getattr(attached, "compute_capability", None) == "9.0"
    return Device(attached.device_kind, hopper, attached.core_count)
