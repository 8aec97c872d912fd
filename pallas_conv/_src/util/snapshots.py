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

_ATOMS = frozenset({type(None), bool, int, str, bytes, types.FunctionType})
_SETTINGS = (type(None), int, float, str, tuple, list, dict, enum.Enum)  # of a class or a module
# Their objects hold caches, locks and the like, so a hashable one counts as a value.
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "pallas_conv"}
# Their models keep records as they run, in private attributes and in Keras's `history`.
_MODEL_PACKAGES = {"flax", "keras"}
_KERAS_SETTINGS = {"_trainable", "_layers"}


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
    if isinstance(item, jax.Array | enum.Enum):
        return _Same(item), ()
    if isinstance(item, type | types.ModuleType):
        return _Same(item), _settings(item)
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
    if isinstance(item, dict | types.MappingProxyType):
        return None, [*item.items(), *_attributes(item)]
    if isinstance(item, list | set | bytearray | collections.deque):
        return None, [*item, *_attributes(item)]
    if dataclasses.is_dataclass(item):
        return None, _attributes(item)
    if "keras" in _packages(kind):
        return _Same(item), _attributes(item)
    if not _is_hashable(item):
        if isinstance(item, collections.abc.Buffer):
            return bytes(item), ()
        attributes = _attributes(item)
        return None if attributes else _Same(item), attributes
    return _Equal(item), () if _package(kind) in _OPAQUE_PACKAGES else _attributes(item)


def _attributes(item: Any) -> list[Any]:
    """Those in its dict and its slots, and its class for those that it shares."""
    kind = type(item)
    if kind in (dict, list, set, types.MappingProxyType):
        return []
    state = object.__getstate__(item)
    groups = state if isinstance(state, tuple) else (state,)
    attributes = [pair for group in filter(None, groups) for pair in group.items()]
    if _MODEL_PACKAGES.isdisjoint(_packages(kind)):
        return [*attributes, kind] if attributes or _settings(kind) else []
    kept = _KERAS_SETTINGS | set(getattr(kind, "__dataclass_fields__", ()))
    return [
        (name, value)
        for name, value in attributes
        if name in kept or not (name.startswith("_") or name == "history")
    ]


def _settings(holder: type | types.ModuleType) -> list[tuple[str, Any]]:
    """The public plain values in a user's module or class, which may serve as a config."""
    holders = holder.__mro__ if isinstance(holder, type) else [holder]
    return [
        (name, value)
        for each in holders
        if _package(each) not in _OPAQUE_PACKAGES and _package(each) not in _MODEL_PACKAGES
        for name, value in vars(each).items()
        if isinstance(value, _SETTINGS) and not name.startswith("_")
    ]


def _static_fields(tree: Any) -> list[Any]:
    fields: list[Any] = []
    tree.walk(lambda _, data: fields.append(data), bool, range(tree.num_leaves))
    return fields


def _package(holder: type | types.ModuleType) -> str:
    name = holder.__module__ if isinstance(holder, type) else holder.__name__
    return str(name).partition(".")[0]


def _packages(kind: type) -> set[str]:
    return set(map(_package, kind.__mro__))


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
