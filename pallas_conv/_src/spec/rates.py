"""The cost model's constants for one GPU. `python -m benchmarks.survey fit` fits and stores them.

They are in cycles, unless a name or a comment says more.
"""

import dataclasses
import json
from pathlib import Path
from typing import Self


@dataclasses.dataclass(frozen=True)
class Physical:
    """What the hardware can do. These are measured alone, and not fitted."""

    cycles_per_microsecond: float
    memory_bytes: float  # in a cycle, for the whole GPU
    tensor_multiply_adds: float  # in a cycle, for one multiprocessor, in 16 bits
    core_multiply_adds: float  # the same without tensor cores, in float32


@dataclasses.dataclass(frozen=True)
class Common:
    cached_bytes: float  # of a call's traffic, which the L2 cache spares
    pass_start: float  # of one more kernel, which XLA writes
    pass_traffic: float  # its time over that of a copy
    rewrite_traffic: float  # a rewrite's copy, over any other such kernel
    store: float  # instructions for each output, like the next three
    step: float
    slow_step: float
    operand: float


@dataclasses.dataclass(frozen=True)
class Prologue:
    box: float
    element: float  # like the next two
    step: float
    slow_step: float
    sharing: float  # of its time, which the products lose: both use shared memory


@dataclasses.dataclass(frozen=True)
class Fprop:
    start: float
    product: float  # its time over the tensor cores' least
    left_operand: float  # to read it for one instruction
    right_column: float
    tap: float  # of the producer, like the next
    copy: float
    latency: float
    busy_latency: float  # added when memory is the bound
    box_byte: float
    transformed_byte: float
    transform_byte: float
    refill: float  # from a box's release to the arrival of the next in its slot
    phase: float
    pause: float
    spilling: float
    row: float  # of TMA, like the next three
    row_byte: float
    ragged_row: float
    outside_row: float
    straddling: float  # the time of a row that lies across cache lines, over that of others
    stored_byte: float
    finish: float
    instruction: float
    subtile: float
    subtile_with_operands: float
    stat: float
    stat_across_warps: float
    resident_byte: float  # of the weights, which must all arrive before the first product
    last_finish: float  # nothing hides it
    traffic: float  # its time over that of a copy
    narrow_traffic: float
    split_sector_traffic: float


@dataclasses.dataclass(frozen=True)
class Wgrad:
    start: float
    left_operand: float
    right_column: float
    step: float
    serialised: float  # the time of such products over that of others
    ragged_row: float  # bytes, like the next two
    ragged_dy_row: float
    straddled_row: float
    byte: float
    split: float
    split_element: float
    split_sharing: float  # the transform stage shares the memory that it writes
    latency: float
    stored: float
    traffic: float
    partial_traffic: float


@dataclasses.dataclass(frozen=True)
class Direct:
    start: float
    weight: float  # instructions, like the next four
    tap_row: float
    finish: float
    instruction: float
    stat: float
    prologue: float  # instructions for each cycle that a warpgroup alone would take
    issue: float  # cycles for each instruction, like the next two
    lone_issue: float
    held: float
    latency: float
    row: float  # of TMA, like the next
    row_byte: float
    cta: float
    operand_latency: float
    tail: float  # of a round of tiles
    traffic: float  # its time over that of a copy, to which the next four add
    drift: float
    tile_drift: float
    narrow_traffic: float
    phase_traffic: float


@dataclasses.dataclass(frozen=True)
class DirectWgrad:
    start: float
    read: float  # instructions, like the next
    step: float
    copy: float
    shared_line: float  # bytes, like the next
    straddled_line: float
    partial_traffic: float


@dataclasses.dataclass(frozen=True)
class Filters:
    """The kernels for one to four channels."""

    start: float
    move: float  # instructions, like the next two
    window: float
    step: float
    issue: float  # cycles for each instruction
    move_accesses: float  # of shared memory and the L1 cache, which share their banks
    shared: float  # its time over the least that the banks need
    byte: float  # from or to the L2 cache, like the next
    row: float
    latency: float
    traffic: float  # its time over that of a copy
    short_run: float  # bytes
    long_run: float  # more traffic, for each output by which a thread's run is long


@dataclasses.dataclass(frozen=True)
class Winograd:
    start: float
    product: float
    shared: float
    float32: float
    weight_latency: float
    input_latency: float
    input_row: float
    transformed_row: float
    finish: float
    instruction: float
    subtile: float
    subtile_with_operands: float


@dataclasses.dataclass(frozen=True)
class Sm80:
    """All the kernels on `cp.async`."""

    start: float
    mma_multiply_adds: float  # in a cycle: newer tensor cores need newer instructions for more
    fragment: float  # instructions, like the next six
    float32_fragment: float
    move: float
    step: float
    gemm_finish: float  # for each of `cost.epilogue_instructions`, like the next
    direct_finish: float
    stat: float
    issue: float  # cycles for each instruction
    shared: float  # its time over the least that the banks need
    byte: float  # from or to the L2 cache, like the next
    row: float
    lone_arithmetic: float  # the share of each that a CTA does not overlap, like the next two
    lone_issue: float
    lone_shared: float
    latency: float
    cta: float
    subtile: float
    tail: float  # of a round of CTAs
    traffic: float  # its time over that of a copy
    short_run: float  # bytes
    partial_traffic: float


@dataclasses.dataclass(frozen=True)
class Pool:
    """The pooling kernel's, and XLA's. `python -m benchmarks.pooling --fit` fits these."""

    start: float
    traffic: float  # its time over that of a copy
    issue: float  # for each instruction
    row: float  # of TMA, like the next
    row_byte: float
    xla_start: float
    xla_traffic: float
    xla_tap: float  # for each tap of each output, on one multiprocessor, like the next two
    xla_search_tap: float  # for a winner
    xla_scatter: float  # for each winner


@dataclasses.dataclass(frozen=True)
class Xla:
    """Its time over the least that the products, or the traffic, could take."""

    matrix_start: float  # cycles, like the next three
    start: float
    dw_start: float
    deep_step: float  # for each 64 terms of a sum, which one CTA adds one after another
    matrix: float
    matrix_dw: float
    dense: float
    dense_dw: float
    exact: float
    exact_dw: float
    depthwise: float
    few_channels: float
    small_filter: float
    matrix_traffic: float
    traffic: float
    grouped_traffic: float
    thin_traffic: float
    small_filter_traffic: float
    dilated_depthwise_traffic: float
    float32_dw: float
    waves: float  # the power of what its tiles waste, like the next
    matrix_waves: float
    ragged: float  # the power of what padding its channels wastes
    dilated: float  # this and the next five multiply the products' time, in such a layer
    transposed: float
    strided_dx: float
    thin: float
    grouped: float
    volume: float
    finish: float  # the time of one more kernel over `pass_cycles`, like the next two
    volume_copy: float
    weight_copy: float


@dataclasses.dataclass(frozen=True, eq=False)
class Rates:
    physical: Physical
    common: Common
    prologue: Prologue
    fprop: Fprop  # the implicit GEMM's, like the next
    wgrad: Wgrad
    direct: Direct
    direct_wgrad: DirectWgrad
    filters: Filters
    winograd: Winograd
    sm80: Sm80
    pool: Pool
    xla: Xla

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = json.loads(path.read_bytes())
        return cls(**{name: kind(**stored[name]) for name, kind in cls.__annotations__.items()})

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n")
