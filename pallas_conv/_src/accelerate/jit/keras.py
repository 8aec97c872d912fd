"""Carries Keras's variables, losses and masks through a trace, wherever its layers are found."""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax

from pallas_conv._src.accelerate.jit.contents import Same

# Keras is no dependency, so its types have only names here.
type Layer = Any
type Variable = Any
type Scope = Any
type Method = Callable[..., object]

_MASKING = "keras.src.backend.common.masking"

# An inner `jit` or `scan` must not reuse a trace in which Keras ran, as nothing would be recorded.
# So traces run under a value of this context that is given up once Keras has run under it.
_trace_context = jax.make_user_context()
_thread = threading.local()
_record: contextvars.ContextVar["Record | None"] = contextvars.ContextVar("record", default=None)


@dataclasses.dataclass
class Record:
    """What a function did with Keras. Each dict is keyed by the id of a variable or a layer."""

    variables: dict[int, Variable] = dataclasses.field(default_factory=dict)  # read or assigned
    assigned: dict[int, jax.Array] = dataclasses.field(default_factory=dict)  # their new values
    outermost_layers: list[Layer] = dataclasses.field(default_factory=list)
    layers: dict[int, Layer] = dataclasses.field(default_factory=dict)  # with those inside them
    losses: dict[int, list[jax.Array]] = dataclasses.field(default_factory=dict)
    _earlier_losses: dict[int, list[jax.Array]] = dataclasses.field(default_factory=dict)

    def add_layer(self, layer: Layer) -> None:
        if id(layer) not in self.layers:
            self.outermost_layers.append(layer)
            for inner in layer._flatten_layers():
                self.layers[id(inner)] = inner
                self._earlier_losses.setdefault(id(inner), list(inner._losses))

    def restore_losses(self) -> None:
        """Undoes the one change that a layer's call makes even in a stateless scope."""
        for key, losses in self._earlier_losses.items():
            self.layers[key]._losses[:] = losses


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Changes:
    """The values that a function leaves in Keras's objects."""

    values: list[jax.Array]
    losses: list[list[jax.Array]]
    masks: dict[int, jax.Array]  # by the index of the result's array that has it
    variables: tuple[Same[Variable], ...] = dataclasses.field(
        metadata={"static": True}
    )  # one for each value
    layers: tuple[Same[Layer], ...] = dataclasses.field(
        metadata={"static": True}
    )  # one for each list
    called: tuple[Same[Layer], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, record: Record, results: Sequence[object]) -> "Changes":
        return cls(
            values=list(record.assigned.values()),
            losses=list(record.losses.values()),
            masks=masks_of(enumerate(results)) if record.layers else {},
            variables=tuple(Same(record.variables[key]) for key in record.assigned),
            layers=tuple(Same(record.layers[key]) for key in record.losses),
            called=tuple(map(Same, record.outermost_layers)),
        )

    def apply(self, results: Sequence[object]) -> None:
        set_masks(results, self.masks)
        for variable, value in zip(self.variables, self.values, strict=True):
            variable.item.assign(value)
        for layer in self.called:  # this clears its losses, unless another layer is calling it
            layer.item._get_call_context()
            layer.item._maybe_reset_call_context()
        for layer, losses in zip(self.layers, self.losses, strict=True):
            layer.item.add_loss(losses)


def masks_of(arrays: Iterable[tuple[int, object]]) -> dict[int, jax.Array]:
    """Returns, by each array's number, the masks that layers such as `Masking` have attached."""
    get = sys.modules[_MASKING].get_keras_mask
    return {i: mask for i, array in arrays if (mask := get(array)) is not None}


def set_masks(arrays: Sequence[object] | Mapping[int, object], masks: dict[int, jax.Array]) -> None:
    for i, mask in masks.items():
        sys.modules[_MASKING].set_keras_mask(arrays[i], mask)


@contextlib.contextmanager
def recording(variables: Sequence[Variable], values: Sequence[object]) -> Iterator[Record]:
    """Gives these variables these values, and keeps all changes from Keras's objects."""
    record = Record()
    keras: Any = sys.modules.get("keras")
    if not hasattr(keras, "StatelessScope") or keras.backend.backend() != "jax":
        yield record
        return
    scope = _scope_class(keras)(list(zip(variables, values, strict=True)), record)
    token = _record.set(record)
    try:
        with (
            _patch.applied(keras),
            _trace_context(vars(_thread).setdefault("key", object())),
            scope,
        ):
            yield record
            losses = {key: layer._get_own_losses() for key, layer in record.layers.items()}
            record.losses = {key: own for key, own in losses.items() if own}
    finally:
        _record.reset(token)
        record.restore_losses()
        if record.variables or record.layers:
            _thread.key = object()
        with jax.core.eval_context(), keras.StatelessScope():
            pass  # leaving it initialises the variables of any layer that was built just now


@functools.cache
def _scope_class(keras: ModuleType) -> type:
    class RecordingScope(keras.StatelessScope):  # type: ignore[name-defined]
        def __init__(self, pairs: list[tuple[Variable, jax.Array]], record: Record) -> None:
            super().__init__(pairs, collect_losses=True, initialize_variables=False)
            self.record = record

        def get_current_value(self, variable: Variable) -> jax.Array | None:
            self.record.variables[id(variable)] = variable
            return self.state_mapping.get(id(variable), variable._value)

        def add_update(self, update: tuple[Variable, jax.Array]) -> None:
            variable, value = update
            self.record.variables[id(variable)] = variable
            self.record.assigned[id(variable)] = value
            super().add_update(update)

    return RecordingScope


class _Patch:
    """Wraps two of Keras's methods while any thread is tracing. Other threads see no change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._traces = 0
        self._originals: tuple[Method, ...] = ()

    @contextlib.contextmanager
    def applied(self, keras: ModuleType) -> Iterator[None]:
        scope, layer = keras.StatelessScope, keras.Layer
        with self._lock:
            if not self._traces:
                self._originals = read, enter = scope.get_current_value, layer._get_call_context
                scope.get_current_value = _reading_outer_scope(read, _scope_class(keras))
                layer._get_call_context = _recording_layer(enter)
            self._traces += 1
        try:
            yield
        finally:
            with self._lock:
                self._traces -= 1
                if not self._traces:
                    scope.get_current_value, layer._get_call_context = self._originals


_patch = _Patch()


def _reading_outer_scope(
    original: Callable[..., jax.Array | None], our_scope: type[Scope]
) -> Method:
    """Makes a scope inside ours ask ours for a variable that it lacks, and not the variable."""

    def get_current_value(scope: Scope, variable: Variable) -> jax.Array | None:
        if (value := original(scope, variable)) is not None:
            return value
        while scope is not None and not isinstance(scope, our_scope):
            scope = getattr(scope, "original_scope", None)
        return None if scope is None else scope.get_current_value(variable)

    return get_current_value


def _recording_layer(original: Method) -> Method:
    """Records each layer that runs: `__call__` and `stateless_call` ask for its context first."""

    def _get_call_context(layer: Layer) -> object:
        if record := _record.get():
            record.add_layer(layer)
        return original(layer)

    return _get_call_context
