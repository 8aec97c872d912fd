"""Markdown tables."""

from collections.abc import Sequence


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table that also lines up in a terminal: text to the left, then numbers to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = [
        "-" * (width - 1) + ("-" if i < text_columns else ":") for i, width in enumerate(widths)
    ]

    def join(cells: Sequence[str]) -> str:
        padded = [
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(cells)
        ]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(join, [header, rule, *lines]))
