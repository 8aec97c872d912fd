"""How much work a kernel has room for, around its products."""

import dataclasses
from collections.abc import Sized


@dataclasses.dataclass(frozen=True)
class Budget:
    nodes: int  # a kernel unrolls each over its whole tile
    loads: int  # of full-size operands. Each takes a tile of shared memory

    def why_not(self, nodes: Sized, loads: Sized, whose: str) -> str | None:
        """Returns why so much work does not fit, if it does not. `whose` is "input" or "result"."""
        if len(nodes) > self.nodes:
            return f"it has over {self.nodes} steps"
        if len(loads) > self.loads:
            return f"it reads more than {self.loads} arrays of the {whose}'s size"
        return None


PROLOGUE = Budget(nodes=64, loads=3)
EPILOGUE = Budget(nodes=64, loads=2)
WITH_STATS = Budget(nodes=96, loads=3)  # an epilogue with all that it computes again

MAX_STORES = 3  # each takes a tile of shared memory
MAX_STATS = 6  # each takes registers. Six cover the gradients of two batch norms
MAX_CHANNEL_SUMS = 4  # which cover two layer norms, or their gradients
