"""What `trace`, `lower` and `compile` return: JAX's own stages, with the function's arguments.

Inside, the program takes a flat list of arrays. Each class here stands for such a stage, and shows
the pytrees of the function instead, with `None` for what is not traced. The arrays of models and of
other objects, if there are any, are one more argument in front.
"""

from typing import Any

import jax

from pallas_conv._src.accelerate.jit.call import Call
from pallas_conv._src.accelerate.jit.contents import changed_names
from pallas_conv._src.accelerate.jit.outputs import Outputs
from pallas_conv._src.accelerate.jit.tracing import Convention
from pallas_conv._src.util.pytrees import Rest

type Arguments = tuple[tuple[object, ...], dict[str, object]]


class Signature:
    """What a stage was traced for. It holds none of the arguments' arrays."""

    def __init__(self, call: Call, convention: Convention) -> None:
        self.fn, self.convention = call.whole[0], convention
        self._key, self._described = convention.key(call), convention.describe(call)
        untraced = (*call.static, *convention.constants)
        self._arguments = Rest(call.tree, {i: None for i in untraced if i < call.tree.num_leaves})

    def check(self, call: Call) -> None:
        """Compares the constants. JAX itself checks the leaves that are traced."""
        if not self.convention.constants.issubset(call.optional):
            names = changed_names(self._described, call.describe().entries)
        elif self.convention.key(call) != self._key:
            names = changed_names(self._described, self.convention.describe(call))
        else:
            return
        raise TypeError(
            f"{names[0] if names else 'an argument'} is not what this program was compiled for. "
            "Only what is traced may change. Lower it again, or call the function itself"
        )

    def arguments(self, inputs: list[object]) -> Arguments:
        """Returns `(args, kwargs)`, with these in place of the program's inputs."""
        keras_count = len(self.convention.keras_variables)
        leaves = iter(inputs[keras_count:])
        fn, args, kwargs = self._arguments.join(leaves)
        model = [*inputs[:keras_count], *jax.tree.leaves(fn), *leaves]
        return (model, *args) if model else args, kwargs


class _Stage:
    def __init__(self, flat: Any, signature: Signature) -> None:
        self._flat, self._signature = flat, signature

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flat, name)

    @property
    def args_info(self) -> Arguments:
        return self._signature.arguments(list(self._flat.args_info[0]))

    @property
    def out_tree(self) -> jax.tree_util.PyTreeDef:
        tree = self._flat.out_tree
        outputs: Outputs = tree.unflatten(range(tree.num_leaves))
        rest = outputs.template.rest
        result = Rest(rest.tree, dict.fromkeys(rest.others)).join(outputs.arrays)
        others = list(range(len(outputs.arrays), tree.num_leaves))
        return jax.tree.structure((result, others) if others else result)


class Traced(_Stage, jax.stages.Traced):  # type: ignore[misc]
    def lower(self, **options: object) -> "Lowered":
        return Lowered(self._flat.lower(**options), self._signature)


class Lowered(_Stage, jax.stages.Lowered):  # type: ignore[misc, override]
    def compile(self, *args: object, **options: object) -> "Compiled":
        return Compiled(self._flat.compile(*args, **options), self._signature)


class Compiled(_Stage, jax.stages.Compiled):  # type: ignore[misc, override]
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Runs the program on all the function's arguments, whose constants must be the same."""
        call = Call(self._signature.fn, args, kwargs)
        self._signature.check(call)
        return self._flat(*self._signature.convention.inputs(call)).finish(call)
