"""`python -m benchmarks.accuracy`: each algorithm's RMS error against float64, beside XLA's."""

import argparse
import functools
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import pallas_conv
from benchmarks.common import table
from pallas_conv._src.spec import device
from pallas_conv._src.tools import reference

ALGORITHMS = ("xla", "implicit_gemm", "winograd")
# The inputs' dtype, the precision, and the result's dtype.
CASES = (
    ("bfloat16", "default", "bfloat16"),
    ("float16", "default", "float16"),
    ("float32", "default", "float32"),
    ("float32", "highest", "float32"),
    ("float8_e4m3fn", "default", "float32"),
)


def relative_rms(result: jax.Array, expected: np.ndarray) -> float:
    difference = np.asarray(result).astype(np.float64) - expected
    return float(np.sqrt(np.mean(difference**2) / np.mean(expected**2)))


def errors(case: Sequence[str], shape: Sequence[int]) -> list[str]:
    """Of a 3×3 layer on normal random values, or a dash for an algorithm that refuses the case."""
    dtype, precision, out_dtype = case
    rng = np.random.default_rng(0)
    shapes = (shape, (3, 3, shape[-1], shape[-1]))
    x, w = (rng.standard_normal(each).astype(jnp.dtype(dtype)) for each in shapes)
    expected = reference.conv(x, w, padding=[(1, 1)] * 2)
    conv = functools.partial(pallas_conv.conv, precision=precision, out_dtype=out_dtype)

    def error(algorithm: str) -> str:
        try:
            return f"{relative_rms(conv(x, w, algorithm=algorithm), expected):.1e}"
        except ValueError:
            return "-"

    return list(map(error, ALGORITHMS))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy")
    parser.add_argument("--channels", type=int, default=256)
    args = parser.parse_args(argv)
    if not device.current().hopper:
        sys.exit("JAX sees no Hopper GPU, and the interpreter does not round as one does.")
    shape = (2, 32, 32, args.channels)
    lines = [[*case, *errors(case, shape)] for case in CASES]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, input {shape}.\n")
    print(table.markdown(["inputs", "precision", "result", *ALGORITHMS], lines, text_columns=3))
    return 0


if __name__ == "__main__":
    sys.exit(main())
