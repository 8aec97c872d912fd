"""Reads and runs the equations of a jaxpr."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend import core


def bind(eqn: Any, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    """Runs an equation, with some of its parameters changed."""
    results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def primitive_names(*jaxprs: Any) -> Iterator[str]:
    """Of every equation in these jaxprs, and in all that they call."""
    for jaxpr in jaxprs:
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            yield from primitive_names(*core.jaxprs_in_params(eqn.params))


def replaced(args: Sequence[Any], indices: Iterable[int], new: Sequence[Any]) -> list[Any]:
    """The arguments, with `new` ones at these indices."""
    return list((dict(enumerate(args)) | dict(zip(indices, new, strict=True))).values())
