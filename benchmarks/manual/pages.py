"""Writes the figures into the manual. A page asks for one as `<!--name-->...<!--/-->`."""

import re
from pathlib import Path

from benchmarks.layers.results import Results
from benchmarks.manual import tables
from benchmarks.manual.phrases import PHRASES
from benchmarks.manual.stored import Stored
from benchmarks.manual.tables import TABLES

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "docs/performance.md")
CHART = "docs/layers.png"
_MARKED = re.compile(r"<!--(\w+)-->.*?<!--/-->", re.DOTALL)


def filled(page: str, stored: Stored) -> str:
    """Returns a page's text with each marked figure up to date."""

    def figure(marked: re.Match[str]) -> str:
        name = marked[1]
        text = f"\n\n{TABLES[name](stored)}\n\n" if name in TABLES else PHRASES[name](stored)
        return f"<!--{name}-->{text}<!--/-->"

    return _MARKED.sub(figure, page)


def write(stored: Stored) -> None:
    from benchmarks.layers import chart  # a machine that only measures needs no matplotlib

    for path in (ROOT / page for page in PAGES):
        path.write_text(filled(path.read_text("utf-8"), stored), "utf-8")
    if rows := tables.layer_rows(stored, "layers"):
        results = Results(stored.machine.card, stored.machine.jax_version, "auto", rows)
        chart.draw(results, ROOT / CHART)
