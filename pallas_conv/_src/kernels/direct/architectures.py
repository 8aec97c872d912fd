"""Gives the direct kernels the building blocks of either architecture."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_conv._src.blocks.sm80 import pipeline as sm80
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC
from pallas_conv._src.blocks.sm90 import pipeline as sm90
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Copies


class Blocks(NamedTuple):
    """This is all that the direct kernels take from an architecture."""

    name: str
    copies: Copies
    ring: Callable[..., Any]  # takes the windows, their `Stages`, and the number of `readers`
    pipeline: Callable[..., None]


SM90 = Blocks("sm90", TMA, Ring.for_windows, sm90.pipeline)
SM80 = Blocks("sm80", CP_ASYNC, lambda windows, stages, readers: sm80.Ring(stages), sm80.pipeline)
