"""What the survey measured: a JSON file for each card, with a line for each case."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

H100, H200 = (Path(__file__).resolve().with_name(name) for name in ("h100.json", "h200.json"))
BANDWIDTHS = {H100: 1, H200: 4.3 / 3.05}  # that of a large copy, over an H100's


class Record(NamedTuple):
    case: str
    microseconds: dict[str, float]  # by each plan's name: its kernel's, then its decisions


def file_of(card: str) -> Path:
    return H200 if "H200" in card else H100


def load(path: Path) -> dict[str, dict[str, float]]:
    return json.loads(path.read_text()) if path.exists() else {}


def add(path: Path, records: Iterable[Record]) -> None:
    """Plans that were not timed again keep their times."""
    content = load(path)
    for case, times in records:
        content[case] = content.get(case, {}) | times
    lines = (f"{json.dumps(case)}: {json.dumps(content[case])}" for case in sorted(content))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
