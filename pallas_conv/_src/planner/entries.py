"""An entry of a tuning file: a device, a convolution, and the ways to run it, fastest first.

docs/tuning.md states the format. It is a promise: a change to what a key or an entry means needs a
new `VERSION`, and a migration.
"""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from pallas_conv._src.planner.plan import ALGORITHMS, Plan
from pallas_conv._src.spec.problem import Axis, Problem
from pallas_conv._src.spec.prologue import NO_WORK, InputWork, Prologue
from pallas_conv._src.spec.spec import Spec

VERSION = 2

type Entry = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Choice:
    kernel: str  # its name, or "xla"
    revision: int = 0
    decisions: tuple[tuple[str, Any], ...] = ()  # one that is left out is left to the cost model
    separate_stats: bool | None = None
    separate_inputs: InputWork = NO_WORK

    @property
    def algorithm(self) -> str:
        return self.kernel.partition(".")[0]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        if not plan.kernel:
            return cls("xla")
        separate_stats = plan.separate_stats if plan.spec.epilogue.stats else None
        decisions = tuple(plan.stated_decisions.items())
        return cls(
            plan.kernel.name, plan.kernel.revision, decisions, separate_stats, plan.separate_inputs
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        decisions = tuple({**fields.get("decisions", {})}.items())
        kernel = fields["kernel"]
        if kernel.partition(".")[0] not in ALGORITHMS:
            raise ValueError(f"there is no kernel {kernel!r}")
        separate_inputs = frozenset(fields.get("separate_inputs", ()))
        if not separate_inputs <= {"lhs", "rhs", "operands"}:
            raise ValueError(f"there is no such work as {fields['separate_inputs']!r}")
        separate = fields.get("separate_stats"), separate_inputs
        choice = cls(kernel, fields.get("revision", 0), decisions, *separate)
        hash(choice)  # which refuses a list or an object in place of a value
        return choice

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"kernel": self.kernel}
        if self.kernel != "xla":
            fields |= {"revision": self.revision, "decisions": dict(self.decisions)}
        if self.separate_stats is not None:
            fields["separate_stats"] = self.separate_stats
        if self.separate_inputs:
            fields["separate_inputs"] = sorted(self.separate_inputs)
        return fields


def from_plans(plans: Iterable[Plan]) -> list[Entry]:
    """The first plan of each algorithm for one convolution makes its entry."""
    entries: dict[str, Entry] = {}
    for plan in plans:
        entry = entries.setdefault(key_of(plan.spec), _subject(plan.spec) | {"choices": []})
        if all(Choice.from_json(each).algorithm != plan.algorithm for each in entry["choices"]):
            entry["choices"].append(Choice.of(plan).as_json())
    return list(entries.values())


def parse(entry: Any) -> tuple[str, tuple[Choice, ...]] | None:
    """An entry's key and its choices, unless it is damaged."""
    try:
        return _key(entry), tuple(map(Choice.from_json, entry["choices"]))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def key_of(spec: Spec) -> str:
    return _key(_subject(spec))


def _subject(spec: Spec) -> Entry:
    """What an entry is about. An epilogue's constants and wiring make no difference to its time."""
    epilogue = spec.epilogue
    program = {
        "operands": _plain(epilogue.operands),
        "steps": [step.operation for step in epilogue.steps],
        "saved": _plain(epilogue.saved_dtypes),
    }
    if epilogue.stats:
        program["stats"] = [step.operation for step in epilogue.stats.steps]
    if epilogue.stats_per_image:
        program["stats_per_image"] = True
    if epilogue.ends_in_moments:
        program["stats"].append("moments")
    device = {"device": spec.device.name, "cores": spec.device.sms}
    subject = device | {"problem": _plain(spec.problem), "epilogue": program}
    if any(spec.prologues):
        subject["prologues"] = list(map(_prologue, spec.prologues))
    return subject


def _prologue(prologue: Prologue) -> Entry:
    return {
        "parts": _plain(prologue.parts),
        "operands": _plain(prologue.program.operands),
        "steps": [step.operation for step in prologue.program.steps],
        "readers": prologue.readers,
    }


def _key(entry: Entry) -> str:
    """The same however an entry is spelled."""
    problem = _without_defaults(Problem, entry["problem"])
    problem["axes"] = [_without_defaults(Axis, axis) for axis in problem["axes"]]
    epilogue = _program_key(entry["epilogue"], saved=[], stats_per_image=False)
    prologues = [_program_key(each, parts=[], readers=1) for each in entry.get("prologues") or ()]
    key = [entry["device"], entry["cores"], problem, epilogue, *prologues]
    return json.dumps(key, sort_keys=True)


def _program_key(fields: Entry, **defaults: Any) -> Entry:
    """Of an epilogue or a prologue. Where one rounds differs between releases."""
    program: Entry = {"operands": [], "steps": [], **defaults}
    program |= {part: value for part, value in fields.items() if value is not None}
    program["operands"] = [{"parts": []} | operand for operand in program["operands"]]
    for part in ("steps", "stats"):
        if part in program:
            program[part] = [step for step in program[part] if step != "convert_element_type"]
    return program


def _without_defaults(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    """So that a new field changes no old key."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    missing = dataclasses.MISSING
    return {name: value for name, value in fields.items() if value != defaults.get(name, missing)}


def _plain(value: Any) -> Any:
    """As JSON."""
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        return {name: _plain(each) for name, each in _without_defaults(type(value), fields).items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return value.name if isinstance(value, np.dtype) else value
