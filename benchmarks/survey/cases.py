"""The survey's cases: each layer of networks.toml, in two of the passes and batch sizes."""

import dataclasses
import functools
import itertools
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import layers, passes
from benchmarks.layers import Layer
from pallas_conv._src.call import Call
from pallas_conv._src.explain import convolutions
from pallas_conv._src.problem import span

SETS = ("fitted", "aside", "benchmark")
_CASES_OF_A_LAYER = 2


@dataclasses.dataclass(frozen=True)
class Case:
    layer: Layer
    pass_name: str

    @property
    def name(self) -> str:
        return f"{self.layer.name} {self.pass_name}"

    @functools.cached_property
    def traced(self) -> tuple[Call, Sequence[Any]]:
        """What a user's call of this pass binds, and the types of its arrays."""
        function = passes.our_call(self.layer, self.pass_name, "auto")
        [(eqn, _)] = convolutions(function, passes.operand_shapes(self.layer))
        return eqn.params["call"], [var.aval for var in eqn.invars]


def load(which: str) -> list[Case]:
    """One of `SETS`."""
    if which == "benchmark":
        return [Case(layer, name) for layer in layers.load() for name in passes.USUAL]
    networks = tomllib.loads(Path(__file__).with_name("networks.toml").read_text())
    return [
        case
        for number, (name, network) in enumerate(networks.items())
        if network.get("aside", False) == (which == "aside")
        for case in _cases(name, network, first_pass=number)
    ]


def _cases(name: str, network: dict[str, Any], first_pass: int) -> Iterator[Case]:
    batches = itertools.cycle(network["batches"])
    names = itertools.islice(itertools.cycle(passes.PASSES), first_pass, None)
    for text, _ in itertools.product(network["layers"], range(_CASES_OF_A_LAYER)):
        layer = _layer(name, network, text, next(batches))
        # A transposed layer goes through the drop-in, which has no epilogue.
        skipped = ("fused", "relu") if max(layer.lhs_dilation) > 1 else ()
        yield Case(layer, next(each for each in names if each not in skipped))


def _layer(name: str, network: dict[str, Any], text: str, batch: int) -> Layer:
    size, channels, *words = text.split()
    spatial, (cin, cout) = _numbers(size), _numbers(channels)
    options = {word[0]: _numbers(word) for word in words if word != "depthwise"}
    taps, stride, dilation, up = (
        values * (len(spatial) // len(values))
        for key in "ksdu"
        if (values := options.get(key, [1]))
    )
    # The output has about the input's size, times the upsampling and over the stride.
    totals = [
        0 if k == s else span(k, d) + u - 2
        for k, s, d, u in zip(taps, stride, dilation, up, strict=True)
    ]
    return Layer(
        name=f"{name} {batch}x{text}",
        family=name,
        n=batch,
        spatial=spatial,
        cin=cin,
        cout=cout,
        groups=cin if "depthwise" in words else options.get("g", [1])[0],
        kernel=taps,
        stride=stride,
        dilation=dilation,
        lhs_dilation=up,
        padding=[(total // 2, total - total // 2) for total in totals],
        dtype=network.get("dtype", "bfloat16"),
        precision=network.get("precision", "default"),
    )


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
