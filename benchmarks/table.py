"""Results as Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.results import Results, Row


def report(results: Results) -> str:
    """A table for each pass, then the means by family, then what failed."""
    names = list(dict.fromkeys(row.pass_name for row in results.rows))
    parts = [f"{results.device}, jax {results.jax_version}, algorithm `{results.algorithm}`."]
    for name in names:
        parts += [f"### {name}", _layers([row for row in results.rows if row.pass_name == name])]
    if any(row.speedup for row in results.rows):
        parts += ["### Geometric mean of the speed-ups", _means(results.rows, names)]
    failures = [
        f"- {row.layer}, {row.pass_name}: {row.failure.splitlines()[0]}"
        for row in results.rows
        if row.failure
    ]
    if failures:
        parts += ["### Failed, and left out of the means", "\n".join(failures)]
    return "\n\n".join(parts) + "\n"


def progress(row: Row) -> str:
    label = f"{row.layer} {row.pass_name}"
    if row.failure:
        return f"{label}: FAILED, {row.failure.splitlines()[0]}"
    if row.speedup is None:
        return f"{label}: {_ran(row)}, error {row.error:.1e}"
    return f"{label}: {_ran(row)} {row.our_us:.1f} µs, XLA {row.xla_us:.1f} µs, {row.speedup:.2f}×"


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table that also lines up in a terminal: text to the left, then numbers to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * (width - 1) + "-:"[i >= text_columns] for i, width in enumerate(widths)]

    def join(cells: Sequence[str]) -> str:
        padded = [
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(cells)
        ]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(join, [header, rule, *lines]))


def _layers(rows: Sequence[Row]) -> str:
    columns = [_columns(row) for row in rows]
    return markdown(list(columns[0]), [list(cells.values()) for cells in columns], text_columns=2)


def _columns(row: Row) -> dict[str, str]:
    temporary = row.temporary_bytes and row.temporary_bytes / 2**20
    return {
        "layer": row.layer,
        "ran": _ran(row),
        "ours µs": _number(row.our_us, ".1f"),
        "XLA µs": _number(row.xla_us, ".1f"),
        "speed-up": "FAILED" if row.failure else _number(row.speedup, ".2f"),
        "of limit": _number(row.our_us and row.limit_us / row.our_us, ".0%"),
        "error": _number(row.error, ".0e"),
        "compile s": _number(row.compile_seconds, ".1f"),
        "temp MiB": _number(temporary, ".3g"),
    }


def _means(rows: Sequence[Row], names: Sequence[str]) -> str:
    def mean(members: Sequence[Row], name: str) -> str:
        speedups = [row.speedup for row in members if row.pass_name == name and row.speedup]
        return _number(statistics.geometric_mean(speedups) if speedups else None, ".2f")

    families = {row.family: [other for other in rows if other.family == row.family] for row in rows}
    lines = [
        [family, str(len({row.layer for row in members})), *(mean(members, name) for name in names)]
        for family, members in (families | {"all": list(rows)}).items()
    ]
    return markdown(["family", "layers", *names], lines)


def _ran(row: Row) -> str:
    return "XLA" if row.algorithm == "xla" else row.algorithm or "-"


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
