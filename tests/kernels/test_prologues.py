"""Work on a kernel's inputs, inside it: elementwise programs, and joins along the channels."""

import dataclasses

import harness
import numpy as np
import problems
import pytest
from harness import on_gpu
from plans import (
    CHANNEL,
    DIRECT,
    FULL,
    GEMM,
    IMAGE,
    SCALAR,
    WINOGRAD,
    Fused,
    call_of,
    skip_if_only_on_hopper,
    spec_of,
    target_for,
)
from problems import F16, F32, layer

from pallas_conv._src.planner import inputs, search
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec.joined import Joined, Part
from pallas_conv._src.spec.prologue import Prologue


@dataclasses.dataclass(frozen=True)
class Work:
    """A function as in `Fused`. `parts` are the input's, and `others` a whole operand's."""

    fn: object = lambda xp, x: [x]
    kinds: tuple = ()
    parts: tuple = ()
    others: tuple = ()

    def joined(self, *parts, others=()):
        return dataclasses.replace(self, parts=parts, others=others)

    def draw(self, shape, dtype, rng):
        """Its program, that program's operands, and its function in NumPy."""
        fused = Fused(self.fn, [(dtype if kind == FULL else F32, kind) for kind in self.kinds])
        arrays = fused.arrays(shape, rng)
        program = fused.program(shape, arrays)  # which reads the arrays in their order
        kinds = [
            dataclasses.replace(kind, parts=self.others if kind.shape == shape else ())
            for kind in program.operands
        ]
        values = [
            in_parts(array.reshape(kind.shape), kind.parts)
            for array, kind in zip(arrays, kinds, strict=True)
        ]
        program = dataclasses.replace(program, operands=tuple(kinds))
        return program, values, lambda x: self.fn(np, np.float64(x), *map(np.float64, arrays))[0]


def in_parts(array, parts):
    """Arrays that hold it, and NaN in the channels that are not to be read."""
    if not parts:
        return array
    arrays, first = [], 0
    for part in parts:
        arrays.append(np.full((*array.shape[:-1], part.channels), np.nan, array.dtype))
        arrays[-1][..., part.start : part.stop] = array[..., first : first + part.size]
        first += part.size
    return Joined(tuple(arrays), parts)


def all_of(channels):
    return Part(channels, 0, channels)


# None of these maps zero to zero, so padding that was not put back would show.
NOTHING = Work()
ACTIVATION = Work(lambda xp, x: [xp.maximum(x, -1) + 1])
NORM = Work(lambda xp, x, scale, shift: [xp.maximum(x * scale + shift, -2) + 1], (IMAGE, CHANNEL))
GAIN = Work(lambda xp, x, gain, shift: [x * gain + shift + 1], (SCALAR, CHANNEL))
GRADIENT = Work(
    lambda xp, dy, y, scale, x: [xp.where(y > 0, dy, 0) * scale - x + 1], (FULL, CHANNEL, FULL)
)
RESIDUAL = Work(lambda xp, y, skip: [y + skip], (FULL,))
TWO = (all_of(64), Part(56, 16, 40))
THREE = (Part(96, 32, 96), all_of(32), all_of(32))
WIDE = (Part(96, 32, 96), all_of(64))  # its seam is one between tiles of features too


@dataclasses.dataclass
class Case:
    problem: object
    algorithm: str
    lhs: Work = NOTHING
    rhs: Work = NOTHING
    after: Work = NOTHING
    kernel: str = ""
    decisions: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        problem, rng = self.problem, np.random.default_rng(0)
        sides = [harness.integers(rng, shape, problem.dtype) for shape in problem.input_shapes]
        prologues, sources, operands, values = [], [], [], []
        for work, array in zip((self.lhs, self.rhs), sides, strict=True):
            program, own, function = work.draw(array.shape, problem.dtype, rng)
            prologues.append(Prologue(program, work.parts))
            sources.append(in_parts(array, work.parts))
            operands.append(own)
            values.append(function(array))
        epilogue, own, function = self.after.draw(problem.result_shape, problem.dtype, rng)
        self.spec = spec_of(problem, epilogue).replace(prologues=tuple(prologues))
        self.arrays = inputs.flat(inputs.Inputs(*sources, own, operands))
        self.expected = function(problems.expected(problem, *values))

    def plans(self, sms):
        """Those in which the kernel does all the work."""
        skip_if_only_on_hopper(self.problem, self.algorithm, self.kernel)
        if "weights" in self.decisions:
            harness.needs_hopper()
        spec = self.spec.replace(device=dataclasses.replace(target_for(self.kernel), sms=sms))
        return [
            plan
            for plan in search.ranked(spec, [self.algorithm])
            if not plan.separate_inputs
            and self.kernel in plan.kernel.name
            and self.decisions.items() <= plan.decisions.items()
        ]

    def check(self, plan):
        def call(*arrays, interpret):
            return run(plan.replace(interpret=interpret), ["cuda"], call_of(plan), *arrays)

        print(self.problem, plan)  # pytest shows it if the test fails
        [result] = harness.run(call, *self.arrays)
        harness.assert_exact(result, self.expected, self.problem.out_dtype)


def case(*arguments, kernel="", rhs=NOTHING, after=NOTHING, **decisions):
    return lambda: Case(*arguments, rhs=rhs, after=after, kernel=kernel, decisions=decisions)


SMALL = {
    "activation": case(layer((3, 5, 7, 16), 72), GEMM, ACTIVATION),
    "norm_with_a_channel_tail": case(layer((2, 5, 9, 72), 24), GEMM, NORM),
    "boxes_ahead_of_weights": case(
        layer((3, 5, 9, 72), 72), GEMM, NORM, weights="streamed", halo="rows"
    ),
    "strided_groups": case(layer((2, 7, 8, 48), 32, stride=2, groups=2, dtype=F16), GEMM, GAIN),
    "dx": case(layer((2, 8, 6, 24), 40, "dx", stride=2), GEMM, GRADIENT),
    "tf32": case(layer((2, 21, 12), 16, dtype=F32), GEMM, NORM),
    "exact_float32": case(layer((2, 4, 5, 16), 16, dtype=F32, exact=True), GEMM, NORM),
    "upsampled": case(layer((2, 4, 4, 16), 16, upsampling=2), GEMM, NORM),
    "joined": case(layer((2, 5, 6, 88), 16), GEMM, NORM.joined(*TWO)),
    "joined_residual": case(
        layer((2, 5, 6, 16), 88, taps=1), GEMM, NOTHING, after=RESIDUAL.joined(others=TWO)
    ),
    "winograd_joined": case(layer((2, 4, 6, 88), 16), WINOGRAD, NOTHING.joined(*TWO)),
    "dw": case(layer((3, 5, 7, 24), 72, "dw"), GEMM, NORM, rhs=GRADIENT, kernel="wgrad."),
    "dw_adjoint": case(layer((3, 5, 7, 72), 16, "dw"), GEMM, NORM, rhs=GAIN, kernel="adjoint"),
    "dw_joined": case(layer((2, 3, 4, 5, 88), 16, "dw", stride=2), GEMM, GAIN.joined(*TWO)),
    "dw_tf32": case(layer((2, 21, 12), 16, "dw", dtype=F32), GEMM, NORM, rhs=ACTIVATION),
    "depthwise": case(layer((2, 5, 9, 24), 24, groups=24), DIRECT, NORM),
    "depthwise_dx": case(layer((2, 6, 6, 40), 40, "dx", groups=40, stride=2), DIRECT, GRADIENT),
    "depthwise_dw": case(layer((3, 5, 9, 24), 24, "dw", groups=24), DIRECT, NORM, rhs=GRADIENT),
    "sm80": case(layer((2, 5, 9, 88), 24), GEMM, NORM.joined(*TWO), kernel="sm80"),
    "sm80_dw": case(layer((3, 5, 7, 24), 40, "dw"), GEMM, NORM, rhs=GRADIENT, kernel="sm80"),
    "sm80_depthwise": case(layer((2, 5, 9, 24), 24, groups=24), DIRECT, NORM, kernel="sm80"),
}


@pytest.mark.ragged
@pytest.mark.parametrize(
    "name", harness.slow_except(SMALL, "norm_with_a_channel_tail", "joined", "dw", "depthwise")
)
def test_a_kernel_does_the_work_on_its_input(name):
    each = SMALL[name]()
    each.check(each.plans(sms=2)[0])


LARGE = {
    "norm": case(layer((6, 27, 29, 136), 136), GEMM, NORM),
    "pointwise": case(layer((6, 28, 28, 144), 24, taps=1), GEMM, NORM),
    "thin": case(layer((16, 32, 32, 16), 32), GEMM, ACTIVATION),
    "dilated": case(layer((4, 1500, 64), 64, taps=7, dilation=3), GEMM, ACTIVATION),
    "dx": case(layer((6, 28, 28, 64), 256, "dx", taps=1), GEMM, GRADIENT),
    "dx_strided": case(layer((4, 28, 28, 72), 64, "dx", stride=2), GEMM, GRADIENT),
    "float32": case(layer((4, 14, 14, 64), 80, dtype=F32), GEMM, NORM),
    "volume": case(layer((2, 9, 12, 14, 32), 32), GEMM, NORM),
    "joined": case(layer((4, 20, 20, 128), 64), GEMM, NORM.joined(*THREE)),
    "joined_operand": case(layer((4, 20, 20, 64), 128, "dx"), GEMM, GRADIENT.joined(others=THREE)),
    "joined_residual": case(
        layer((4, 20, 20, 64), 128), GEMM, NOTHING, after=RESIDUAL.joined(others=WIDE)
    ),
    "winograd_joined": case(layer((4, 20, 20, 128), 64), WINOGRAD, NOTHING.joined(*WIDE)),
    "dw": case(layer((5, 27, 29, 136), 72, "dw"), GEMM, NORM),
    "dw_both": case(layer((5, 14, 14, 64), 256, "dw", taps=1), GEMM, GAIN, rhs=GRADIENT),
    "dw_joined": case(layer((4, 20, 20, 128), 64, "dw"), GEMM, NORM.joined(*THREE)),
    "dw_float32": case(layer((4, 14, 14, 64), 80, "dw", dtype=F32), GEMM, NORM, rhs=GAIN),
    "depthwise": case(layer((8, 14, 14, 264), 264, groups=264, taps=5), DIRECT, NORM),
    "depthwise_dw": case(layer((8, 28, 28, 96), 96, "dw", groups=96), DIRECT, NORM, rhs=GRADIENT),
}


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("name", list(map(on_gpu, LARGE)))
def test_plans_from_the_best_to_the_worst(name, rank):
    each = LARGE[name]()
    plans = each.plans(sms=6)
    each.check(plans[(len(plans) - 1) * rank**2 // 9])


@pytest.mark.parametrize(
    ("problem", "work"),
    [
        (layer((2, 8, 8, 20), 16), NOTHING.joined(all_of(12), all_of(8))),
        (layer((2, 8, 8, 3), 16), NORM),
        (layer((2, 8, 8, 16), 16), Work(lambda xp, x, mask: [x * mask], ((0, 1, 0),))),
    ],
)
def test_what_tma_cannot_read_in_place_is_left_to_xla(problem, work):
    each = Case(problem, GEMM, work)
    assert not each.plans(sms=2)
    each.check(next(search.ranked(each.spec, [GEMM])))
