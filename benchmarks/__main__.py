"""`python -m benchmarks`: checks and times convolution layers beside XLA."""

import argparse
import dataclasses
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path

import jax

from benchmarks import chart, flags, measure, table
from benchmarks.layers import Layer
from benchmarks.results import Results, Row
from benchmarks.turns import Turns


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
        options = measure.Options(args.passes, args.algorithm, args.interpret, args.torch, turns)
        for number, rows in enumerate(_as_they_finish(layers, options, args.jobs), start=1):
            results.rows = sorted(results.rows + rows, key=lambda row: order.index(row.layer))
            results.save(args.out / "layers.json")  # a run that is cut short keeps what it has
            position = f"[{number}/{len(layers)}, {time.perf_counter() - start:.0f} s]"
            for row in rows:
                print(position, table.progress(row), file=sys.stderr, flush=True)
    return results


def _as_they_finish(
    layers: Sequence[Layer], options: measure.Options, jobs: int
) -> Iterator[list[Row]]:
    if min(jobs, len(layers)) == 1:
        yield from (measure.measure(layer, options) for layer in layers)
        return
    threads = futures.ThreadPoolExecutor(jobs)
    try:
        started = [threads.submit(_in_a_process, layer, options) for layer in layers]
        yield from (future.result() for future in futures.as_completed(started))
    finally:
        threads.shutdown(cancel_futures=True)


def _in_a_process(layer: Layer, options: measure.Options) -> list[Row]:
    """A layer's own process gives its memory back, and keeps a crash from the other layers."""
    try:
        with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure.measure, layer, options).result()
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    if options.torch:  # which may be to blame
        rows = _in_a_process(layer, dataclasses.replace(options, torch=False))
        return [dataclasses.replace(row, torch_failure=failure) for row in rows]
    rows = measure.empty_rows(layer, options.passes)
    return [dataclasses.replace(row, failure=failure) for row in rows]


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
    report = table.report(results)
    print(report)
    (args.out / "layers.md").write_text(report, encoding="utf-8")
    if any(row.speedup for row in results.rows):
        chart.draw(results, args.out / "layers.png")
    else:
        (args.out / "layers.png").unlink(missing_ok=True)  # it would show an earlier run
    print(f"The files are in {args.out}", file=sys.stderr)
    return 1 if any(row.failure for row in results.rows) else 0


if __name__ == "__main__":
    sys.exit(main())
