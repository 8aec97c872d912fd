"""The file that holds every figure of the manual, and the machine that they were measured on."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

PATH = Path(__file__).with_name("measured.json")

type Entry = dict[str, Any]
"""What was measured on one model, layer or operation. If that failed, "failure" says why."""


@dataclasses.dataclass(frozen=True)
class Machine:
    card: str
    jax_version: str
    cores: int

    def __str__(self) -> str:
        return f"{self.card} with jax {self.jax_version} and {self.cores} cores"


@dataclasses.dataclass
class Stored:
    machine: Machine
    date: str  # on which the measuring began
    tuners: dict[str, int] = dataclasses.field(default_factory=dict)  # the most, by part
    parts: dict[str, dict[str, Entry]] = dataclasses.field(default_factory=dict)

    def entries(self, part: str) -> dict[str, Entry]:
        """Returns a part's entries by name."""
        return self.parts.get(part, {})

    def add(self, part: str, name: str, entry: Entry, tuners: int) -> None:
        self.parts.setdefault(part, {})[name] = entry
        self.tuners[part] = max(tuners, self.tuners.get(part, 1))

    def drop(self, part: str) -> None:
        self.parts.pop(part, None)
        self.tuners.pop(part, None)

    def save(self, path: Path) -> None:
        """Replaces the file at once, so a run that is ended leaves a whole one."""
        # JSON has no NaN or infinity.
        fields = json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=lambda _: None)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(fields, indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        return cls(**fields | {"machine": Machine(**fields["machine"])})
