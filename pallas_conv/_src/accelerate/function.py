"""The function that `accelerate` returns: its arguments, its cache and its model's state."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Self

import jax

from pallas_conv._src.accelerate import rewrite
from pallas_conv._src.api import arguments
from pallas_conv._src.util.pytrees import Split


def accelerate[**P, R](fn: Callable[P, R], *, interpret: bool = False) -> Callable[P, R]:
    """`fn`, with its convolutions and the elementwise work after them on pallas_conv's kernels.

    Like `jax.jit`, it traces and compiles `fn` once for each set of shapes and dtypes. Arguments
    that are not arrays, Python numbers included, reach `fn` as they are: a new value is a new
    trace. `explain(accelerate(fn), *args)` tells what runs each layer.

    Args:
      fn: a JAX function, a Flax NNX or Equinox model, or a method of one.
      interpret: run the kernels in Pallas's interpreter, which is slow but needs no GPU.

    Returns:
      A function with the arguments, results and derivatives of `fn`, equal to rounding.
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, as in accelerate(model.apply); got {type(fn).__name__}"
        )
    arguments.check_algorithm("auto", interpret)

    def accelerated(inputs: Split) -> Split:
        return Split.of(rewrite.call(functools.partial(_call, inputs), bool(interpret)))

    model: Any = fn
    if isinstance(fn, types.MethodType) and not jax.tree_util.all_leaves([fn.__self__]):
        model = jax.tree_util.Partial(fn.__func__, fn.__self__)
    return functools.update_wrapper(_Accelerated(jax.jit(accelerated), model), fn, updated=())


@jax.tree_util.register_pytree_node_class
class _Accelerated:
    """A model's arrays are read at each call, and are this pytree's leaves too."""

    def __init__(self, jitted: Callable[[Split], Split], fn: Callable[..., Any]) -> None:
        self._jitted, self._fn = jitted, fn
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        nodes, tree = jax.tree.flatten((self._fn, args, kwargs), is_leaf=_is_variable)
        places = [i for i, node in enumerate(nodes) if _is_variable(node)]
        last = {id(nodes[i]): i for i in places}
        aliases = frozenset((i, last[id(nodes[i])]) for i in places)  # one leaf, so it is quick
        result, updates = self._jitted(Split.of((nodes, tree, aliases))).join()
        for i, variable in updates.items():
            nodes[i].set_raw_value(variable.get_raw_value())
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """It can decorate a method, as a plain function can."""
        return self if instance is None else types.MethodType(self, instance)

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self._fn,), self._jitted

    @classmethod
    def tree_unflatten(cls, jitted: Any, children: tuple[Any]) -> Self:
        return cls(jitted, *children)


def _call(inputs: Split) -> tuple[Any, dict[int, Any]]:
    """The result, and the NNX variables that the call changed. Shared ones stay shared."""
    nodes, tree, aliases = inputs.join()
    for i, original in aliases:
        nodes[i] = nodes[original]
    before = {i: nodes[i].get_raw_value() for _, i in aliases}
    fn, args, kwargs = tree.unflatten(nodes)
    result = fn(*args, **kwargs)
    return result, {i: nodes[i] for i, old in before.items() if nodes[i].get_raw_value() is not old}


def _is_variable(node: Any) -> bool:
    """Flax NNX updates batch statistics and random keys in place."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)
