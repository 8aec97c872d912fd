"""The manual's examples run, and it names every block."""

import pathlib
import re

from pallas_conv import blocks
from pallas_conv._src import device

PAGE = (pathlib.Path(__file__).parents[1] / "docs" / "blocks.md").read_text(encoding="utf-8")


def test_examples_of_the_blocks_run():
    source = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
    assert "\nassert " in source, "the examples check their own results"
    if device.current().hopper:
        source = source.replace("interpret = True", "interpret = False")
    exec(compile(source, "the examples of blocks.md", "exec"), {})


def test_every_public_block_is_documented():
    assert [name for name in blocks.__all__ if not re.search(rf"`{name}\b", PAGE)] == []
