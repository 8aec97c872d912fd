"""Keeps modules for the life of the process, and in JAX's persistent cache if that is on."""

import contextlib
import functools
import hashlib
import sys
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib

from pallas_conv._src.compile.modules import Request
from pallas_conv._src.jax_compat import private

_CHECKSUM_BYTES = 32
_LOOKUP_SECONDS = 4.0  # in which JAX lowers a large program, and loads it from the cache


def _code_digest() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__} {sys.version}".encode())
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".json", ".toml") and path.is_file():
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


CODE_DIGEST = _code_digest()  # taken on import, since the files may be edited afterwards

_modules: dict[Request, bytes] = {}
_program_hits = 0


def get(request: Request) -> bytes | None:
    if request not in _modules:
        with contextlib.suppress(Exception):  # any kind of file system may hold the cache
            if (module := _read(_key(request))) is not None:
                _modules[request] = module
    return _modules.get(request)


def put(request: Request, module: bytes) -> None:
    _modules[request] = module
    with contextlib.suppress(Exception):
        if _may_write() and (store := _persistent_cache()):
            key, packed = _key(request), zlib.compress(module)
            entry = _checksum(key, packed) + packed
            # JAX's other threshold, on time, is for whole programs: few layers would reach it.
            if len(entry) >= jax.config.values["jax_persistent_cache_min_entry_size_bytes"]:
                store.put(key, entry)


def unless_program_is_cached(work: Callable[[], None]) -> None:
    """Does `work` in a thread, if JAX does not soon find a program in its persistent cache.

    JAX announces a hit at once, but a miss only when it has compiled the program.
    """
    if not _folder():
        work()
        return

    def after_lookup(hits_before: int) -> None:
        if _program_hits == hits_before:
            work()

    _count_hits()
    timer = threading.Timer(_LOOKUP_SECONDS, after_lookup, [_program_hits])
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
        timer.start()


@functools.cache
def _count_hits() -> None:
    def count(event: str, **_: str | int) -> None:
        global _program_hits
        if event == "/jax/compilation_cache/cache_hits":
            _program_hits += 1

    jax.monitoring.register_event_listener(count)


def _may_write() -> bool:
    """Says whether this is process 0. As in JAX no other writes, since they would contend."""
    if private.distributed:
        return private.distributed.global_state.process_id == 0
    return jax.process_index() == 0


def _read(key: str) -> bytes | None:
    if not (store := _persistent_cache()) or (entry := store.get(key)) is None:
        return None
    checksum, packed = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, packed):
        if _may_write():
            (store.path / f"{key}-cache").unlink()  # JAX's cache never replaces an entry
        return None
    return zlib.decompress(packed)


def _key(request: Request) -> str:
    return "pallas_conv-" + hashlib.sha256(f"{CODE_DIGEST} {request!r}".encode()).hexdigest()


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


def _persistent_cache() -> Any:
    if not (private.lru_cache and (folder := _folder())):
        return None
    return _opened(folder, jax.config.values["jax_compilation_cache_max_size"])


@functools.lru_cache(maxsize=1)
def _opened(folder: str, max_size: int) -> Any:
    return private.lru_cache.LRUCache(folder, max_size=max_size)


def _folder() -> str | None:
    """Returns the folder of JAX's persistent cache, if that is on."""
    options = jax.config.values
    if options["jax_enable_compilation_cache"] and options["jax_compilation_cache_max_size"] != 0:
        return options["jax_compilation_cache_dir"]
    return None
