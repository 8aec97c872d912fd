"""Results as Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.common import table
from benchmarks.layers.results import Results, Row

_RIVALS = {"XLA": "xla_us", "PyTorch": "torch_us", "our bfloat16": "bfloat16_us"}
_FAILURES = {
    "failure": "Failed, and left out of the means",
    "xla_failure": "XLA could not run",
    "torch_failure": "PyTorch could not run",
}


def report(results: Results) -> str:
    """A table for each pass, then the means by family, then what failed."""
    rows = results.rows
    names = list(dict.fromkeys(row.pass_name for row in rows))
    setting = ", ".join(filter(None, (results.layout, results.dtype)))
    parts = [
        f"{results.device}, jax {results.jax_version}, algorithm `{results.algorithm}`, {setting}."
    ]
    for name in names:
        parts += [f"### {name}", _layers([row for row in rows if row.pass_name == name])]
    for rival, field in _RIVALS.items():
        if any(row.over(getattr(row, field)) for row in rows):
            parts += [
                f"### Geometric mean of the speed-ups over {rival}",
                _means(rows, names, field),
            ]
    for field, title in _FAILURES.items():
        lines = [
            f"- {row.layer}, {row.pass_name}: {failure.splitlines()[0]}"
            for row in rows
            if (failure := getattr(row, field))
        ]
        if lines:
            parts += [f"### {title}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def progress(row: Row) -> str:
    label = f"{row.layer} {row.pass_name}"
    if row.failure:
        return f"{label}: FAILED, {row.failure.splitlines()[0]}"
    if row.our_us is None:
        return f"{label}: {_ran(row)}, error {row.error:.1e}"
    parts = [f"{label}: {_ran(row)} {row.our_us:.1f} µs"]
    if row.xla_failure:
        parts.append("XLA cannot")
    for rival, field in _RIVALS.items():
        if time := getattr(row, field):
            parts.append(f"{rival} {time:.1f} µs, {row.over(time):.2f}×")
    return "; ".join(parts)


def _layers(rows: Sequence[Row]) -> str:
    _, *others = _RIVALS
    timed = [rival for rival in others if any(getattr(row, _RIVALS[rival]) for row in rows)]
    columns = [_columns(row, timed) for row in rows]
    return table.markdown(
        list(columns[0]), [list(cells.values()) for cells in columns], text_columns=2
    )


def _columns(row: Row, other_rivals: Sequence[str]) -> dict[str, str]:
    temporary = row.temporary_bytes and row.temporary_bytes / 2**20
    return {
        "layer": row.layer,
        "ran": _ran(row),
        "ours µs": _number(row.our_us, ".1f"),
        "XLA µs": "cannot" if row.xla_failure else _number(row.xla_us, ".1f"),
        "speed-up": "FAILED" if row.failure else _number(row.speedup, ".2f"),
        **{
            f"over {rival}": _number(row.over(getattr(row, _RIVALS[rival])), ".2f")
            for rival in other_rivals
        },
        "of limit": _number(row.our_us and row.limit_us / row.our_us, ".0%"),
        "error": _number(row.error, ".0e"),
        "compile s": _number(row.compile_seconds, ".1f"),
        "temp MiB": _number(temporary, ".3g"),
    }


def _means(rows: Sequence[Row], names: Sequence[str], field: str) -> str:
    def mean(members: Sequence[Row], name: str) -> str:
        ratios = (row.over(getattr(row, field)) for row in members if row.pass_name == name)
        speedups = list(filter(None, ratios))
        return _number(statistics.geometric_mean(speedups) if speedups else None, ".2f")

    families = {row.family: [other for other in rows if other.family == row.family] for row in rows}
    lines = [
        [family, str(len({row.layer for row in members})), *(mean(members, name) for name in names)]
        for family, members in (families | {"all": list(rows)}).items()
    ]
    return table.markdown(["family", "layers", *names], lines)


def _ran(row: Row) -> str:
    return "XLA" if row.algorithm == "xla" else row.algorithm or "-"


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
