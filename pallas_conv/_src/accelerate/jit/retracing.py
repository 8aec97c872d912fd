"""Warns of the arguments that make a function trace again and again."""

import collections

from pallas_conv._src.accelerate.jit.call import Call
from pallas_conv._src.accelerate.jit.tracing import Convention
from pallas_conv._src.util.pytrees import is_array
from pallas_conv._src.util.warnings import warn

# So many different ones bring the warning. A few sizes of input are common, and meant.
_MAX_VALUES, _MAX_SHAPES = 5, 16


class Watch:
    """It sees the arguments of each new trace, and warns once. It keeps only their hashes."""

    def __init__(self) -> None:
        self._values: dict[str, set[int]] = collections.defaultdict(set)
        self._shapes: dict[str, set[int]] = collections.defaultdict(set)
        self._has_warned = False

    def see(self, call: Call, convention: Convention) -> None:
        if self._has_warned:
            return
        keys = collections.defaultdict(list)
        for name, key in convention.describe(call):
            keys[name].append(key)
        for name, found in keys.items():
            self._values[name].add(hash(tuple(found)))
        for name, leaf in zip(call.names, call.leaves, strict=True):
            if is_array(leaf):
                self._shapes[name].add(hash((leaf.shape, leaf.dtype)))

        restless = [name for name, seen in self._values.items() if len(seen) >= _MAX_VALUES]
        restless += [name for name, seen in self._shapes.items() if len(seen) >= _MAX_SHAPES]
        if restless:
            self._has_warned = True
            fn = call.whole[0]
            warn(
                f"accelerate({getattr(fn, '__name__', type(fn).__name__)}) keeps tracing and "
                f"compiling again, because of changes in {', '.join(restless[:5])}. Pass what "
                "changes as an array of one shape, and keep the other arguments the same"
            )
