"""Gives the direct kernels the building blocks of either architecture."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pallas_conv._src.blocks.shared import Stages
from pallas_conv._src.blocks.sm80 import pipeline as sm80
from pallas_conv._src.blocks.sm80.copies import CP_ASYNC
from pallas_conv._src.blocks.sm90 import pipeline as sm90
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.blocks.window import Copies, Window


class Blocks(NamedTuple):
    """This is all that the direct kernels take from an architecture."""

    name: str
    copies: Copies
    ring: Callable[[Sequence[Window], Stages, int], Any]  # for so many consumers
    pipeline: Callable[..., None]


def _tma_ring(windows: Sequence[Window], stages: Stages, consumers: int) -> Ring:
    return Ring.for_windows(windows, stages, readers=consumers)


SM90 = Blocks("sm90", TMA, _tma_ring, sm90.pipeline)
SM80 = Blocks("sm80", CP_ASYNC, lambda _, stages, __: sm80.Ring(stages), sm80.pipeline)
