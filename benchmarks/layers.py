"""The benchmark's layers: real models' shapes, channels-last."""

import dataclasses
import fnmatch
import json
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp

from pallas_conv._src.problem import Axis, Problem


@dataclasses.dataclass(frozen=True)
class Layer:
    """An entry of layers.json."""

    name: str
    family: str
    n: int
    spatial: Sequence[int]
    cin: int
    cout: int
    groups: int
    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    lhs_dilation: Sequence[int]
    padding: Sequence[tuple[int, int]]
    dtype: str
    precision: str

    @property
    def problem(self) -> Problem:
        options = self.spatial, self.kernel, self.stride, self.dilation, self.lhs_dilation
        axes = tuple(
            Axis(size, taps, stride, dilation, low, high, lhs_dilation)
            for size, taps, stride, dilation, lhs_dilation, (low, high) in zip(
                *options, self.padding, strict=True
            )
        )
        dtype = jnp.dtype(self.dtype)
        exact_float32 = self.dtype == "float32" and self.precision == "highest"
        return Problem(self.n, axes, self.cin, self.cout, self.groups, dtype, dtype, exact_float32)


def load() -> list[Layer]:
    entries = json.loads(Path(__file__).with_name("layers.json").read_text())
    return [
        Layer(**entry | {"padding": [tuple(pair) for pair in entry["padding"]]})
        for entry in entries
    ]


def select(patterns: Sequence[str]) -> list[Layer]:
    """The layers that any of these names, globs or families match, in the file's order."""
    layers = load()
    chosen: set[str] = set()
    for pattern in patterns:
        names = {
            layer.name
            for layer in layers
            if layer.family == pattern or fnmatch.fnmatchcase(layer.name, pattern)
        }
        if not names:
            raise ValueError(f"no layer or family matches {pattern!r}; --list shows them")
        chosen |= names
    return [layer for layer in layers if layer.name in chosen]
