"""Variables that a model changes in place: Flax NNX's, and Keras's."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax


def nnx_variables(tree: Any) -> list[Any]:
    """In the order of the pytree's leaves. One that is shared comes up each time."""
    if "flax.nnx" not in sys.modules:
        return []
    return list(filter(_is_nnx_variable, jax.tree.leaves(tree, is_leaf=_is_nnx_variable)))


def nnx_sharing(variables: Sequence[Any]) -> tuple[int, ...]:
    """For each variable, the place of one that stands for all that are the same."""
    places = {id(variable): i for i, variable in enumerate(variables)}
    return tuple(places[id(variable)] for variable in variables)


def with_nnx_sharing(tree: Any, sharing: Sequence[int]) -> Any:
    """A pytree's copy has a new variable in each place. This makes shared ones shared again."""
    if not sharing:
        return tree
    variables = nnx_variables(tree)
    shared = (variables[i] for i in sharing)
    return jax.tree.map(
        lambda node: next(shared) if _is_nnx_variable(node) else node,
        tree,
        is_leaf=_is_nnx_variable,
    )


def _is_nnx_variable(node: Any) -> bool:
    return isinstance(node, sys.modules["flax.nnx"].Variable)


class KerasAccess:
    """What a function did with Keras's variables, wherever it found them."""

    def __init__(self) -> None:
        self.used: dict[int, Any] = {}  # by id, like the next
        self.assigned: dict[int, Any] = {}


@contextlib.contextmanager
def keras_values(
    variables: Sequence[Any] = (), values: Sequence[Any] = ()
) -> Iterator[KerasAccess]:
    """Inside, these variables have these values, and no assignment reaches any variable."""
    access, keras = KerasAccess(), sys.modules.get("keras")
    if keras is None:
        yield access
        return

    class Scope(keras.StatelessScope):  # type: ignore[name-defined]
        def get_current_value(self, variable: Any) -> Any:
            access.used[id(variable)] = variable
            return super().get_current_value(variable)

        def add_update(self, update: tuple[Any, Any]) -> None:
            variable, access.assigned[id(update[0])] = update
            access.used[id(variable)] = variable
            super().add_update(update)

    pairs = list(zip(variables, values, strict=True))
    with Scope(pairs, collect_losses=True, initialize_variables=False):
        yield access
    with jax.core.eval_context(), keras.StatelessScope():
        pass  # leaving it initialises the variables of any layer that was built just now
