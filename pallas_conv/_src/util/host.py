"""How many cores and how much memory this process may use.

A container's limits are those of its control groups, which the usual counts do not show.
"""

import os
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_V2 = ""  # in place of a controller's name: version 2 has one hierarchy for them all


def cores() -> int:
    """Returns how many cores can be kept busy, which is at least one."""
    shares = [_words(group / "cpu.max") for group in _groups(_V2)]
    for group in _groups("cpu"):
        shares.append(_words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"))
    # A group with no limit has a quota of "max" or -1.
    limits = [int(s[0]) // int(s[1]) for s in shares if len(s) == 2 and s[0].isdigit()]
    return max(1, min([len(os.sched_getaffinity(0)), *limits]))


def free_bytes() -> int | None:
    """Returns how much more memory can be taken, unless nothing says."""
    rooms = [
        _room(group, "memory.max", "memory.current", "inactive_file") for group in _groups(_V2)
    ]
    for group in _groups("memory"):
        files = "memory.limit_in_bytes", "memory.usage_in_bytes"
        rooms.append(_room(group, *files, "total_inactive_file"))
    if (kibibytes := _field(_PROC / "meminfo", "MemAvailable:")) is not None:
        rooms.append(1024 * kibibytes)
    return min((room for room in rooms if room is not None), default=None)


def as_many_as_fit(count: int, bytes_each: int) -> int:
    """Returns the count, or a lower one if the free memory is known to hold no more."""
    free = free_bytes()
    return count if free is None else min(count, free // bytes_each)


def _room(group: Path, limit_file: str, usage_file: str, reclaimable_field: str) -> int | None:
    """Returns the bytes left under a group's limit. Cached files give way, so they are free."""
    limit, usage = ("".join(_words(group / name)) for name in (limit_file, usage_file))
    if not limit.isdigit():
        return None
    reclaimable = _field(group / "memory.stat", reclaimable_field) or 0
    return max(0, int(limit) - int(usage or 0) + reclaimable)


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and of all above it, whose limits hold too.

    A container may have its own group mounted as the root, and then lacks the deeper folders.
    """
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controller / group for group in (own, *own.parents))


def _field(path: Path, name: str) -> int | None:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else None


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except OSError:  # no such controller, version or operating system
        return ""
