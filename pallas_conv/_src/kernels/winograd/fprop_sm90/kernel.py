"""Runs the fused Winograd kernel on Hopper.

The producer loads weights. The transform stage loads boxes of even and of odd inputs, and turns
them into each product's operand. The consumers multiply that by their own features. They sweep over
a tile's boxes twice: for the two products that both outputs share, and then for each output's own.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_conv._src.blocks import winograd
from pallas_conv._src.blocks.convert import convert
from pallas_conv._src.blocks.launch import Launch, launch_with
from pallas_conv._src.blocks.loops import Index, divide, nested, repeat, unravel, where
from pallas_conv._src.blocks.matrix import Matrix
from pallas_conv._src.blocks.output import Output
from pallas_conv._src.blocks.schedule import Schedule
from pallas_conv._src.blocks.shared import SWIZZLE_ROWS, Layout, Tile
from pallas_conv._src.blocks.sm90 import roles
from pallas_conv._src.blocks.sm90.accumulators import tf32_parts
from pallas_conv._src.blocks.sm90.gemm import accumulator, as_accumulator, gemm, gemm_result
from pallas_conv._src.blocks.sm90.ring import Ring, TransformRing
from pallas_conv._src.blocks.window import Window
from pallas_conv._src.kernels import prologues, sinks
from pallas_conv._src.kernels.kernel import FORWARD_AND_DX, ConvKernel, Inputs, Outputs
from pallas_conv._src.kernels.rewrites.adjoint import as_forward
from pallas_conv._src.kernels.rewrites.alignment import note_alignment
from pallas_conv._src.kernels.rewrites.groups import by_group
from pallas_conv._src.kernels.rewrites.rewrite import Rewrite
from pallas_conv._src.kernels.winograd.fprop_sm90 import cost, tiles
from pallas_conv._src.kernels.winograd.fprop_sm90.arrays import Arrays, BoxIndex, WorkTile
from pallas_conv._src.kernels.winograd.fprop_sm90.tiles import FEATURES, Allocation, Config
from pallas_conv._src.spec.problem import Problem
from pallas_conv._src.spec.spec import Spec

_SWEEPS = ((1, 2), (0, 3))  # the two products of each


@dataclasses.dataclass
class _Body:
    """This is the kernel, inside one CTA. A box gives an operand for each product of its sweep."""

    problem: Problem
    config: Config
    x_gmem: list[Window]  # the even inputs, and the odd
    w_gmem: Window
    output: Output
    operand_ring: TransformRing
    w_ring: Ring

    def __post_init__(self) -> None:
        self.schedule = Schedule(self.config.grid(self.problem))
        self.boxes, self.served = self.config.boxes(self.problem), self.config.served(self.problem)
        self.boxes_per_sweep = math.prod(self.boxes)
        self.box_row = self.config.box_width(self.problem) * self.config.images  # in pixels

    def run(self) -> None:
        roles.specialize(self.producer, self.consumer, self.transform_stage)

    # The consumers.

    def consumer(self, consumer: Index) -> None:
        config = self.config

        @pl.loop(0, self.schedule.count)
        def _(number: Index) -> None:
            work = WorkTile(*self.schedule[number])
            self.output.prefetch((work, consumer), consumer)
            zeros = [accumulator(FEATURES, config.pixels) for _ in range(2)]
            shared = winograd.transform_output(*self.sweep(consumer, 2 * number, zeros))
            even, odd = self.sweep(consumer, 2 * number + 1, list(map(as_accumulator, shared)))
            self.output.store((work, consumer), consumer, even, odd)

    def sweep(self, consumer: Index, number: Index, accs: list[jax.Array]) -> list[jax.Array]:
        """Runs the CTA's sweep `number`, which adds one product to each of the two accumulators."""
        config, first = self.config, number * 2 * self.boxes_per_sweep
        next_tap = self.problem.axes[config.axes(self.problem).across].dilation * config.images
        pitch = self.box_row if config.halo else SWIZZLE_ROWS

        def release_previous(position: Index, tap: Index) -> None:
            @pl.when((position > first) | (tap > 0))
            def _() -> None:
                self.w_ring.release(position * self.served + tap - 1)
                self.operand_ring.release_previous(position, tap == 0)

        def add_product(position: Index, acc: jax.Array) -> jax.Array:
            x = Matrix.of(*self.operand_ring.wait(position))

            def add_tap(index: Sequence[Index], acc: jax.Array) -> jax.Array:
                [tap] = index
                w = Matrix.of(*self.w_ring.wait(position * self.served + tap))
                own = w.rows(consumer * FEATURES, FEATURES)
                acc = gemm(acc, own, x.rows(tap * next_tap, config.pixels, pitch).T)
                release_previous(position, tap)
                return acc

            return nested([self.served], add_tap, acc, rolled=False)

        def add_box(index: Sequence[Index], accs: list[jax.Array]) -> list[jax.Array]:
            [box] = index
            return [add_product(first + 2 * box + i, acc) for i, acc in enumerate(accs)]

        results = list(map(gemm_result, nested([self.boxes_per_sweep], add_box, accs)))
        release_previous(first + 2 * self.boxes_per_sweep, 0)
        return results

    # The producer.

    def producer(self) -> None:
        count = self.box_count()

        @pl.loop(0, count)
        def _(number: Index) -> None:
            work, sweep, step = self.locate(number)

            def load(index: Sequence[Index], position: Index) -> Index:
                which, tap = index
                product = where(sweep == 0, 1 + which, 3 * which)  # as in `_SWEEPS`
                self.w_ring.fill(position, [self.w_gmem], (work, step, product, tap))
                return position + 1

            nested((2, self.served), load, number * 2 * self.served)

        self.w_ring.drain(count * 2 * self.served)

    # The transform stage.

    def transform_stage(self) -> None:
        count, ring, loaded = self.box_count(), self.operand_ring, self.operand_ring.loaded
        assert loaded

        def load(number: Index) -> None:
            work, _, step = self.locate(number)
            pl.when(number < count)(lambda: ring.fill(number, self.x_gmem, (work, step)))

        repeat(loaded.slots, load)

        @pl.loop(0, count)
        def _(number: Index) -> None:
            parities = loaded.wait(number)
            _, sweep, _ = self.locate(number)
            shared_products, own_products = _SWEEPS

            @pl.when(sweep == 0)
            def _shared() -> None:  # both read the same two inputs
                self.transform(parities, shared_products, 2 * number)

            @pl.when(sweep == 1)
            def _own() -> None:
                for i, product in enumerate(own_products):
                    self.transform(parities, [product], 2 * number + i)

            loaded.release(number)
            load(number + loaded.slots)

        ring.drain(count)
        ring.drain_transformed(2 * count)

    def transform(self, parities: list[Tile], products: Sequence[int], first: Index) -> None:
        """Makes the operands of products that read the same two of the four inputs."""
        inputs = winograd.inputs_of(products[0])

        def operands(_: Matrix, layout: Layout, values: list[jax.Array]) -> list[jax.Array]:
            d = dict(zip(inputs, values, strict=True))
            results = [
                winograd.transform_input(product, *(d[i] for i in winograd.inputs_of(product)))
                for product in products
            ]
            rounds = self.problem.traits.is_tf32
            return [tf32_parts(v, 1, layout)[0] if rounds else v for v in results]

        with self.operand_ring.writing([first + i for i in range(len(products))]) as stages:
            targets = [Matrix.of(*stage) for stage in stages]
            rows = targets[0].shape[0]
            sources = [Matrix.of(parities[i % 2]).rows(i // 2 * self.box_row, rows) for i in inputs]
            convert(operands, sources, targets)

    # Counting boxes.

    def box_count(self) -> jax.Array:
        return self.schedule.count * len(_SWEEPS) * self.boxes_per_sweep

    def locate(self, number: Index) -> tuple[WorkTile, Index, BoxIndex]:
        """Returns the work tile, the sweep and the step of the CTA's box `number`."""
        sweeps, box = divide(number, self.boxes_per_sweep)
        tile, sweep = divide(sweeps, len(_SWEEPS))
        return WorkTile(*self.schedule[tile]), sweep, BoxIndex(*unravel(box, self.boxes))


def why_not(spec: Spec) -> str | None:
    if spec.epilogue.pool:
        return "it stores the even and the odd outputs apart, so it makes no pool"
    problem = spec.problem
    if problem.traits.is_quantised:
        return f"its transforms do not fit in {problem.dtype}"
    if problem.exact_float32:
        return "it multiplies float32 as TF32, which `precision` or NVIDIA_TF32_OVERRIDE rules out"
    forward = as_forward(problem).problem
    if any(axis.lhs_dilation > 1 for axis in forward.axes):
        return "it takes no lhs_dilation"
    if not any(tiles.axis_choices(forward)):
        return "it needs an axis with three taps, a stride of 1 and no dilation"
    return None


def fuses_input_work(spec: Spec) -> bool:
    """Takes only joins: the transform stage has no time to spare, and sees every input twice."""
    # It fills in no border, and its boxes may be thick along any axis.
    has_work = spec.prologues[0].program.steps or prologues.has_seams_of_pixels(spec)
    return not has_work and prologues.are_fusable(spec)


def rewrite(spec: Spec) -> Rewrite:
    return as_forward(spec.problem).then(note_alignment, spec.problem.groups, spec.epilogue)


def run(
    spec: Spec, config: Config, allocation: Allocation, inputs: Inputs, *, interpret: bool
) -> Outputs:
    problem, arrays = spec.problem, Arrays(spec.problem, config)
    x = by_group(inputs.lhs, problem.groups)
    shared = {"readers": config.consumers, "together": True}
    resources = (
        [arrays.x_window(x, box, parity) for parity, box in enumerate(allocation.inputs.boxes)],
        arrays.w_window(inputs.rhs, allocation.weights.boxes[0], spec.device.sms, interpret),
        output := arrays.output(spec, inputs.operands),
        TransformRing.of(allocation.operands, loaded=Ring.of(allocation.inputs), **shared),
        Ring.of(allocation.weights, **shared),
    )
    launched = launch_with(
        lambda *resources: _Body(problem, config, *resources).run(),
        Launch(resources, allocation.ctas, allocation.warpgroups),
        KERNEL.name,
        interpret,
    )
    return sinks.outputs(spec, output, launched)


KERNEL: ConvKernel[Config, Allocation] = ConvKernel(
    name="winograd.fprop.sm90",
    summary="it runs on tensor cores, with two thirds of the products",
    passes=FORWARD_AND_DX,
    signal_axis=1,
    why_not=why_not,
    rewrite=rewrite,
    candidates=tiles.candidates,
    allocate=tiles.allocate,
    min_cycles=cost.min_cycles,
    cycles=cost.cycles,
    run=run,
    fuses_input_work=fuses_input_work,
)
