"""The planner's rules for convolutions."""

import itertools
from collections.abc import Iterator
from typing import Any

from pallas_conv._src.kernels.algorithms import ALGORITHMS
from pallas_conv._src.planner import limits, xla_cost
from pallas_conv._src.planner.conv_setup import ConvSetup
from pallas_conv._src.planner.plan import RULES, Plan, Rules, Variant, kernels_for, setup
from pallas_conv._src.spec.elementwise import Elementwise
from pallas_conv._src.spec.spec import Spec


class _ConvRules(Rules[Spec]):
    setup_type = ConvSetup

    def why_no_kernel(self, spec: Spec) -> str | None:
        return limits.why_no_kernel(spec)

    def why_no_plan(self, spec: Spec, algorithm: str) -> str:
        """Returns the reason of the kernel that would have been the first choice."""
        [first, *_], *_ = self.rounds(spec, algorithm)
        if not (kernels := kernels_for(spec, first)):
            return "it has no weight gradient" if spec.device.hopper else "it needs a Hopper GPU"
        reason = setup(spec, kernels[0], bool(spec.epilogue.stats), spec.input_work).why_not
        return reason or "the epilogue's arrays leave no room for a tile in shared memory"

    def why_xla_is_faster(self, spec: Spec, best: Plan | None) -> str | None:
        if best and _saves_transposes(best):
            return None
        if not xla_cost.is_faster(spec, best.cycles if best else 0):
            return None
        if spec.device.published:
            return "no kernel is sure to win on this card until `autotune` has run"
        return "it is expected to be as fast as the kernels here"

    def variants(self, spec: Spec) -> Iterator[Variant]:
        work = sorted(spec.input_work)
        # Stats cost registers and instructions, and for each image they leave only some tiles.
        for separate_stats in (False, True) if spec.epilogue.stats else (False,):
            for count in range(len(work) + 1):
                for separate_inputs in itertools.combinations(work, count):
                    yield Variant(separate_stats, frozenset(separate_inputs))

    def automatic(self, spec: Spec) -> list[str]:
        return [
            name
            for name, each in ALGORITHMS.items()
            if (spec.fast_math or not each.needs_fast_math) and each.is_safe(spec.problem)
        ]

    def rounds(self, spec: Spec, algorithm: str) -> list[list[str]]:
        allowed = [ALGORITHMS[name] for name in self.automatic(spec)]
        automatic = [
            [each.name for each in allowed if each.contends(spec.problem)],
            [each.name for each in allowed if each.is_last_resort],
        ]
        if algorithm == "auto":
            return automatic
        # A gradient may take another kernel than the one that its layer names.
        return [[algorithm]] if spec.problem.computes == "y" else [[algorithm], *automatic]

    def subject(self, spec: Spec) -> dict[str, Any]:
        program = spec.epilogue
        epilogue = _described(program)
        epilogue["saved"] = program.saved_dtypes
        if program.stats:
            epilogue["stats"] = _described(program.stats)["steps"]
        if program.stats_per_image:
            epilogue["stats_per_image"] = True
        if program.ends_in_moments:
            epilogue["stats"].append("moments")
        subject: dict[str, Any] = {"problem": spec.problem, "epilogue": epilogue}
        if any(spec.prologues):
            subject["prologues"] = [
                {"parts": each.parts, **_described(each.program), "readers": each.users}
                for each in spec.prologues
            ]
        return subject


def _saves_transposes(plan: Plan) -> bool:
    """Says whether tensor cores read channels-first arrays in place, which XLA's cannot."""
    return plan.setup.kernel.reads_channels_first and ALGORITHMS[plan.algorithm].uses_tensor_cores


def _described(program: Elementwise) -> dict[str, Any]:
    """Leaves out a program's constants and wiring, which make no difference to its time."""
    return {"operands": program.operands, "steps": [step.operation for step in program.steps]}


RULES[Spec] = _ConvRules()
