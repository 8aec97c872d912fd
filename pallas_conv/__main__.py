"""`python -m pallas_conv`: runs a real layer on each kernel, checks it, and times it on Hopper."""

import dataclasses
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np

import pallas_conv
from pallas_conv._src.spec import device
from pallas_conv._src.tools import accuracy, reference, timing

DTYPE = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Layer:
    """`silu(conv(x, w) + bias + residual)` on square images, keeping their shape."""

    title: str
    algorithm: str
    batch: int
    size: int
    channels: int
    taps: int
    groups: int = 1

    @property
    def padding(self) -> list[tuple[int, int]]:
        return [(self.taps // 2, self.taps // 2)] * 2

    def cut_down(self) -> "Layer":
        """A piece of it that the interpreter runs in a few seconds."""
        channels = min(self.channels, 128)
        size, groups = min(self.size, 14), min(self.groups, channels)
        return dataclasses.replace(self, batch=1, size=size, channels=channels, groups=groups)


LAYERS = (
    Layer("ResNet-50's 3x3", "implicit_gemm", batch=128, size=28, channels=128, taps=3),
    Layer("A VAE decoder's 3x3", "winograd", batch=4, size=128, channels=512, taps=3),
    Layer(
        "ConvNeXt's depthwise 7x7", "direct", batch=128, size=14, channels=384, taps=7, groups=384
    ),
)


def random_operands(layer: Layer) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    images = (layer.batch, layer.size, layer.size, layer.channels)
    filters = (layer.taps, layer.taps, layer.channels // layer.groups, layer.channels)
    shapes = (images, filters, (layer.channels,), images)
    x, w, bias, residual = (rng.standard_normal(shape, np.float32) for shape in shapes)
    w /= math.sqrt(math.prod(filters[:-1]))
    return [array.astype(DTYPE) for array in (x, w, bias, residual)]


def error_of(y: jax.Array, layer: Layer, operands: list[np.ndarray]) -> float:
    """Against NumPy in float64, which is slow, so on the first and the last image only."""
    x, w, bias, residual = operands
    images = sorted({0, len(x) - 1})
    total = reference.conv(x[images], w, padding=layer.padding, groups=layer.groups)
    total += bias.astype(np.float64) + residual[images].astype(np.float64)
    return float(accuracy.worst_error(np.asarray(y)[images], total / (1 + np.exp(-total))))


def run(layer: Layer, on_hopper: bool) -> bool:
    """Prints the plan, the error and the time. Returns whether the result is right."""

    def ours(x: jax.Array, w: jax.Array, bias: jax.Array, residual: jax.Array) -> jax.Array:
        return pallas_conv.conv(
            x,
            w,
            bias,
            groups=layer.groups,
            residual=residual,
            activation="silu",
            algorithm=layer.algorithm,
            interpret=not on_hopper,
        )

    def xla(x: jax.Array, w: jax.Array, bias: jax.Array, residual: jax.Array) -> jax.Array:
        y = jax.lax.conv_general_dilated(
            x,
            w,
            window_strides=(1, 1),
            padding="SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=layer.groups,
        )
        return jax.nn.silu(y + bias + residual)

    operands = random_operands(layer)
    args = jax.device_put(operands, None if on_hopper else jax.devices("cpu")[0])
    print(f"\n{layer.title} with bias, residual and SiLU, on {args[0].dtype}{list(args[0].shape)}")
    (plan,) = pallas_conv.explain(ours, *args)
    print(f"  plan   {plan.algorithm}: {plan.reason}", flush=True)

    compiled = jax.jit(ours).lower(*args).compile()
    error, allowed = error_of(compiled(*args), layer, operands), accuracy.tolerance(DTYPE)
    right = error <= allowed
    verdict = "ok" if right else f"WRONG, at most {allowed:.1e} is allowed"
    print(f"  error  {error:.1e} against NumPy in float64: {verdict}", flush=True)

    if on_hopper:
        time, xla_time = timing.kernel_microseconds([compiled, xla], *args)
        print(f"  time   {time:.1f} us, XLA {xla_time:.1f} us: {xla_time / time:.2f}x its speed")
    return right


def main() -> int:
    on_hopper = device.current().hopper
    print(f"pallas_conv on {jax.devices()[0].device_kind}, with jax {jax.__version__}")
    if not on_hopper:
        print("No Hopper GPU: Pallas's interpreter runs a piece of each layer, untimed.")
    verdicts = [run(layer if on_hopper else layer.cut_down(), on_hopper) for layer in LAYERS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
