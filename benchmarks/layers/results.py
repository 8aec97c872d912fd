"""What a run measured, and its JSON file."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, Self


@dataclasses.dataclass
class Row:
    """One pass of one layer. A field stays `None` if the run did not get that far."""

    layer: str
    family: str
    pass_name: str
    limit_us: float
    algorithm: str | None = None
    reason: str | None = None
    our_us: float | None = None
    xla_us: float | None = None
    torch_us: float | None = None
    bfloat16_us: float | None = None  # ours, on the same layer in bfloat16
    error: float | None = None
    xla_error: float | None = None
    torch_error: float | None = None
    compile_seconds: float | None = None
    first_call_seconds: float | None = None
    temporary_bytes: int | None = None
    failure: str | None = None
    xla_failure: str | None = None  # a rival's failure is not the row's
    torch_failure: str | None = None

    @property
    def speedup(self) -> float | None:
        return self.over(self.xla_us)

    def over(self, microseconds: float | None) -> float | None:
        """Another's time over ours. A wrong result has none."""
        if self.failure or not self.our_us or not microseconds:
            return None
        return microseconds / self.our_us


@dataclasses.dataclass
class Results:
    device: str
    jax_version: str
    algorithm: str
    rows: list[Row]
    layout: str = "channels-last"
    dtype: str | None = None  # where it is not each layer's own

    def save(self, path: Path) -> None:
        fields = dataclasses.asdict(self, dict_factory=_without_nan)
        path.write_text(json.dumps(fields, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        return cls(**fields | {"rows": [Row(**row) for row in fields["rows"]]})


def _without_nan(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN or infinity. The row's `failure` still tells of it."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields
    }
