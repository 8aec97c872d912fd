"""The cost model's constants. `python -m benchmarks.survey fit` rewrites the numbers in this file.

They are cycles of an H100, unless a name or a comment says more.
"""

CYCLES_PER_MICROSECOND = 1700


class Shared:
    cached_bytes = 8680000  # of a call's traffic, which the L2 cache spares
    pass_start = 2790  # of one more kernel, which XLA writes
    pass_traffic = 2.45  # its time over that of a copy
    rewrite_traffic = 0.485  # a rewrite's copy, over any other such kernel
    store = 0.784  # instructions for each output, like the next three
    step = 0.474
    slow_step = 4.03
    operand = 1.52


class Gemm:
    start = 3790
    product = 1.11  # its time over the tensor cores' least
    left_operand = 12.9  # to read it for one instruction
    right_column = 0.383
    tap = 75.4  # of the producer, like the next
    copy = 138
    latency = 23.4
    busy_latency = 1330  # added when memory is the bound
    box_byte = 0.00878
    converted_byte = 0.0277
    converter_byte = 0.0503
    refill = 1590  # from a box's release to the arrival of the next in its slot
    phase = 28.7
    pause = 170
    spilling = 1.18
    row = 1.36  # of TMA, like the next three
    row_byte = 0.004
    ragged_row = 1.39
    outside_row = 2.56
    straddling = 1.59  # the time of a row that lies across cache lines, over that of others
    stored_byte = 0.0337
    finish = 373
    instruction = 0.0633
    band = 212
    band_with_operands = 1130
    total = 30.6
    total_across_warps = 1080
    resident_byte = 0.0108  # of the weights, which must all arrive before the first product
    last_finish = 0.201  # nothing hides it
    traffic = 1.1  # its time over that of a copy
    narrow_traffic = 0.0241
    split_sector_traffic = 0.549
    operand_traffic = 0.00359


class GemmDw:
    start = 2720
    left_operand = 27.1
    right_column = 0.137
    step = 15.4
    serialised = 14.9  # the time of such products over that of others
    promotion = 0.753
    ragged_row = 140  # bytes, like the next two
    ragged_dy_row = 139
    straddled_row = 60.8
    byte = 0.0139
    split = 383
    split_element = 0.0602
    split_sharing = 1.4  # the converter shares the memory that it writes
    latency = 890
    stored = 0.0913
    traffic = 1.2
    partial_traffic = 0.537


class Direct:
    start = 3500
    gather = 0.785  # instructions, like the next five
    weight = 2.52
    tap_row = 20.8
    finish = 240
    instruction = 5.65
    total = 34.5
    issue = 0.88  # cycles for each instruction, like the next two
    lone_issue = 0.499
    held = 0.228
    latency = 4270
    row = 1.85  # of TMA, like the next
    row_byte = 0.0103
    block = 1440
    operand_latency = 960
    tail = 0.0633  # of a round of tiles
    traffic = 1.09  # its time over that of a copy, to which the next four add
    drift = 0.0828
    turn_drift = 0.00279
    narrow_traffic = 0.346
    phase_traffic = 0.0977


class DirectDw:
    start = 4970
    read = 3.38  # instructions, like the next two
    column = 1.92
    step = 66.1
    copy = 0.675
    tap_row = 86.9
    shared_line = 20.2  # bytes, like the next
    straddled_line = 17.4
    partial_traffic = 2.15


class Winograd:
    start = 6090
    product = 0.647
    shared = 0.809
    float32 = 1.06
    weight_latency = 958
    input_latency = 487
    input_row = 1.14
    transformed_row = 5
    finish = 123
    instruction = 8.33
    band = 261
    band_with_operands = 633


class Xla:
    """Its time over the least that the products, or the traffic, could take."""

    matrix_start = 7080  # cycles, like the next three
    start = 10300
    dw_start = 21700
    deep_step = 150  # for each 64 terms of a sum, which one block adds in turn
    matrix = 1.46
    matrix_dw = 1.77
    dense = 1.21
    dense_dw = 1.47
    exact = 2.05
    exact_dw = 0.59
    depthwise = 7.53
    matrix_traffic = 1.19
    traffic = 1.45
    grouped_traffic = 2.16
    thin_traffic = 3.45
    float32 = 1
    float32_dw = 2.28
    waves = 0.622  # the power of what its tiles waste, like the next
    matrix_waves = 0.492
    ragged = 0.477  # the power of what padding its channels wastes
    dilated = 2.21  # this and the next five multiply the products' time, in such a layer
    transposed = 1.25
    strided_dx = 1.67
    thin = 1.52
    grouped = 17
    volume = 1.74
    finish = 0.541  # the time of one more kernel over `pass_cycles`, like the next three
    padding = 1.08
    volume_copy = 0.659
    weight_copy = 0.0798
