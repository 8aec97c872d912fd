"""Lowers a kernel for a card with more shared memory than the first GPU of this host has.

Mosaic checks every kernel against that GPU, whatever the target, and has no option to say another.
So while such a kernel is lowered, and only then, Mosaic is shown the target's figure.
"""

import threading
import types
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
from jax.extend import core
from jax.interpreters import mlir

from pallas_conv._src.jax_compat import private
from pallas_conv._src.spec import device

type Launcher = Callable[..., Sequence[jax.Array]]

_lock = threading.Lock()


def for_target(launcher: Launcher) -> Launcher:
    """Returns a function like `launcher`, whose kernel may use all of its target's memory."""
    hosts = getattr(jax.local_devices()[0], "shared_memory_per_block_optin", None)
    architecture = device.current("cuda").architecture if hosts else None
    if not (hosts and architecture and hosts < architecture.smem_bytes and private.gpu_core):
        return launcher

    def launch(*arrays: jax.Array) -> Sequence[jax.Array]:
        jaxpr = jax.make_jaxpr(launcher)(*arrays)
        return _launch_p.bind(*arrays, jaxpr=jaxpr, smem_bytes=architecture.smem_bytes)

    return launch


class _JaxOnTarget:
    """Stands for the `jax` module inside Mosaic, and differs from it only in its devices."""

    def __init__(self, smem_bytes: int) -> None:
        self._device = types.SimpleNamespace(shared_memory_per_block_optin=smem_bytes)

    def local_devices(self) -> list[Any]:
        return [self._device]

    def __getattr__(self, name: str) -> Any:
        return getattr(jax, name)


def _lower(ctx: Any, *arrays: Any, jaxpr: Any, smem_bytes: int) -> Any:
    with _lock, mock.patch.object(private.gpu_core, "jax", _JaxOnTarget(smem_bytes)):
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(ctx, *arrays)


_launch_p = core.Primitive("launch_for_target")
_launch_p.multiple_results = True
_launch_p.def_impl(lambda *arrays, jaxpr, smem_bytes: core.jaxpr_as_fun(jaxpr)(*arrays))
_launch_p.def_abstract_eval(lambda *avals, jaxpr, smem_bytes: jaxpr.out_avals)
mlir.register_lowering(_launch_p, _lower)
