"""`python -m benchmarks`: checks and times convolution layers beside XLA."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks.common import table
from benchmarks.common.turns import Turns
from benchmarks.layers import chart, flags, measure, report
from benchmarks.layers.cases import Layer
from benchmarks.layers.results import Results
from benchmarks.layers.run import as_they_finish


def list_layers(layers: Sequence[Layer]) -> str:
    lines = [
        [layer.name, layer.family, layer.dtype]
        + [str(shape) for shape in (problem.x_shape, problem.w_shape, problem.y_shape)]
        for layer in layers
        for problem in [layer.problem]
    ]
    return table.markdown(["layer", "family", "dtype", "x", "w", "y"], lines, text_columns=6)


def run(layers: Sequence[Layer], args: argparse.Namespace) -> Results:
    device = "Pallas's interpreter" if args.interpret else jax.devices()[0].device_kind
    results = Results(device, jax.__version__, args.algorithm, [], args.layout, args.dtype)
    start, order = time.perf_counter(), [layer.name for layer in layers]
    with tempfile.TemporaryDirectory() as folder:
        turns = Turns(args.tuners, Path(folder))
        options = measure.Options(
            args.passes, args.algorithm, args.interpret, args.torch, turns, args.xla_seconds
        )
        for number, rows in enumerate(as_they_finish(layers, options, args.jobs), start=1):
            results.rows = sorted(results.rows + rows, key=lambda row: order.index(row.layer))
            results.save(args.out / "layers.json")  # a run that is cut short keeps what it has
            position = f"[{number}/{len(layers)}, {time.perf_counter() - start:.0f} s]"
            for row in rows:
                print(position, report.progress(row), file=sys.stderr, flush=True)
    return results


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared
    args, layers = flags.parse(argv)
    if args.list:
        print(list_layers(layers))
        return 0
    if not (args.redraw or args.interpret or jax.default_backend() == "gpu"):
        sys.exit(
            "JAX sees no GPU, so there is nothing to time. To check a small layer's values here:\n"
            "  python -m benchmarks --interpret --input 1,8,8,64"
        )

    args.out.mkdir(parents=True, exist_ok=True)
    results = Results.load(args.redraw) if args.redraw else run(layers, args)
    text = report.report(results)
    print(text)
    (args.out / "layers.md").write_text(text, encoding="utf-8")
    if any(row.speedup for row in results.rows):
        chart.draw(results, args.out / "layers.png")
    else:
        (args.out / "layers.png").unlink(missing_ok=True)  # it would show an earlier run
    print(f"The files are in {args.out}", file=sys.stderr)
    return 1 if any(row.failure for row in results.rows) else 0


if __name__ == "__main__":
    sys.exit(main())
