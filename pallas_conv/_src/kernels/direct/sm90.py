"""The direct kernels on Hopper: a producer that starts TMA loads, and one to three consumers."""

from pallas_conv._src.blocks.sm90.pipeline import pipeline
from pallas_conv._src.blocks.sm90.ring import Ring
from pallas_conv._src.blocks.sm90.window import TMA
from pallas_conv._src.kernels.direct import fprop, fprop_tiles, wgrad, wgrad_tiles
from pallas_conv._src.kernels.direct.geometry import Allocation
from pallas_conv._src.kernels.direct.inputs import Blocks
from pallas_conv._src.kernels.kernel import Kernel

_BLOCKS = Blocks(
    "sm90",
    TMA,
    lambda windows, stages, consumers: Ring.for_windows(windows, stages, readers=consumers),
    pipeline,
)

FPROP: Kernel[fprop_tiles.Config, Allocation] = fprop.kernel(
    _BLOCKS,
    config_type=fprop_tiles.Config,
    candidates=fprop_tiles.candidates,
    allocate=fprop_tiles.allocate,
    min_cycles=fprop_tiles.min_cycles,
    cycles=fprop_tiles.cycles,
)

WGRAD: Kernel[wgrad_tiles.Config, Allocation] = wgrad.kernel(
    _BLOCKS,
    config_type=wgrad_tiles.Config,
    candidates=wgrad_tiles.candidates,
    allocate=wgrad_tiles.allocate,
    min_cycles=wgrad_tiles.min_cycles,
    cycles=wgrad_tiles.cycles,
)
