"""The cost model's constants. `python -m benchmarks.survey fit` rewrites the numbers in this file.

They are cycles of an H100, unless a name or a comment says more.
"""

CYCLES_PER_MICROSECOND = 1700


class Shared:
    cached_bytes = 9120000  # of a call's traffic, which the L2 cache spares
    pass_start = 2870  # of one more kernel, which XLA writes
    pass_traffic = 2.25  # its time over that of a copy
    rewrite_traffic = 0.813  # a rewrite's copy, over any other such kernel
    store = 0.57  # instructions for each output, like the next three
    step = 0.626
    slow_step = 4.41
    operand = 0.853


class Gemm:
    start = 3200
    product = 1.1  # its time over the tensor cores' least
    left_operand = 15.7  # to read it for one instruction
    right_column = 0.364
    tap = 85  # of the producer, like the next
    copy = 132
    latency = 38.8
    busy_latency = 1600  # added when memory is the bound
    box_byte = 0.00663
    converted_byte = 0.0322
    converter_byte = 0.0511
    refill = 1460  # from a box's release to the arrival of the next in its slot
    phase = 23.3
    pause = 250
    spilling = 1.1
    row = 1.53  # of the copy engine, like the next two
    row_byte = 0.00236
    ragged_row = 2.07
    straddling = 1.63  # the time of a row that lies across cache lines, over that of others
    stored_byte = 0.0363
    finish = 532
    instruction = 0.055
    band = 68.3
    band_with_operands = 993
    total = 48.7
    total_across_warps = 1040
    last_finish = 0.412  # nothing hides it
    traffic = 1.11  # its time over that of a copy
    narrow_traffic = 0.00343
    operand_traffic = 0.0112


class GemmDw:
    start = 1410
    left_operand = 25.7
    right_column = 0.195
    step = 18.5
    promotion = 1.77
    ragged_row = 157  # bytes
    byte = 0.0167
    split = 366
    split_element = 0.0647
    split_sharing = 1.41  # the converter shares the memory that it writes
    latency = 927
    stored = 0.123
    traffic = 1.02
    partial_traffic = 0.726


class Direct:
    start = 3920
    gather = 1.84  # instructions, like the next four
    weight = 2.47
    tap_row = 7.66
    finish = 314
    instruction = 6.36
    issue = 0.875  # cycles for each instruction, like the next two
    lone_issue = 0.479
    held = 0.271
    latency = 4310
    row = 1.89  # of the copy engine, like the next
    row_byte = 0.00534
    block = 3340
    operand_latency = 831
    tail = 0.172  # of a round of tiles
    traffic = 1.07  # its time over that of a copy, to which the next three add
    drift = 0.0718
    turn_drift = 0.00261
    narrow_traffic = 0.427


class DirectDw:
    start = 5690
    read = 3.08  # instructions, like the next two
    column = 2.53
    step = 57.9
    copy = 0.688
    tap_row = 102
    shared_line = 7.45  # bytes, like the next
    straddled_line = 15.4
    partial_traffic = 2.23


class Winograd:
    start = 8370
    product = 0.626
    shared = 0.734
    float32 = 1
    weight_latency = 1140
    input_latency = 1220
    input_row = 1.67
    transformed_row = 2.6
    finish = 148
    instruction = 7.82
    band = 111
    band_with_operands = 1040


class Xla:
    """Its time over the least that the products, or the traffic, could take."""

    matrix_start = 7400  # cycles, like the next three
    start = 11700
    dw_start = 24300
    deep_step = 149  # for each 64 terms of a sum, which one block adds in turn
    matrix = 1.41
    matrix_dw = 1.85
    dense = 1.19
    dense_dw = 1.77
    exact = 2.03
    exact_dw = 0.588
    depthwise = 8.49
    matrix_traffic = 1.26
    traffic = 1.58
    unusual_traffic = 2.54
    float32 = 1.06
    waves = 0.565  # the power of what its tiles waste, like the next
    matrix_waves = 0.565
    ragged = 0.584  # the power of what padding its channels wastes
    dilated = 2.2  # this and the next five multiply the products' time, in such a layer
    transposed = 1.48
    strided_dx = 1.59
    thin = 1.41
    grouped = 15.7
    volume = 3.03
    finish = 0.599  # the time of its epilogue's own kernel
