"""The manual's examples run, and it names every block."""

import importlib
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_conv
from pallas_conv import blocks
from pallas_conv._src.spec import device

ROOT = pathlib.Path(__file__).parents[2]


def examples(page):
    """Its Python, but for the signatures of the public functions."""
    found = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [code for code in found if code.partition("(")[0] not in pallas_conv.__all__]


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
def test_examples_run(page):
    source = "\n".join(code for code in examples(page) if "nnx" not in code or has_nnx())
    if device.current().hopper:
        source = source.replace("interpret = True", "interpret = False")
    names = {"__name__": __name__, "jax": jax, "jnp": jnp, "np": np, "pallas_conv": pallas_conv}
    exec(compile(source, f"the examples of {page.name}", "exec"), names)


def test_every_public_block_is_documented():
    page = (ROOT / "docs" / "blocks.md").read_text("utf-8")
    assert [name for name in blocks.__all__ if not re.search(rf"`{name}\b", page)] == []
