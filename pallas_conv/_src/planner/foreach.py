"""The planner's rules for `foreach`, which takes its kernel wherever that can run.

It is never tuned. XLA would fuse the work into its users, so timing it alone would say nothing.
"""

from pallas_conv._src.planner.plan import RULES, Rules
from pallas_conv._src.spec.foreach import ForeachSpec


class _ForeachRules(Rules[ForeachSpec]):
    def why_no_kernel(self, spec: ForeachSpec) -> str | None:
        return spec.device.why_no_kernel


RULES[ForeachSpec] = _ForeachRules()
