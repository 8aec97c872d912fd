"""The manual's examples print what it shows, its figures are the stored ones, and it is whole."""

import importlib
import itertools
import pathlib
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_conv
from benchmarks.manual import pages, stored
from benchmarks.manual.parts import PARTS
from pallas_conv import blocks
from pallas_conv._src.spec import device

ROOT = pathlib.Path(__file__).parents[2]


class Example(NamedTuple):
    code: str
    printed: str | None  # the block of text that comes next, with no heading between them


def examples(page):
    """Its Python, but for the signatures of the public functions."""
    pattern = r"^```(\w*)\n(.*?)^```|^#"  # a heading counts as a block of no language
    found = re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [
        Example(code, text if next_language == "text" else None)
        for (language, code), (next_language, text) in itertools.pairwise([*found, ("", "")])
        if language == "python" and code.partition("(")[0] not in pallas_conv.__all__
    ]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


def has_nnx():
    """NNX can lag behind the newest jax, so its page is not marked slow, and runs on the oldest."""
    try:
        importlib.import_module("flax.nnx")
    except ImportError:
        return False
    return True


@pytest.mark.parametrize(
    "page",
    [p if p.name == "arguments.md" else pytest.param(p, marks=pytest.mark.slow) for p in PAGES],
    ids=lambda page: page.name,
)
def test_examples_run_and_print_what_the_page_shows(page, capsys):
    names = {"__name__": __name__, "jax": jax, "jnp": jnp, "np": np, "pallas_conv": pallas_conv}
    for number, (code, shown) in enumerate(examples(page), start=1):
        if "nnx" in code and not has_nnx():
            continue
        if device.current().hopper:
            code = code.replace("interpret = True", "interpret = False")
        exec(compile(code, f"example {number} of {page.name}", "exec"), names)
        printed = capsys.readouterr().out
        if shown is not None:
            assert printed == shown


def test_a_block_of_text_belongs_to_the_example_before_it(tmp_path):
    page = tmp_path / "page.md"
    code, text = "```python\n# a comment\n```\n", "```text\nshown\n```\n"
    page.write_text(f"{code}\nIt prints:\n\n{text}{code}\n## A heading\n\n{text}")
    assert examples(page) == [("# a comment\n", "shown\n"), ("# a comment\n", None)]


@pytest.mark.parametrize("page", pages.PAGES)
def test_the_figures_are_those_of_the_stored_file(page):
    text = (ROOT / page).read_text("utf-8")
    is_current = text == pages.filled(text, stored.Stored.load(stored.PATH))
    assert is_current, "run `python -m benchmarks.manual write`"


def test_the_stored_file_has_no_entry_that_the_benchmarks_have_lost():
    for part, entries in stored.Stored.load(stored.PATH).parts.items():
        assert set(entries) <= set(PARTS[part].names)


def test_every_public_block_is_documented():
    page = (ROOT / "docs" / "blocks.md").read_text("utf-8")
    assert [name for name in blocks.__all__ if not re.search(rf"`{name}\b", page)] == []
