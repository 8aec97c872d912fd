"""What `trace`, `lower` and `compile` return: JAX's own stages, with the function's arguments.

Inside, the program takes a flat list of arrays. Each class here stands for such a stage, and shows
the pytrees of the function instead, with `None` for what is not traced. A model's own arrays, if it
has any, are one more argument in front.
"""

from typing import Any

import jax

from pallas_conv._src.accelerate import retracing
from pallas_conv._src.accelerate.specialisation import Convention, Inputs, Outputs, Specialisation
from pallas_conv._src.util.pytrees import Rest
from pallas_conv._src.util.snapshots import snapshot


class Signature:
    """What a stage was traced for."""

    def __init__(
        self, fn: Any, inputs: Inputs, convention: Convention, specialisation: Specialisation
    ) -> None:
        self.fn, self.convention, self._specialisation = fn, convention, specialisation
        self._key, self._described = self._key_of(inputs), self._describe(inputs)

    def check(self, inputs: Inputs) -> None:
        """Compares the constants. JAX itself checks the leaves that are traced."""
        if self._key_of(inputs) == self._key:
            self._check_numbers(inputs)
            return
        old, new = self._described, self._describe(inputs)
        name = next((name for name in old | new if old.get(name) != new.get(name)), "an argument")
        raise TypeError(
            f"{name} is not what this program was compiled for. Only arrays, and numbers that the "
            "function can take as arrays, may change. Lower it again, or call the function itself"
        )

    def _check_numbers(self, inputs: Inputs) -> None:
        for i in self._specialisation.inexact(inputs) - self.convention.rest.others.keys():
            other = inputs.with_numbers({i: object()})
            old, new = (retracing.describe(*x.tree.unflatten(x.leaves)) for x in (inputs, other))
            name = next(name for name in old if old[name] != new[name])
            raise ValueError(
                f"{name} is {inputs.leaves[i]}, and this program's 32-bit arithmetic on it "
                "would not give Python's result. Lower it again, or call the function itself"
            )

    def _key_of(self, inputs: Inputs) -> Any:
        return snapshot((inputs.tree, self._constants(inputs)))

    def _describe(self, inputs: Inputs) -> dict[str, Any]:
        return retracing.describe(*inputs.tree.unflatten(self._constants(inputs)))

    def _constants(self, inputs: Inputs) -> list[Any]:
        others = self.convention.rest.others
        return [leaf if i in others else "traced" for i, leaf in enumerate(inputs.leaves)]


class _Stage:
    def __init__(self, flat: Any, signature: Signature) -> None:
        self._flat, self._signature = flat, signature

    def __getattr__(self, name: str) -> Any:
        return getattr(self._flat, name)

    @property
    def args_info(self) -> Any:
        convention, infos = self._signature.convention, list(self._flat.args_info[0])
        fn, args, kwargs = _with_none(convention.rest, infos[convention.keras_count :])
        model = infos[: convention.keras_count] + jax.tree.leaves(fn)
        return (model, *args) if model else args, kwargs

    @property
    def out_tree(self) -> Any:
        tree = self._flat.out_tree
        outputs: Outputs = tree.unflatten(range(tree.num_leaves))
        result = _with_none(outputs.result.rest, outputs.result.arrays)
        updates = jax.tree.leaves((outputs.nnx_updates, outputs.keras_updates))
        return jax.tree.structure((result, updates) if updates else result)


def _with_none(rest: Rest, arrays: Any) -> Any:
    return Rest(rest.tree, dict.fromkeys(rest.others)).join(arrays)


class Traced(_Stage, jax.stages.Traced):  # type: ignore[misc]
    def lower(self, **options: Any) -> "Lowered":
        return Lowered(self._flat.lower(**options), self._signature)


class Lowered(_Stage, jax.stages.Lowered):  # type: ignore[misc, override]
    def compile(self, *args: Any, **options: Any) -> "Compiled":
        return Compiled(self._flat.compile(*args, **options), self._signature)


class Compiled(_Stage, jax.stages.Compiled):  # type: ignore[misc, override]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """It takes all the function's arguments, and those that are constants must be the same."""
        signature, convention = self._signature, self._signature.convention
        inputs = Inputs.of(signature.fn, args, kwargs)
        signature.check(inputs)
        return self._flat(*convention.arrays(inputs)).finish(inputs, convention)
