"""The cost model's constants. `python -m benchmarks.survey fit` rewrites the numbers in this file.

They are cycles of an H100, of which a microsecond has 1700, unless a name or a comment says more.
"""


class Shared:
    cached_bytes = 8400000  # of a call's traffic, which the L2 cache spares
    pass_start = 2500  # of one more kernel, which XLA writes
    pass_traffic = 1.3  # its time over that of a copy
    store = 1.5  # instructions for each output, like the next three
    step = 1.5
    slow_step = 6
    operand = 1.5


class Gemm:
    start = 4400
    product = 1.04  # its time over the tensor cores' least
    left_operand = 14  # to read it for one instruction
    right_column = 0.37
    tap = 46  # of the producer, like the next
    copy = 150
    latency = 33
    busy_latency = 960  # added when memory is the bound
    box_byte = 0.018
    converted_byte = 0.022
    converter_byte = 0.03
    phase = 22
    pause = 250
    row = 1.5  # of the copy engine, like the next three
    row_byte = 0.0043
    ragged_row = 2.4
    stored_byte = 0.023
    finish = 310
    instruction = 0.036
    band = 38
    band_with_operands = 390
    last_finish = 1.12  # nothing hides it
    traffic = 1.17  # its time over that of a copy
    narrow_traffic = 0.003
    operand_traffic = 0.03


class GemmDw:
    start = 1500
    left_operand = 24
    right_column = 0.21
    step = 20
    promotion = 4.8
    ragged_row = 120  # bytes
    byte = 0.0175
    split = 300
    split_element = 0.0625
    split_sharing = 1.4  # the converter shares the memory that it writes
    latency = 1300
    stored = 0.082
    traffic = 1.0
    partial_traffic = 1.3


class Direct:
    start = 3700
    gather = 5  # instructions, like the next four
    weight = 3
    tap_row = 7
    finish = 260
    instruction = 3.3
    issue = 0.86  # cycles for each instruction, like the next two
    lone_issue = 0.67
    held = 0.68
    latency = 2100
    row = 2  # of the copy engine, like the next
    row_byte = 0.00625
    block = 3400
    operand_latency = 850
    tail = 0.3  # of a round of tiles
    traffic = 1.04  # its time over that of a copy, to which the next three add
    drift = 0.084
    turn_drift = 0.0025
    narrow_traffic = 0.4


class DirectDw:
    start = 8500
    read = 1.5  # instructions, like the next two
    column = 3
    step = 43
    copy = 0.57
    tap_row = 150
    shared_line = 7  # bytes, like the next
    straddled_line = 13
    partial_traffic = 2.5


class Winograd:
    start = 9900
    product = 0.575
    shared = 0.85
    weight_latency = 1000
    input_latency = 1100
    input_row = 1.55
    transformed_row = 2.3
    finish = 150
    instruction = 4.4
    band = 100
    band_with_operands = 1400
