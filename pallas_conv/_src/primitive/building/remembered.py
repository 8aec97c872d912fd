"""Keeps modules for the life of the process, and in JAX's persistent cache if that is on."""

import contextlib
import hashlib
import sys
import zlib
from pathlib import Path
from typing import Any

import jax
import jaxlib

from pallas_conv._src.primitive.building.modules import Request
from pallas_conv._src.util import private

_CHECKSUM_BYTES = 32


def _code_digest() -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__} {sys.version}".encode())
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".json", ".toml") and path.is_file():
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


CODE_DIGEST = _code_digest()  # taken on import, since the files may be edited afterwards

_modules: dict[Request, bytes] = {}


def get(request: Request) -> bytes | None:
    if request not in _modules:
        with contextlib.suppress(Exception):  # any kind of file system may hold the cache
            if (module := _read(_key(request))) is not None:
                _modules[request] = module
    return _modules.get(request)


def put(request: Request, module: bytes) -> None:
    _modules[request] = module
    with contextlib.suppress(Exception):
        if cache := _persistent_cache():
            key, packed = _key(request), zlib.compress(module)
            cache.put(key, _checksum(key, packed) + packed)


def _read(key: str) -> bytes | None:
    if not (cache := _persistent_cache()) or (entry := cache.get(key)) is None:
        return None
    checksum, packed = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, packed):
        (cache.path / f"{key}-cache").unlink()  # JAX's cache never replaces an entry
        return None
    return zlib.decompress(packed)


def _key(request: Request) -> str:
    return "pallas_conv-" + hashlib.sha256(f"{CODE_DIGEST} {request!r}".encode()).hexdigest()


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


def _persistent_cache() -> Any:
    options = jax.config.values
    folder, size = options["jax_compilation_cache_dir"], options["jax_compilation_cache_max_size"]
    if folder and size != 0 and options["jax_enable_compilation_cache"]:
        return private.lru_cache.LRUCache(folder, max_size=size)
    return None
