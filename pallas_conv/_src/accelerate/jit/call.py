"""Flattens a call's arguments into what may be traced, and a key for all the rest."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from pallas_conv._src.accelerate.jit import nnx
from pallas_conv._src.accelerate.jit.contents import Contents, nnx_types
from pallas_conv._src.util.pytrees import is_array

type Function = Callable[..., object]

_NUMBERS = (int, float, complex)  # a bool has only two values, so it stays a constant


class Call:
    """A function and its arguments. A leaf is known by its position in `leaves`.

    Attributes:
      leaves: those of the pytree `(fn, args, kwargs)`, then the arrays that other objects in it
        hold, then the values of its NNX objects.
      static: the positions of the leaves that are never traced.
      optional: the positions of those that are traced only if the function can take them so:
        Python numbers, and the arrays in other objects.
      contents: what the static leaves and the pytrees' static fields hold.
    """

    def __init__(self, fn: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.whole = fn, args, kwargs
        self.leaves, self.tree = flatten(self.whole)
        self.static: list[int] = []
        self.optional: list[int] = []
        self._classify(0)

        self.contents = Contents()
        self._read_pytree(self.contents, str, [("", self.tree)])
        for _, array in self.contents.arrays:
            if isinstance(array, jax.Array):
                self.optional.append(len(self.leaves))
            self.leaves.append(array)

        self._nnx_start = len(self.leaves)
        self.graph: nnx.Graph | None = None
        if self.contents.nnx_objects:
            self.graph = nnx.Graph([root for _, root in self.contents.nnx_objects])
            self.leaves += self.graph.leaves
            self._classify(self._nnx_start)
            self._read_nnx(self.contents, str, [("", self.graph)])

    def _classify(self, start: int) -> None:
        others = [i for i, x in enumerate(self.leaves[start:], start) if not is_array(x)]
        numbers = {i for i in others if is_traceable_number(self.leaves[i])}
        if numbers and start == 0:
            numbers = self._outside_models(numbers)
        self.optional += sorted(numbers)
        self.static += [i for i in others if i not in numbers]

    def _outside_models(self, numbers: set[int]) -> set[int]:
        """Drops the numbers in `fn` itself and in Equinox's modules, which are constants."""
        fn, args, kwargs = self.tree.children()
        end = fn.num_leaves
        numbers = {i for i in numbers if i >= end}
        if (equinox := sys.modules.get("equinox")) is None:
            return numbers
        arguments = (*self.whole[1], *(self.whole[2][name] for name in sorted(self.whole[2])))
        for argument, tree in zip(arguments, (*args.children(), *kwargs.children()), strict=True):
            start, end = end, end + tree.num_leaves
            if numbers.isdisjoint(range(start, end)):
                continue
            for node in flatten(argument, equinox.Module)[0]:
                count = 1
                if isinstance(node, equinox.Module):
                    count = flatten(node)[1].num_leaves
                    numbers.difference_update(range(start, start + count))
                start += count
        return numbers

    def _read_pytree(
        self, contents: Contents, name: Callable[[int], str], trees: Iterable[tuple[str, PyTreeDef]]
    ) -> None:
        for i in self.static:
            if i < self.tree.num_leaves:
                contents.read(name(i), self.leaves[i])
        for tree_name, tree in trees:
            contents.read_structure(tree_name, tree)

    def _read_nnx(
        self,
        contents: Contents,
        name: Callable[[int], str],
        graphs: Iterable[tuple[str, nnx.Graph]],
    ) -> None:
        for i in self.static:
            if i >= self._nnx_start:
                contents.read(name(i), self.leaves[i], is_fixed=True)
        for graph_name, graph in graphs:
            contents.entries.append((graph_name, graph.tree))
            for attribute, value in graph.static_attributes():
                contents.read(f"the attribute {attribute} in {graph_name}", value, is_fixed=True)

    def traced_positions(self, constants: frozenset[int]) -> list[int]:
        """Returns the positions of the leaves that are traced, if these optional ones are not."""
        untraced = constants.union(self.static)
        return [i for i in range(len(self.leaves)) if i not in untraced]

    def copy_with(self, values: Mapping[int, object]) -> tuple["Call", list[object]]:
        """Returns the call with these values in place of some leaves, and with new NNX objects.

        It also returns what the copy has in place of each of `contents.objects`.
        """
        leaves = [values.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        held = range(self.tree.num_leaves, self._nnx_start)
        originals, copies = [self.leaves[i] for i in held], [leaves[i] for i in held]
        if self.graph:
            originals += self.graph.roots
            copies += self.graph.copy(leaves[self._nnx_start :])
        memo: dict[int, object] = {}
        if any(map(operator.is_not, originals, copies)):
            memo = self.contents.shared() | dict(zip(map(id, originals), copies, strict=True))
            static = self.contents.closures.deepcopy((leaves[i] for i in self.static), memo)
            for i, leaf in zip(self.static, static, strict=True):
                leaves[i] = leaf

        call = Call(*self.tree.unflatten(leaves[: self.tree.num_leaves]))
        found = [item for _, item in (*call.contents.arrays, *call.contents.nnx_objects)]
        if list(map(id, found)) != list(map(id, copies)):
            described = self.describe()
            names = [name for name, _ in (*described.arrays, *described.nnx_objects)]
            raise TypeError(
                f"one of {', '.join(names)} is in an object that `copy.deepcopy` does not copy, so "
                "it cannot be traced. Pass it as an argument of its own"
            )
        return call, [memo.get(id(item), item) for item in self.contents.objects]

    # The rest is too slow for every call. It serves traces, errors and warnings.

    def describe(self, skips_caches: bool = False) -> Contents:
        """Reads the same objects again, under names such as `config.scale`."""
        contents = Contents(skips_caches)
        self._read_pytree(contents, self._pytree_names.__getitem__, self._argument_trees())
        if self.graph:
            self._read_nnx(contents, _nnx_name, self._named_graphs)
        return contents

    @functools.cached_property
    def names(self) -> list[str]:
        """The leaves' names, such as `state.step`."""
        held = [name for name, _ in self.describe().arrays]
        return [
            *self._pytree_names,
            *held,
            *map(_nnx_name, range(self._nnx_start, len(self.leaves))),
        ]

    @functools.cached_property
    def _pytree_names(self) -> list[str]:
        types = nnx_types()
        return [
            name + jax.tree_util.keystr(path)
            for name, argument in self._arguments()
            for path, _ in jax.tree.leaves_with_path(argument, lambda x: isinstance(x, types))
        ]

    def _argument_trees(self) -> Iterator[tuple[str, PyTreeDef]]:
        fn, args, kwargs = self.tree.children()
        names = (name for name, _ in self._arguments())
        return zip(names, (fn, *args.children(), *kwargs.children()), strict=True)

    @functools.cached_property
    def _named_graphs(self) -> list[tuple[str, nnx.Graph]]:
        contents = Contents()
        self._read_pytree(contents, self._pytree_names.__getitem__, ())
        return [(name, nnx.Graph([root])) for name, root in contents.nnx_objects]

    def _arguments(self) -> Iterator[tuple[str, object]]:
        """Yields the function and each argument with its name, in the order of the leaves."""
        fn, args, kwargs = self.whole
        try:
            parameters = inspect.signature(fn).parameters.values()
            names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        except ValueError:  # a builtin has none
            names = []
        yield "fn", fn
        for i, argument in enumerate(args):
            yield names[i] if i < len(names) else f"args[{i}]", argument
        yield from ((name, kwargs[name]) for name in sorted(kwargs))


def flatten(tree: object, *leaf_types: type) -> tuple[list[Any], PyTreeDef]:
    """Flattens a pytree. NNX's objects stay whole, since a pytree loses what they share."""
    types = (*leaf_types, *nnx_types())
    return jax.tree.flatten(tree, (lambda node: isinstance(node, types)) if types else None)


def is_traceable_number(leaf: object) -> bool:
    if type(leaf) is int:  # `jit` raises for one that its integers cannot hold
        limit = 2**63 if jax.config.jax_enable_x64 else 2**31  # type: ignore[attr-defined]
        return -limit <= leaf < limit
    return type(leaf) in _NUMBERS


def _nnx_name(position: int) -> str:
    return f"the NNX value at leaf {position}"
