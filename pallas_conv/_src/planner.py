"""Chooses what runs a convolution: a kernel and its configuration, or XLA and the reason."""

import dataclasses
from typing import Any

import jax

from pallas_conv._src.device import Device
from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.problem import Problem

ALGORITHMS = ("auto", "implicit_gemm", "direct", "winograd", "xla")


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithm: str
    reason: str
    config: Any = None


def plan(
    problem: Problem, epilogue: Epilogue, algorithm: str, device: Device, interpret: bool
) -> Plan:
    if algorithm in ("auto", "xla"):
        return Plan("xla", "no kernel fits")
    raise ValueError(f"algorithm={algorithm!r} cannot run this convolution: no such kernel")


def run(plan: Plan, x: jax.Array, w: jax.Array, *operands: jax.Array) -> tuple[jax.Array, ...]:
    raise ValueError(f"{plan.algorithm!r} is not a kernel")
