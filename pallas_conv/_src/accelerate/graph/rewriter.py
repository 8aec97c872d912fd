"""Rewrites a graph by splicing small graphs into it."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Self

import jax

from pallas_conv._src.accelerate.graph import slices
from pallas_conv._src.accelerate.graph.graph import Copy, Graph
from pallas_conv._src.accelerate.graph.nodes import Node, Value

type Read = Callable[[Value], jax.Array]


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Another way to compute some values.

    `body` goes before the node `at`. From there on nodes read the new values, and earlier ones keep
    the old.
    """

    at: Node
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    body: Graph

    @classmethod
    def traced(
        cls,
        at: Node,
        inputs: Iterable[Value],
        compute: Callable[[Read], Sequence[jax.Array]],
        *,
        outputs: Sequence[Value] | None = None,
        context: AbstractContextManager[None] | None = None,
    ) -> Self:
        """Traces `compute`, which reads the inputs. The defaults are those of the node `at`."""
        arguments = list(dict.fromkeys(value for value in inputs if not value.is_literal))

        def body(*arrays: jax.Array) -> Sequence[jax.Array]:
            known = dict(zip(arguments, arrays, strict=True))

            def read(value: Value) -> jax.Array:
                return value.array if value.is_literal else known[value]

            with context or at.context():
                return compute(read)

        traced = Graph.trace(body, *(value.aval for value in arguments))
        return cls(at, arguments, at.outputs if outputs is None else outputs, traced)

    @classmethod
    def by_earlier(cls, node: Node, earlier: Value) -> Self:
        """Returns the replacement of a node by a value that equals its result."""
        return cls(node, [earlier], node.outputs, Graph.between([earlier], [earlier]))


def replace(graph: Graph, replacements: Iterable[Replacement]) -> Graph:
    """Returns the graph with these replacements, and without the nodes that they leave dead.

    If one reads a value that the graph computes only later, that work moves up.
    """
    before = collections.defaultdict[Node, list[Replacement]](list)
    for replacement in replacements:
        before[replacement.at].append(replacement)
    if not before:
        return graph

    copy = Copy(graph.arguments)
    arguments = copy.of(graph.arguments)
    for node in graph.nodes:
        for replacement in before.get(node, ()):
            _splice(replacement, copy)
        is_computed = not copy.values.keys().isdisjoint(node.outputs)  # anew, or moved up
        has_new_effects = not node.outputs and node in before  # which are all that it had
        if not is_computed and not has_new_effects:
            copy.add(node)
    return Graph.linked(arguments, copy.nodes, copy.of(graph.outputs))


def _splice(replacement: Replacement, copy: Copy) -> None:
    for node in slices.missing(replacement.inputs, copy.values):
        copy.add(node)
    body = replacement.body
    copy.values.update(zip(body.arguments, copy.of(replacement.inputs), strict=True))
    for node in body.nodes:
        copy.add(node)
    copy.values.update(zip(replacement.outputs, copy.of(body.outputs), strict=True))
