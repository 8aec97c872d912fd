"""Holds the cost model's coefficients for one GPU. `python -m benchmarks.survey fit` fits them.

Each estimate declares its own as a `Section`, beside the formula that reads them.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(frozen_default=True)
class Section:
    """A subclass names some coefficients. They are in cycles, unless a comment says otherwise."""

    key: ClassVar[str]  # in `rates.json`

    def __init_subclass__(cls, key: str) -> None:
        cls.key = key
        dataclasses.dataclass(frozen=True)(cls)


class Physical(Section, key="physical"):
    """These say what the hardware can do. They are measured alone, and not fitted."""

    cycles_per_microsecond: float
    memory_bytes: float  # in a cycle, for the whole GPU
    tensor_multiply_adds: float  # in a cycle, for one SM, in 16 bits
    core_multiply_adds: float  # the same without tensor cores, in float32


class CostCoefficients:
    """This has every section's values. `coefficients[Physical]` gives one section."""

    def __init__(self, stored: Mapping[str, Mapping[str, float]]) -> None:
        self.stored = stored
        self._sections: dict[type[Section], Any] = {}

    def __getitem__[S: Section](self, section: type[S]) -> S:
        if section not in self._sections:
            self._sections[section] = section(**self.stored[section.key])
        return self._sections[section]

    @functools.cached_property
    def physical(self) -> Physical:
        return self[Physical]

    def updated(self, key: str, **values: float) -> Self:
        return type(self)({**self.stored, key: {**self.stored[key], **values}})

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(json.loads(path.read_bytes()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.stored, indent=2) + "\n")
