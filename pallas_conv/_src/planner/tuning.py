"""The tuning file: for each device and convolution, the ways to run it, fastest first.

The user's cache and the table in this package have the same format, which docs/tuning.md states.
It is a promise: a change to what a key or an entry means needs a new `VERSION`.
"""

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pallas_conv._src.spec.device import Device
from pallas_conv._src.spec.epilogue import Epilogue
from pallas_conv._src.spec.problem import Problem

VERSION = 1
SHIPPED = Path(__file__).parent / "data" / "h100" / "plans.json"


class Choice(NamedTuple):
    algorithm: str
    config: dict[str, Any]  # by the names of its fields


type Table = dict[str, list[Choice]]  # by `_key`

_unsaved: Table = {}  # what this process has tuned, and could not write


def cache_path() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("PALLAS_CONV_CACHE_DIR") or Path(home, "pallas_conv")
    return Path(os.path.expanduser(folder), "tuning.json")  # noqa: PTH111, as Path's may raise


def lookup(
    problem: Problem, epilogue: Epilogue, device: Device
) -> Iterator[tuple[Path, list[Choice]]]:
    """What the cache holds, then what the shipped table holds, each with its file."""
    key, path = _key(_subject(problem, epilogue, device)), cache_path()
    yield path, _unsaved.get(key) or _table(path).get(key, [])
    # The shipped table is for a model, such as "NVIDIA H100", whatever its memory.
    model = dataclasses.replace(device, name=" ".join(device.name.split()[:2]))
    yield SHIPPED, _table(SHIPPED).get(_key(_subject(problem, epilogue, model)), [])


def remember(device: Device, plans: Iterable[Any]) -> None:
    """Adds plans to the cache or, if it cannot be written, to this process's memory."""
    plans, path = list(plans), cache_path()
    try:
        save(path, device, plans)
    except (OSError, ValueError) as error:
        warn(f"cannot write {path}, so these results last only for this process: {error}")
        _unsaved.update(map(_parse, _entries(device, plans)))


def save(path: Path, device: Device, plans: Iterable[Any]) -> None:
    """Adds `planner.Plan`s to a file. Those of one convolution, fastest first, are its entry."""
    import fcntl  # which Windows lacks, where nothing is tuned

    new = _entries(device, plans)
    replaced = set(map(_key, new))
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.resolve()  # a link to the file stays one
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # a writer that is killed lets go of it
        kept = [entry for entry in _read(path) if _key(entry) not in replaced]
        lines = ",\n".join(map(json.dumps, kept + new))
        draft = path.with_suffix(".tmp")
        with draft.open("w", encoding="utf-8") as file:
            file.write(f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n')
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)  # readers see the whole of the old file, or of the new
    finally:
        os.close(folder)
    _table.cache_clear()
    for key in replaced:
        _unsaved.pop(key, None)


def matches(choice: Choice, config: Any) -> bool:
    """Whether a choice names this config. A field that is newer than the file has its default."""
    fields = dataclasses.fields(config)
    return {field.name: field.default for field in fields} | choice.config == _fields(config)


def warn(message: str) -> None:
    warnings.warn(f"pallas_conv: {message}", RuntimeWarning, stacklevel=2)


@functools.cache
def _table(path: Path) -> Table:
    try:
        entries = _read(path)
    except (OSError, ValueError) as error:
        warn(f"ignoring {path}, which cannot be read: {error}. Delete it to tune again")
        return {}
    table = {}
    for number, entry in enumerate(entries, start=1):
        try:
            key, choices = _parse(entry)
            table[key] = choices
        except (KeyError, TypeError, ValueError):
            warn(f"ignoring entry {number} of {path}, which is damaged")
    return table


def _read(path: Path) -> list[dict[str, Any]]:
    try:
        content = json.loads(path.read_bytes(), parse_float=_number)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except RecursionError:
        content = None
    match content:
        case {"version": version} if version != VERSION:
            raise ValueError(f"its format is version {version!r}, and this release's is {VERSION}")
        case {"version": _, "entries": [*entries]} if all(isinstance(e, dict) for e in entries):
            return entries
    raise ValueError("it is not a tuning file")


def _number(text: str) -> float:
    """Some tools write 12 as 12.0, which would be another key."""
    return int(value) if (value := float(text)).is_integer() else value


def _parse(entry: dict[str, Any]) -> tuple[str, list[Choice]]:
    if missing := set(_SUBJECT) - entry.keys():
        raise KeyError(missing)
    return _key(entry), [Choice(str(c["algorithm"]), {**c["config"]}) for c in entry["choices"]]


def _entries(device: Device, plans: Iterable[Any]) -> list[dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for plan in plans:
        subject = _subject(plan.problem, plan.epilogue, device)
        entry = entries.setdefault(_key(subject), subject | {"choices": []})
        entry["choices"].append({"algorithm": plan.algorithm, "config": _fields(plan.config)})
    return list(entries.values())


def _fields(config: Any) -> dict[str, Any]:
    return vars(config) if config else {}


_SUBJECT = ("device", "cores", "problem", "epilogue")


def _subject(problem: Problem, epilogue: Epilogue, device: Device) -> dict[str, Any]:
    """What an entry is about. An epilogue's constants and wiring make no difference to its time."""
    program = {
        "operands": _plain(epilogue.operands),
        "steps": [step.operation for step in epilogue.steps],
        "saved": _plain(epilogue.saved_dtypes),
    }
    if epilogue.stats:
        program["totals"] = [step.operation for step in epilogue.stats.steps]
    return dict(zip(_SUBJECT, (device.name, device.cores, _plain(problem), program), strict=True))


def _key(entry: dict[str, Any]) -> str:
    return json.dumps([entry.get(name) for name in _SUBJECT], sort_keys=True)


def _plain(value: Any) -> Any:
    """As JSON. Fields at their defaults are left out, so that a new field changes no old key."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            f.name: _plain(v)
            for f, v in pairs
            if f.default is dataclasses.MISSING or v != f.default
        }
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return value.name if isinstance(value, np.dtype) else value
