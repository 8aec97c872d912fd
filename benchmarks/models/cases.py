"""What is timed: a function of each network, and random arguments for it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import networks

LEARNING_RATE = 0.01


@dataclasses.dataclass(frozen=True)
class Program:
    """`function(*arguments)` gives a dict: the "output", and any "gradient" and new "state"."""

    function: Callable[..., dict[str, Any]]
    arguments: tuple[Any, ...]  # of `jax.ShapeDtypeStruct`s
    trains: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """`build(shape, **options)` gives the program. The tiny one is for a CPU."""

    build: Callable[..., Program]
    shape: tuple[int, ...]
    tiny_shape: tuple[int, ...]
    tiny_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def program(self, tiny: bool) -> Program:
        return self.build(self.tiny_shape, **self.tiny_options) if tiny else self.build(self.shape)


def _inference(network: Any, shape: tuple[int, ...], **options: Any) -> Program:
    model, x = network(**options), jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    def infer(variables: Any, x: jax.Array) -> dict[str, Any]:
        return {"output": model.apply(variables, x, train=False)}

    return Program(infer, (_variables(model, x), x))


def _training(network: Any, shape: tuple[int, ...], **options: Any) -> Program:
    """A step of gradient descent on the cross-entropy, with batch statistics."""
    model, x = network(**options), jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    def step(variables: Any, x: jax.Array, labels: jax.Array) -> dict[str, Any]:
        def loss(params: Any) -> Any:
            logits, statistics = model.apply(
                variables | {"params": params}, x, train=True, mutable="batch_stats"
            )
            scores = jax.nn.log_softmax(logits.astype(jnp.float32))
            return -jnp.take_along_axis(scores, labels[:, None], 1).mean(), (logits, statistics)

        gradient, (logits, statistics) = jax.grad(loss, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, variables["params"], gradient)
        return {"output": logits, "gradient": gradient, "state": statistics | {"params": params}}

    labels = jax.ShapeDtypeStruct(shape[:1], jnp.int32)
    return Program(step, (_variables(model, x), x, labels), trains=True)


def _equinox(shape: tuple[int, ...], **options: Any) -> Program:
    model = eqx.filter_eval_shape(lambda: networks.equinox_cnn(jax.random.key(0), **options))
    arrays, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def infer(arrays: Any, x: jax.Array) -> dict[str, Any]:
        return {"output": jax.vmap(eqx.combine(arrays, rest))(x)}

    return Program(infer, (arrays, jax.ShapeDtypeStruct(shape, jnp.float32)))


def _variables(model: Any, x: jax.ShapeDtypeStruct) -> Any:
    return jax.eval_shape(lambda x: model.init(jax.random.key(0), x, train=False), x)


def _classifier(name: str, network: Any, **tiny_options: Any) -> dict[str, Case]:
    sizes = (128, 224, 224, 3), (4, 32, 32, 3)
    return {
        name: Case(functools.partial(_inference, network), *sizes, tiny_options),
        f"{name}_train": Case(functools.partial(_training, network), *sizes, tiny_options),
    }


CASES = {
    **_classifier("resnet50", networks.ResNet, depths=(1,)),
    **_classifier("convnext_t", networks.ConvNeXt, depths=(1, 1)),
    **_classifier("mobilenet_v2", networks.MobileNetV2, stages=((1, 16, 1, 1), (6, 16, 1, 1))),
    "vae_decoder": Case(
        functools.partial(_inference, networks.VaeDecoder),
        *((4, 64, 64, 4), (1, 4, 4, 4), {"widths": (64, 32)}),
    ),
    "mamba_block": Case(
        functools.partial(_inference, networks.MambaConv), (8, 2048, 1024), (2, 16, 16)
    ),
    "conformer_block": Case(
        functools.partial(_inference, networks.ConformerConv), (32, 1024, 512), (2, 40, 16)
    ),
    "hifi_gan": Case(
        functools.partial(_inference, networks.HifiGan),
        *((16, 256, 80), (1, 8, 16), {"width": 32, "upsampling": (2,), "taps": (3,)}),
    ),
    "equinox_cnn": Case(_equinox, (128, 3, 128, 128), (2, 3, 8, 8), {"widths": (8, 16)}),
}


def random_arguments(program: Program) -> Any:
    """Made on the host, which compiles nothing. They keep every layer's output near unit size."""
    rng = np.random.default_rng(0)

    def fill(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if leaf.dtype == jnp.int32:
            return rng.integers(networks.CLASSES, size=leaf.shape, dtype=np.int32)
        values = rng.standard_normal(leaf.shape, np.float32)
        match jax.tree_util.keystr(path[-1:], simple=True):
            case "kernel":
                values /= math.sqrt(leaf.size / leaf.shape[-1])
            case "weight":
                values /= math.sqrt(leaf.size / leaf.shape[0])
            case "scale" | "var":
                values = 1 + 0.1 * values
            case "bias" if program.trains and "BatchNorm" in jax.tree_util.keystr(path):
                values = 2 + 0.1 * values  # near 0, one rounding changes the gradient entirely
            case "bias" | "mean" | "layer_scale":
                values *= 0.1
        return values.astype(leaf.dtype)

    return jax.tree.map_with_path(fill, program.arguments)
