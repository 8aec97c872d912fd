"""Runs one plan of a kernel, with an epilogue, and checks it against NumPy."""

import dataclasses
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import problems
from problems import BF16, F16, F32, I32

from pallas_conv._src.blocks.shared import Stages
from pallas_conv._src.kernels import registry
from pallas_conv._src.kernels.direct.fprop import tiles as direct_fprop
from pallas_conv._src.kernels.direct.wgrad import tiles as direct_wgrad
from pallas_conv._src.kernels.implicit_gemm import geometry, wgrad_geometry
from pallas_conv._src.kernels.kernel import Inputs
from pallas_conv._src.planner import search
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive.call import Call, channels_last
from pallas_conv._src.primitive.run import run_rewritten
from pallas_conv._src.spec import device, elementwise
from pallas_conv._src.spec.spec import Spec

GEMM, DIRECT, WINOGRAD = "implicit_gemm", "direct", "winograd"
SMS, L4 = harness.TARGET.sms, device.named("L4")


@dataclasses.dataclass(frozen=True)
class Fused:
    """`fn(xp, y, *arrays)` in NumPy or JAX: the result, and then the values to save.

    A kind is an array's dtype, and whether it spans the batch, the pixels and the channels.
    """

    fn: object = lambda xp, y: [y]
    kinds: tuple = ()
    acc_dtype: np.dtype = F32

    def arrays(self, shape, rng):
        def sizes(batch, spatial, channels):
            whole = [batch, *[spatial] * (len(shape) - 2), channels]
            return np.where(whole, shape, 1) if any(whole) else ()

        return [harness.integers(rng, sizes(*whole), dtype) for dtype, whole in self.kinds]

    def trace(self, shape, arrays):
        sums = jax.ShapeDtypeStruct(shape, self.acc_dtype)
        return elementwise.from_jaxpr(jax.make_jaxpr(lambda y: self.fn(jnp, y, *arrays))(sums))

    def program(self, shape, arrays):
        """As it is under `jit`, where a scalar is an operand and not a constant."""
        found = []
        jax.eval_shape(lambda arrays: found.append(self.trace(shape, arrays)[0]), arrays)
        return found[0]


CHANNEL, IMAGE, PIXEL, FULL, SCALAR = (0, 0, 1), (1, 0, 1), (0, 1, 0), (1, 1, 1), (0, 0, 0)
PLAIN = Fused()
RESIDUAL = Fused(
    lambda xp, y, bias, skip: [xp.maximum(y + bias + skip, 0)], ((BF16, CHANNEL), (BF16, FULL))
)
BROADCAST = Fused(
    lambda xp, y, gate, mask, gain: [(y * gate + mask) * gain],
    ((F32, IMAGE), (F16, PIXEL), (F32, SCALAR)),
)
SAVING = Fused(
    lambda xp, y, scale, skip: [abs(y * scale) + skip, y, (y * scale).astype(BF16)],
    ((F32, CHANNEL), (F16, FULL)),
)
INTEGER = Fused(acc_dtype=I32)
REQUANTISE = Fused(
    lambda xp, y, shift, scale: [xp.clip(xp.round((y + shift) * scale / 4096), 0, 127).astype(I32)],
    ((I32, PIXEL), (F32, CHANNEL)),
    I32,
)


def spec_of(problem, program=None, sms=SMS, target=harness.TARGET):
    return Spec(problem, program or elementwise.Elementwise(), dataclasses.replace(target, sms=sms))


def skip_if_only_on_hopper(problem, algorithm, variant=""):
    is_exact_product = problem.exact_float32 and algorithm == GEMM
    is_hoppers = algorithm == WINOGRAD or variant in ("adjoint", "channels_first")
    if is_hoppers or is_exact_product or problem.dtype.itemsize == 1:
        harness.needs_hopper()


def target_for(variant):
    """A Hopper GPU runs the other cards' kernels too."""
    return L4 if variant.endswith("sm80") and harness.TARGET.hopper else harness.TARGET


def ranked(problem, algorithm, program=None, sms=SMS, count=None, target=harness.TARGET):
    """An algorithm's plans, the cost model's choice first."""
    skip_if_only_on_hopper(problem, algorithm)
    every = search.ranked(spec_of(problem, program, sms, target), [algorithm])
    return list(itertools.islice(every, count))


class Having:
    """Those of an algorithm's plans whose decisions have these values, or pass these tests."""

    def __init__(self, algorithm, variant="", **decisions):
        self.algorithm, self.variant, self.decisions = algorithm, variant, decisions

    def plans(self, problem, program, sms):
        def fits(value, wanted):
            return wanted(value) if callable(wanted) else value == wanted

        skip_if_only_on_hopper(problem, self.algorithm, self.variant)
        if "weights" in self.decisions:
            harness.needs_hopper()
        return [
            plan
            for plan in ranked(
                problem, self.algorithm, program, sms, target=target_for(self.variant)
            )
            if self.variant in plan.kernel.name
            and all(fits(plan.decisions.get(name), want) for name, want in self.decisions.items())
        ]


def several(count):
    return count > 1


KERNEL_OF = {  # each type of config that a test spells out
    geometry.Config: "implicit_gemm.fprop.sm90",
    wgrad_geometry.Config: "implicit_gemm.wgrad.sm90",
    direct_fprop.Config: "direct.fprop.sm90",
    direct_wgrad.Config: "direct.wgrad.sm90",
}


def plan_for(problem, how, fused, arrays, sms=SMS):
    """`how` is a config, or an algorithm or a `Having` whose best config is taken."""
    program = fused.program(problem.result_shape, arrays)
    if isinstance(how, str):
        return ranked(problem, how, program, sms, count=1)[0]
    if isinstance(how, Having):
        return (how.plans(problem, program, sms=2) or how.plans(problem, program, sms=6))[0]
    # Two CTAs and two stages on the GPU too, so that each takes several tiles and its rings wrap.
    found = next(each for each in registry.CONV_KERNELS if each.name == KERNEL_OF[type(how)])
    sms, target = 2, target_for(found.name)
    if not target.architecture.takes(found.name):
        harness.needs_hopper()
    if getattr(how, "weights", None) == "stationary":
        sms = problem.groups * -(-problem.group_features // how.features)
    return Plan(spec_of(problem, program, sms, target), with_short_rings(found), how)


def with_short_rings(kernel):
    def allocate(spec, config):
        allocation = kernel.allocate(spec, config)
        rings = {name: ring for name, ring in vars(allocation).items() if isinstance(ring, Stages)}
        short = {name: Stages(ring.boxes, min(ring.count, 2)) for name, ring in rings.items()}
        return dataclasses.replace(allocation, **short)

    return dataclasses.replace(kernel, allocate=allocate)


def kernel(plan, fused=PLAIN):
    def call(a, b, *arrays, interpret):
        _, operands = fused.trace(plan.spec.problem.result_shape, arrays)
        outputs = run_rewritten(plan.replace(interpret=interpret), Inputs(a, b, operands))
        return outputs.result, *outputs.saved

    return call


def check(plan, fused, a, b, arrays):
    problem = plan.spec.problem
    print(problem, plan, plan.spec.device.sms)  # pytest shows it if the test fails
    results = harness.run(kernel(plan, fused), a, b, *arrays)
    expected = fused.fn(np, problems.expected(problem, a, b), *map(np.float64, arrays))
    dtypes = (problem.out_dtype, *plan.spec.epilogue.saved_dtypes)
    for result, wanted, dtype in zip(results, expected, dtypes, strict=True):
        harness.assert_exact(result, wanted, dtype)


def check_layer(problem, how, fused=PLAIN):
    rng = np.random.default_rng(0)
    arrays = fused.arrays(problem.result_shape, rng)
    check(plan_for(problem, how, fused, arrays), fused, *problems.inputs(problem, rng), arrays)


def call_of(plan):
    """A channels-last call that the plan could run."""
    problem, rank = plan.spec.problem, len(plan.spec.problem.axes) + 2
    layout = channels_last(rank)
    dtypes = problem.acc_dtype, problem.out_dtype
    fusions = {"epilogue": plan.spec.epilogue, "prologues": plan.spec.prologues}
    return Call(problem, layout, None, *dtypes, None, plan.algorithm, False, **fusions)


def with_stats(problem):
    """A residual, a bias and a ReLU, and then a batch norm's two sums."""

    def traced(skip, bias):
        acc = jax.ShapeDtypeStruct(problem.result_shape, F32)
        functions = lambda y: jax.nn.relu(y + bias + skip), lambda y: [y, y * y]
        programs = [elementwise.from_jaxpr(jax.make_jaxpr(fn)(acc)) for fn in functions]
        found.append(elementwise.tracing.with_sums(*programs[0], *programs[1])[0])

    found, shapes = [], (problem.result_shape, problem.result_shape[-1:])
    jax.eval_shape(traced, *(jax.ShapeDtypeStruct(shape, problem.out_dtype) for shape in shapes))
    return spec_of(problem, found[0])
