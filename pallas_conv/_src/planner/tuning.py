"""Reads and writes tuning files: the user's cache, and the table in this package."""

import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pallas_conv._src.planner import entries, format_1
from pallas_conv._src.planner.entries import VERSION, Choice, Entry
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.spec.device import Architecture
from pallas_conv._src.util.warnings import warn

type Table = dict[str, tuple[Choice, ...]]  # by each entry's key

_WRITE_ERRORS = (OSError, RuntimeError, ValueError)  # a loop of links is a RuntimeError

_unsaved: Table = {}  # entries that last only for this process


def cache_path() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("PALLAS_CONV_CACHE_DIR") or Path(home, "pallas_conv")
    return Path(os.path.expanduser(folder), "tuning.json")  # noqa: PTH111, as Path's may raise


def shipped_path(architecture: Architecture) -> Path:
    return architecture.folder / "plans.json"


def cached(spec: Any) -> tuple[Choice, ...] | None:
    """Returns the choices of a spec's entry, which may be none, or None if it has no entry."""
    key = entries.key_of(spec)
    return _unsaved.get(key, _table(cache_path()).get(key))


def shipped(spec: Any) -> tuple[Choice, ...]:
    """Returns the shipped choices, which are for a model of card, whatever its memory."""
    model = dataclasses.replace(spec.device, name=" ".join(spec.device.name.split()[:2]))
    key = entries.key_of(dataclasses.replace(spec, device=model))
    return _table(shipped_path(spec.device.architecture)).get(key, ())


def remember(plans: Iterable[Plan]) -> None:
    """Adds plans to the cache or, if it cannot be written, to this process's memory."""
    _remember(entries.from_plans(plans), is_quick=False)


def remember_quick(found: Mapping[Any, Sequence[Choice]]) -> None:
    """Adds an entry for each of these specs, unless `autotune` has stored one meanwhile."""
    if found:
        _remember([entries.entry_of(*each) for each in found.items()], is_quick=True)


def remember_for_process(spec: Any, choices: tuple[Choice, ...]) -> None:
    _unsaved[entries.key_of(spec)] = choices


@functools.cache
def why_not_writable(path: Path) -> str | None:
    """Returns the reason that a file would keep nothing, which it finds by saving it once."""
    try:
        _add(path, [], is_quick=True)
    except _WRITE_ERRORS as error:
        return f"{path} cannot be written: {error}"
    return None


def save(path: Path, new: Sequence[Entry]) -> None:
    """Adds entries to a file. Every other entry stays, even a damaged one."""
    _add(path, new, is_quick=False)


def _remember(new: Sequence[Entry], is_quick: bool) -> None:
    try:
        _add(cache_path(), new, is_quick)
    except _WRITE_ERRORS as error:
        warn(f"cannot write {cache_path()}, so these results last only for this process: {error}")
        _unsaved.update(filter(None, map(entries.parse, new)))


def _add(path: Path, new: Sequence[Entry], is_quick: bool) -> None:
    import fcntl  # which Windows lacks, where nothing is tuned

    path = path.resolve()  # a link to the file stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # a writer that is killed lets go of it
        old = _read(path)
        if is_quick:
            new = _without(new, list(filter(_is_autotuned, old)))
        lines = ",\n".join(map(json.dumps, [*_without(old, new), *new]))
        _replace(path, f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n')
    finally:
        os.close(folder)
    _table.cache_clear()
    for entry in new:
        _unsaved.pop(_key(entry) or "", None)


def _without(these: Sequence[Any], those: Sequence[Any]) -> list[Any]:
    """Returns these entries, but for any that has the key of one of those."""
    keys = set(map(_key, those)) - {None}
    return [entry for entry in these if _key(entry) not in keys]


def _is_autotuned(entry: Any) -> bool:
    _, choices = entries.parse(entry) or (None, ())
    return not all(choice.is_quick for choice in choices)


def _key(entry: Any) -> str | None:
    parsed = entries.parse(entry)
    return parsed[0] if parsed else None


def _replace(path: Path, text: str) -> None:
    """Writes a file so that a reader sees the whole of the old text, or of the new."""
    draft = path.with_suffix(".tmp")
    draft.unlink(missing_ok=True)  # another user's, whose writer was killed
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        try:
            shutil.copymode(path, draft)
        except OSError as error:  # some shared file systems have no modes
            warn(f"cannot keep the mode of {path}: {error}")
    draft.replace(path)


@functools.cache
def _table(path: Path) -> Table:
    try:
        parsed = list(map(entries.parse, _read(path)))
    except (OSError, ValueError) as error:
        warn(f"ignoring {path}, which cannot be read: {error}. Delete it to tune again")
        return {}
    for number, entry in enumerate(parsed, start=1):
        if entry is None:
            warn(f"ignoring entry {number} of {path}, which is damaged")
    return dict(filter(None, parsed))


def _read(path: Path) -> list[Any]:
    """Returns a file's entries, in today's format."""
    try:
        content = json.loads(path.read_bytes(), parse_float=_number)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except RecursionError:
        content = None
    match content:
        case {"version": 1, "entries": [*found]}:
            return list(map(format_1.migrate, found))
        case {"version": version} if version not in (1, VERSION):
            raise ValueError(f"its format is version {version!r}, and this release's is {VERSION}")
        case {"version": _, "entries": [*found]}:
            return found
    raise ValueError("it is not a tuning file")


def _number(text: str) -> float:
    """Reads 12.0 as 12: some tools write it so, and it would make another key."""
    return int(value) if (value := float(text)).is_integer() else value
