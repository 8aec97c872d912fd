"""What the planner needs to know about the device that a program is lowered for."""

import dataclasses
import re
import tomllib
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_conv._src.spec.rates import Rates

_DATA = Path(__file__).with_name("data")
_TABLES = tomllib.loads((_DATA / "cards.toml").read_text("utf-8"))


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """What all the GPUs of one compute capability share."""

    name: str  # the last part of its kernels' names
    smem_bytes: int  # for one CTA
    dtypes: tuple[np.dtype, ...]  # that its kernels take
    folder: Path = dataclasses.field(repr=False)  # of the rates and the shipped plans
    rates: Rates = dataclasses.field(repr=False)

    @classmethod
    def of(cls, name: str, smem_bytes: int, dtypes: list[str], folder: str) -> Self:
        rates = Rates.load(_DATA / folder / "rates.json")
        return cls(name, smem_bytes, tuple(map(jnp.dtype, dtypes)), _DATA / folder, rates)


_ARCHITECTURES = {key: Architecture.of(**entry) for key, entry in _TABLES["architectures"].items()}
SM90 = _ARCHITECTURES["9.0"]


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    architecture: Architecture | None = None  # if there are kernels for it
    cores: int = 0  # streaming multiprocessors

    @property
    def hopper(self) -> bool:
        return self.architecture is not None and self.architecture.name == SM90.name


H100 = Device("NVIDIA H100", SM90, cores=132)
UNKNOWN_GPU = Device("an unknown GPU")  # lowering for CUDA on a machine that has none


def named(device: Any) -> Device:
    """The device that a user asks about: a card's short name, its `device_kind`, or JAX's own."""
    if isinstance(device, jax.Device):
        return _attached(device)
    if isinstance(device, str):
        if _words(device)[:1] in (["CPU"], ["TPU"]):
            return Device(_words(device)[0])
        if card := _card(device):
            return card
    raise ValueError(
        "device must be None, a jax.Device, 'CPU', 'TPU', or an NVIDIA card's name or device_kind, "
        f"such as 'H100', 'L4', 'RTX 4090' or 'NVIDIA A100-SXM4-40GB'; got {device!r}"
    )


def kernel_cores(interpret: bool) -> int:
    """How many CTAs a kernel that is called directly should launch. It may need a Hopper GPU."""
    target = current("cuda")
    if not (interpret or target.hopper or target == UNKNOWN_GPU):
        raise ValueError(f"this needs a Hopper GPU or interpret=True; the GPU is {target.name}")
    return target.cores or H100.cores


def current(platform: str | None = None) -> Device:
    """The target on `platform`: JAX's abstract device if it names one, else the attached one."""
    if platform not in (None, "cuda", "gpu"):
        return Device(platform.upper())
    attached = _default()
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract is not None and abstract.device_kind not in (attached.device_kind, "cpu"):
        card = _card(abstract.device_kind) or Device(abstract.device_kind)
        return Device(abstract.device_kind, card.architecture, abstract.num_cores or card.cores)
    if attached.platform != "gpu" and platform is not None:
        return UNKNOWN_GPU
    return _attached(attached)


def attached_as(target: Device) -> Any:
    """JAX's default device, if that is `target`."""
    return default if _attached(default := _default()) == target else None


def _default() -> Any:
    default = jax.config.jax_default_device or jax.default_backend()
    return jax.local_devices(backend=default)[0] if isinstance(default, str) else default


def _attached(device: Any) -> Device:
    if device.platform != "gpu":
        return Device(device.platform.upper())
    architecture = _ARCHITECTURES.get(getattr(device, "compute_capability", ""))
    return Device(device.device_kind, architecture, device.core_count)


def _card(name: str) -> Device | None:
    """The card with the longest name that this one begins with."""
    words = _words(name)
    matches = [
        (len(_words(model)), model, capability, cores)
        for capability, cards in _TABLES["cards"].items()
        for model, cores in cards.items()
        if words[: len(_words(model))] == _words(model)
    ]
    if not matches:
        return None
    length, model, capability, cores = max(matches)
    # The tuning cache knows a GPU by its whole `device_kind`.
    name = f"NVIDIA {model}" if length == len(words) else name
    return Device(name, _ARCHITECTURES.get(capability), cores)


def _words(name: str) -> list[str]:
    words = re.findall(r"RTX|GTX|[A-Z0-9]+", name.upper())
    return [
        word for word in words if word not in ("NVIDIA", "GEFORCE", "TESLA", "QUADRO", "JETSON")
    ]
