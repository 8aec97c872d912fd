"""Variables that a model changes in place: Flax NNX's, and Keras's."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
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


# It keeps an inner `jit` or `scan` from using a trace that has a variable's older value in it.
_keras_trace = jax.make_user_context()


@contextlib.contextmanager
def keras_values(
    variables: Sequence[Any] = (), values: Sequence[Any] = ()
) -> Iterator[KerasAccess]:
    """Inside, these variables have these values, and no assignment reaches any variable."""
    access, keras = KerasAccess(), sys.modules.get("keras")
    if keras is None:
        yield access
        return
    with contextlib.ExitStack() as stack:
        if variables:
            stack.enter_context(_keras_trace(object()))
        stack.enter_context(_scope_class(keras)(zip(variables, values, strict=True), access))
        yield access
    with jax.core.eval_context(), keras.StatelessScope():
        pass  # leaving it initialises the variables of any layer that was built just now


@functools.cache
def _scope_class(keras: Any) -> Any:
    own_value = keras.StatelessScope.get_current_value

    class Scope(keras.StatelessScope):  # type: ignore[misc]
        def __init__(self, pairs: Iterable[tuple[Any, Any]], access: KerasAccess) -> None:
            super().__init__(list(pairs), collect_losses=True, initialize_variables=False)
            self.access = access

        def get_current_value(self, variable: Any) -> Any:
            self.access.used[id(variable)] = variable
            value = own_value(self, variable)
            return variable._value if value is None else value

        def add_update(self, update: tuple[Any, Any]) -> None:
            variable, self.access.assigned[id(update[0])] = update
            self.access.used[id(variable)] = variable
            super().add_update(update)

    def get_current_value(scope: Any, variable: Any) -> Any:
        """A scope inside ours would read a variable that it lacks from the variable itself."""
        if (value := own_value(scope, variable)) is not None:
            return value
        while scope is not None and not isinstance(scope, Scope):
            scope = getattr(scope, "original_scope", None)
        return scope.get_current_value(variable) if scope else None

    keras.StatelessScope.get_current_value = get_current_value
    return Scope
