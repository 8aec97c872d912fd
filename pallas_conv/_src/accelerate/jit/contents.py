"""Reads the present contents of objects that JAX cannot take apart, such as a config or `self`."""

import collections
import dataclasses
import enum
import functools
import hashlib
import logging
import pathlib
import sys
import threading
import types
import weakref
from collections.abc import Buffer, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from pallas_conv._src.accelerate.jit.closures import Closures
from pallas_conv._src.util.pytrees import JAX_ARRAYS

type Named = tuple[str, object]  # an object, after a name such as `config.scale`
type Entry = tuple[str, Hashable]  # such a name, and a key for what is there

ATOMS = frozenset({type(None), bool, int, str, bytes, types.FunctionType})
_MAPPINGS = (dict, types.MappingProxyType)
_COLLECTIONS = (tuple, list, set, frozenset, collections.deque)
_HOLDERS = (*_MAPPINGS, *_COLLECTIONS, functools.partial, types.SimpleNamespace, weakref.ref)
# Nothing that changes in these classes' or packages' objects reaches a result.
_INERT_CLASSES = (type(threading.Lock()), type(threading.RLock()), logging.Filterer)
_INERT_PACKAGES = {"jax", "jaxlib", "pallas_conv", "typing", "logging", "_abc"}
# Nobody keeps settings in these packages' classes and modules.
_LIBRARIES = {*sys.stdlib_module_names, *_INERT_PACKAGES, "numpy", "ml_dtypes"}
_LIBRARIES |= {"flax", "equinox", "keras", "haiku", "optax"}


class RefusedError(TypeError):
    """An argument has changes that cannot be followed."""


class Same[T]:
    """A key that is equal only for the very same object."""

    def __init__(self, item: T) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.item is other.item


class _Bytes:
    """A key for what a buffer holds now.

    A program may use the very memory of a NumPy constant. So it serves an equal array only for as
    long as its own is unchanged.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._digest = buffer, _digest(buffer)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Bytes) or self._digest != other._digest:
            return False
        return self._buffer is other._buffer or _digest(self._buffer) == _digest(other._buffer)


class _Kind(enum.Enum):
    """How an object is read."""

    VALUE = enum.auto()  # it cannot change, so it stands for itself
    FLOAT = enum.auto()
    BUFFER = enum.auto()
    JAX_ARRAY = enum.auto()
    NNX = enum.auto()
    KERAS = enum.auto()
    HIDDEN = enum.auto()  # its state is not in Python attributes
    # These have parts.
    NAMESPACE = enum.auto()  # a class or a module
    LINEN = enum.auto()
    METHOD = enum.auto()
    PYTREE = enum.auto()
    OBJECT = enum.auto()


class Contents:
    """All that some objects hold. Equal `entries` mean that a function would trace alike on them.

    JAX arrays and NNX objects are listed apart, so that a copy can have traced ones in their
    places. That is impossible in a *fixed* place: a class, a module or a pytree's static field.
    As under `jax.jit`, a function counts as itself, unless it closes over an object that is copied.
    """

    def __init__(self, skips_caches: bool = False) -> None:
        self.entries: list[Entry] = []
        self.arrays: list[Named] = []
        self.nnx_objects: list[Named] = []
        self.keras_objects: list[Named] = []
        self.buffers: list[tuple[str, Buffer]] = []
        self.refusals: list[str] = []
        self.objects: list[object] = []  # those that have parts, in the order that they were met
        self.closures = Closures()
        self._read: list[object] = []
        self._seen: dict[tuple[int, bool], int] = {}  # by id, and whether the place is fixed
        self._to_copy: set[int] = set()  # with those being read, since a part may point back
        self._skips_caches = skips_caches

    def shared(self) -> dict[int, object]:
        """Returns, by id, the objects that a copy can share with the original."""
        return {id(item): item for item in self._read if id(item) not in self._to_copy}

    def skip(self, item: object) -> None:
        """Leaves an object unread, for a copy to have another in its place."""
        self._seen[id(item), False] = -1
        self._to_copy.add(id(item))

    def read_structure(self, name: str, tree: PyTreeDef) -> None:
        """Reads a `PyTreeDef`, whose own equality misses a change inside a static field."""
        fields: list[Any] = []
        tree.walk(lambda _, data: fields.append(data), bool, range(tree.num_leaves))
        # Most such lists are a dict's keys, and are new at each call, so only their contents count.
        names = tuple(tuple(field) for field in fields if _is_list_of_names(field))
        fields = [field for field in fields if not _is_list_of_names(field)]
        for field in fields:  # a model has thousands of atoms, and the tree compares their values
            if type(field) is tuple:
                fields += field
            elif type(field) not in ATOMS:
                self.read(f"{name}'s static fields", field, is_fixed=True)
        self.entries.append((name, (tree, names, tuple(map(type, fields)))))

    def read(self, name: str, item: Any, is_fixed: bool = False) -> bool:
        """Reads an object, and returns whether a copy must have another in its place."""
        cls: type = type(item)  # it is in each key: 1, 1.0 and True are equal, but trace apart
        if cls in ATOMS:
            self.entries.append((name, (cls, item)))
            return cls is types.FunctionType and not is_fixed and self._read_closure(name, item)
        self._read.append(item)
        kind = _kind(cls)
        key: Hashable = Same(item)
        match kind:
            case _Kind.VALUE:
                key = item if _is_hashable(item) else key
            case _Kind.FLOAT:
                key = repr(item)  # NaN differs from itself, and -0.0 equals 0.0
            case _Kind.BUFFER if isinstance(item, np.ndarray) and item.dtype.hasobject:
                return self.read(name, item.tolist(), is_fixed=True)
            case _Kind.BUFFER:
                key = _Bytes(item)
                self.buffers.append((name, item))
            case _Kind.JAX_ARRAY if is_fixed:
                pass  # it is a constant of the program
            case _Kind.NNX if is_fixed:
                self.refusals.append(
                    f"{name} is an NNX object in a class, a module or a static field, where its "
                    "variables cannot be traced. Pass it as an argument of its own"
                )
            case _Kind.NNX:
                self.entries.append((name, kind))
                self.nnx_objects.append((name, item))
                self._to_copy.add(id(item))
                return True
            case _Kind.KERAS:
                self.keras_objects.append((name, item))
            case _Kind.HIDDEN:
                self.refusals.append(
                    f"{name} is a {cls.__name__}, whose changes accelerate cannot follow. Pass "
                    "only what the function needs: arrays, a jax.random key, or plain settings"
                )
            case _:
                return self._read_once(name, item, kind, is_fixed)
        self.entries.append((name, (cls, key)))
        return False

    def _read_closure(self, name: str, function: object) -> bool:
        found = list(self.closures.find(function, self._to_copy)) if self._to_copy else []
        if found:  # the key tells which objects they are
            places = {id(item): i for i, item in enumerate(self._read)}
            self.entries += ((name, places.get(id(item))) for item in found)
        return bool(found)

    def _read_once(self, name: str, item: object, kind: _Kind, is_fixed: bool) -> bool:
        if (number := self._seen.get((id(item), is_fixed))) is not None:
            self.entries.append((name, number))
            return not is_fixed and id(item) in self._to_copy
        # Whether two equal tuples or methods are one object is an accident.
        if type(item) is not tuple and kind is not _Kind.METHOD:
            self._seen[id(item), is_fixed] = len(self.objects)
            self.objects.append(item)
        if not is_fixed:
            self._to_copy.add(id(item))
        if kind is _Kind.JAX_ARRAY:
            self.entries.append((name, kind))
            self.arrays.append((name, item))
            return True

        must_copy = False
        for suffix, part, is_part_fixed in self._parts(item, kind):
            must_copy |= self.read(name + suffix, part, is_fixed or is_part_fixed)
        if not is_fixed and not must_copy:
            self._to_copy.remove(id(item))
        # Unless it is copied, the function gets this very object, and may test its identity.
        is_same = kind is _Kind.NAMESPACE or (not must_copy and _has_identity(item))
        self.entries.append((name, Same(item if is_same else type(item))))
        return must_copy

    def _parts(self, item: Any, kind: _Kind) -> Iterator[tuple[str, object, bool]]:
        """Yields each part after the end of its name, and whether its place is fixed."""
        match kind:
            case _Kind.NAMESPACE:
                yield from ((f".{name}", value, True) for name, value in _settings(item))
            case _Kind.METHOD:
                yield ".__func__", getattr(item, "__func__", item.__name__), False
                yield ".__self__", item.__self__, False
            case _Kind.LINEN:  # its other attributes are Flax's records
                names = (field.name for field in dataclasses.fields(item) if field.name != "parent")
                yield from ((f".{name}", vars(item).get(name), False) for name in names)
                if item.scope is not None:
                    yield ".scope", (item.scope.variables(), item.scope.rngs), True
                yield "", type(item), True
            case _Kind.PYTREE:
                children, static = jax.tree_util.flatten_one_level_with_keys(item)
                yield from ((str(key), child, False) for key, child in children)
                if static is item:  # as with `register_static`
                    yield from self._attributes(item)
                else:
                    yield "'s static fields", static, True
            case _:
                yield from _elements(item)
                if type(item) not in (tuple, list, dict):
                    yield from self._attributes(item)

    def _attributes(self, item: object) -> Iterator[tuple[str, object, bool]]:
        state = object.__getstate__(item)
        for group in state if isinstance(state, tuple) else (state,):  # its dict, and its slots
            for name, value in (group or {}).items():
                if not self._skips_caches or not _is_cache(item, name):
                    yield f".{name}", value, False
        yield "", type(item), True


def changed_names(before: list[Entry], after: list[Entry]) -> list[str]:
    """Returns the names at which two lists of entries differ."""
    common = set(before) & set(after)
    return list(dict.fromkeys(entry[0] for entry in (*after, *before) if entry not in common))


@functools.lru_cache(1024)
def _kind(cls: type) -> _Kind:
    if issubclass(cls, float | complex | np.inexact):
        return _Kind.FLOAT
    if issubclass(cls, int | str | bytes | enum.Enum | np.generic | np.dtype | pathlib.PurePath):
        return _Kind.VALUE
    if issubclass(cls, JAX_ARRAYS):
        return _Kind.JAX_ARRAY
    if issubclass(cls, Buffer):
        return _Kind.BUFFER
    if issubclass(cls, type | types.ModuleType):
        return _Kind.NAMESPACE
    if issubclass(cls, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return _Kind.METHOD
    if any(_package(base) == "keras" for base in cls.__mro__):
        return _Kind.KERAS
    if issubclass(cls, nnx_types()):
        return _Kind.NNX
    if issubclass(cls, getattr(sys.modules.get("flax.linen"), "Module", ())):
        return _Kind.LINEN
    if issubclass(cls, _HOLDERS):
        return _Kind.OBJECT
    if jax.tree_util.is_tree_node(cls):
        return _Kind.PYTREE
    is_value = cls.__hash__ is not None and cls.__eq__ is not object.__eq__
    if _is_inert(cls) or (is_value and _package(cls) in sys.stdlib_module_names):
        return _Kind.VALUE
    if not _has_native_state(cls):
        return _Kind.OBJECT
    is_code = any("__call__" in vars(base) or "__get__" in vars(base) for base in cls.__mro__)
    return _Kind.VALUE if is_code else _Kind.HIDDEN


def is_keras(item: object) -> bool:
    cls: type = type(item)
    return _kind(cls) is _Kind.KERAS


def nnx_types() -> tuple[type, ...]:
    """Returns the base classes of NNX's objects, or none if NNX is not in use."""
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else (nnx.Pytree, nnx.Variable)


def _is_inert(cls: type) -> bool:
    # `jax.tree_util.Partial` keeps a `functools.partial` in a wrapper of its own.
    is_wrapper = cls.__module__ == "jax._src.tree_util"
    return issubclass(cls, _INERT_CLASSES) or (_package(cls) in _INERT_PACKAGES and not is_wrapper)


def _has_native_state(cls: type) -> bool:
    """Returns whether its objects are larger than their attributes explain, as C's are."""
    return any(
        base.__basicsize__ > base.__base__.__basicsize__ and "__slots__" not in vars(base)
        for base in cls.__mro__
        if base.__base__ is not None
    )


def _elements(item: object) -> Iterator[tuple[str, object, bool]]:
    if isinstance(item, _MAPPINGS):
        for key, value in item.items():
            if type(key) is not str:
                yield ".keys()", key, True
            yield f"[{key!r}]" if type(key) in ATOMS else "[...]", value, False
    elif isinstance(item, _COLLECTIONS):
        yield from ((f"[{i}]", element, False) for i, element in enumerate(item))
    elif isinstance(item, functools.partial):
        yield from (
            (f".{name}", getattr(item, name), False) for name in ("func", "args", "keywords")
        )
    elif isinstance(item, weakref.ref):
        yield "()", item(), True


def _settings(namespace: type | types.ModuleType) -> Iterator[tuple[str, object]]:
    """Yields the attributes of a user's class or module, but not the packages that it imports."""
    for holder in namespace.__mro__ if isinstance(namespace, type) else [namespace]:
        if (package := _package(holder)) in _LIBRARIES:
            continue
        for name, value in list(vars(holder).items()):
            is_import = _is_installed_module(value) and _package(value) != package
            if not name.startswith("__") and not is_import:
                yield name, value


def _is_list_of_names(field: object) -> bool:
    return type(field) is list and all(type(key) is str for key in field)


def _is_installed_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and "-packages" in str(vars(value).get("__file__"))


def _has_identity(item: object) -> bool:
    return type(item).__eq__ is object.__eq__ and not isinstance(item, functools.partial)


def _is_cache(item: object, name: str) -> bool:
    """Returns whether an attribute is declared as a cache, which reading an object may fill."""
    if name.startswith("_") and name.endswith("cache"):  # as in OmegaConf's configs
        return True
    return isinstance(getattr(type(item), name, None), functools.cached_property)


def _digest(buffer: Buffer) -> Hashable:
    array = np.asarray(buffer)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _package(holder: type | types.ModuleType) -> str:
    name = holder.__module__ if isinstance(holder, type) else holder.__name__
    return str(name).partition(".")[0]


def _is_hashable(item: object) -> bool:
    try:
        hash(item)
    except TypeError:
        return False
    return True
