"""The present contents of any object, as a key that changes when they do."""

import collections.abc
import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

_ATOMS = frozenset({type(None), bool, int, str, bytes, type, types.FunctionType})
# Their objects hold caches, locks and the like, so a hashable one counts as a value.
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "pallas_conv"}
_KERAS_SETTINGS = ("_trainable", "_layers")  # its other private attributes change as it runs


def snapshot(value: Any) -> tuple[Hashable, ...]:
    """Equal for two values only if a function would trace alike on both. It copies nothing.

    As under `jax.jit`, a function counts as itself, whatever it closes over.
    """
    tokens: list[Any] = []
    seen: dict[int, tuple[int, Any]] = {}  # it holds each object, so that no id is used twice
    waiting = [value]
    while waiting:
        item = waiting.pop()
        tokens.append(type(item))  # 1, 1.0 and True are equal, but do not trace alike
        if type(item) in _ATOMS:
            tokens.append(item)
        elif isinstance(item, float | complex | np.generic):
            tokens.append(repr(item))  # NaN differs from itself, and -0.0 equals 0.0
        elif isinstance(item, tuple):
            tokens.append(len(item))
            waiting += item
        elif id(item) in seen:
            tokens.append(seen[id(item)][0])
        else:
            seen[id(item)] = len(seen), item
            token, parts = _token_and_parts(item)
            parts = list(parts)
            tokens += token, len(parts)
            waiting += parts
    return tuple(tokens)


def _token_and_parts(item: Any) -> tuple[Hashable, Iterable[Any]]:
    kind = type(item)
    if isinstance(item, jax.Array | type | enum.Enum | types.ModuleType):
        return _Same(item), ()
    if isinstance(item, np.ndarray):
        if item.dtype.hasobject:
            return item.shape, item.flat
        return (item.shape, item.dtype, hashlib.sha256(item.tobytes()).digest()), ()
    if isinstance(item, jax.tree_util.PyTreeDef):
        return item, _static_fields(item)
    if isinstance(item, functools.partial):
        return None, (item.func, item.args, item.keywords)
    if isinstance(item, types.MethodType):
        return None, (item.__func__, item.__self__)
    if isinstance(item, dict):
        return None, item.items()
    if isinstance(item, list | set | bytearray | collections.deque):
        return None, item
    if dataclasses.is_dataclass(item):
        fields = {field.name for field in dataclasses.fields(item)}
        return None, _attributes(item, private=fields)
    if "keras" in map(_package, kind.__mro__):
        return _Same(item), _attributes(item, private=_KERAS_SETTINGS)
    if not _is_hashable(item):
        if isinstance(item, collections.abc.Buffer):
            return bytes(item), ()
        attributes = _attributes(item)
        return None if attributes else _Same(item), attributes
    return _Equal(item), () if _package(kind) in _OPAQUE_PACKAGES else _attributes(item)


def _attributes(item: Any, private: Iterable[str] | None = None) -> list[tuple[str, Any]]:
    """Those in its dict and its slots. Of the private ones, only any that are named."""
    state = object.__getstate__(item)
    groups = state if isinstance(state, tuple) else (state,)
    return [
        (name, value)
        for group in filter(None, groups)
        for name, value in group.items()
        if private is None or not name.startswith("_") or name in private
    ]


def _static_fields(tree: Any) -> list[Any]:
    fields: list[Any] = []
    tree.walk(lambda _, data: fields.append(data), bool, range(tree.num_leaves))
    return fields


def _package(kind: type) -> str:
    return (kind.__module__ or "").partition(".")[0]


def _is_hashable(item: Any) -> bool:
    try:
        hash(item)
    except TypeError:
        return False
    return True


class _Same:
    """Equal for the very same object."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.item is other.item


class _Equal:
    """Equal as the object itself says, which for one that holds arrays may be no plain answer."""

    def __init__(self, item: Any) -> None:
        self.item, self._hash = item, hash(item)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Equal) or self._hash != other._hash:
            return False
        return self.item is other.item or (self.item == other.item) is True
