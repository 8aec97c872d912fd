"""Names a function's arguments, and warns of those that make it trace again and again."""

import collections
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax

from pallas_conv._src.util.pytrees import is_array
from pallas_conv._src.util.snapshots import snapshot
from pallas_conv._src.util.warnings import warn

# So many different ones bring the warning. A few sizes of input are common, and meant.
_MAX_VALUES, _MAX_SHAPES = 5, 16


class _ArrayType(NamedTuple):
    shape: tuple[Any, ...]
    dtype: Any


def describe(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Hashable]:
    """All that a trace depends on, by names such as `config` and `state.step`."""
    described: dict[str, Hashable] = {}
    for name, argument in _named(fn, args, kwargs):
        leaves, tree = jax.tree.flatten_with_path(argument)
        described[name] = snapshot(tree)
        for path, leaf in leaves:
            described[name + jax.tree_util.keystr(path)] = (
                _ArrayType(leaf.shape, leaf.dtype) if is_array(leaf) else snapshot(leaf)
            )
    return described


def _named(fn: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    try:
        parameters = inspect.signature(fn).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    except ValueError:  # a builtin has none
        names = []
    yield "fn", fn
    for i, argument in enumerate(args):
        yield names[i] if i < len(names) else f"args[{i}]", argument
    yield from kwargs.items()


class Watch:
    """It sees the arguments of each new trace, and warns once."""

    def __init__(self) -> None:
        self._seen: dict[str, set[Hashable]] | None = collections.defaultdict(set)

    def see(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self._seen is None:
            return
        restless = []
        for name, value in describe(fn, args, kwargs).items():
            self._seen[name].add(value)
            limit = _MAX_SHAPES if isinstance(value, _ArrayType) else _MAX_VALUES
            if len(self._seen[name]) >= limit:
                restless.append(name)
        if restless:
            self._seen = None
            warn(
                f"accelerate({getattr(fn, '__name__', type(fn).__name__)}) keeps tracing and "
                f"compiling again, because of changes in {', '.join(restless[:5])}. Pass what "
                "changes as an array of one shape, and keep the other arguments the same"
            )
