"""An entry of a tuning file: a device, an operation, and the plans for it, fastest first.

docs/tuning.md states the format. It is a promise: a change to what a key or an entry means needs a
new `VERSION`, and a migration.
"""

import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from pallas_conv._src.kernels import algorithms
from pallas_conv._src.planner.plan import Plan, rules_for
from pallas_conv._src.spec.problem import Axis, Problem
from pallas_conv._src.spec.prologue import NO_WORK, InputWork

VERSION = 2

type Entry = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Choice:
    """A plan as a tuning file holds it."""

    kernel: str  # its name, or "xla"
    revision: int = 0
    decisions: tuple[tuple[str, Any], ...] = ()  # one that is left out is left to the cost model
    separate_stats: bool | None = None
    separate_inputs: InputWork = NO_WORK
    is_quick: bool = False  # it was measured at a first compilation, against few others

    @property
    def algorithm(self) -> str:
        return self.kernel.partition(".")[0]

    @classmethod
    def of(cls, plan: Plan, is_quick: bool = False) -> Self:
        if not plan.kernel:
            return cls("xla", is_quick=is_quick)
        has_stats = any(each.separate_stats for each in rules_for(plan.spec).variants(plan.spec))
        separate_stats = plan.separate_stats if has_stats else None
        # As a file gives them back, since a module's key in JAX's cache has their `repr`.
        decisions = tuple(json.loads(json.dumps(plan.stated_decisions)).items())
        separate = separate_stats, plan.separate_inputs
        return cls(plan.kernel.name, plan.kernel.revision, decisions, *separate, is_quick)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        decisions = tuple({**fields.get("decisions", {})}.items())
        kernel = fields["kernel"]
        if kernel.partition(".")[0] not in algorithms.NAMES:
            raise ValueError(f"there is no kernel {kernel!r}")
        separate_inputs = frozenset(fields.get("separate_inputs", ()))
        if not separate_inputs <= {"lhs", "rhs", "operands"}:
            raise ValueError(f"there is no such work as {fields['separate_inputs']!r}")
        separate = fields.get("separate_stats"), separate_inputs
        is_quick = fields.get("quick") is True
        choice = cls(kernel, fields.get("revision", 0), decisions, *separate, is_quick)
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
        if self.is_quick:
            fields["quick"] = True
        return fields


def entry_of(spec: Any, choices: Iterable[Choice]) -> Entry:
    return _subject(spec) | {"choices": [choice.as_json() for choice in choices]}


def from_plans(plans: Iterable[Plan]) -> list[Entry]:
    """Returns an entry for each spec, with the first plan of each algorithm."""
    entries: dict[str, Entry] = {}
    for plan in plans:
        entry = entries.setdefault(key_of(plan.spec), entry_of(plan.spec, ()))
        if all(Choice.from_json(each).algorithm != plan.algorithm for each in entry["choices"]):
            entry["choices"].append(Choice.of(plan).as_json())
    return list(entries.values())


def parse(entry: Any) -> tuple[str, tuple[Choice, ...]] | None:
    """Returns an entry's key and its choices, or None if it is damaged."""
    try:
        return _key(entry), tuple(map(Choice.from_json, entry["choices"]))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=4096)
def key_of(spec: Any) -> str:
    return _key(_subject(spec))


def _subject(spec: Any) -> Entry:
    """Returns an entry's fields, all but its choices."""
    device = {"device": spec.device.name, "cores": spec.device.sms}
    return device | _plain(rules_for(spec).subject(spec))


def _key(entry: Entry) -> str:
    """Returns a key that is the same however the entry is spelled."""
    problem = _without_defaults(Problem, entry["problem"])
    problem["axes"] = [_without_defaults(Axis, axis) for axis in problem["axes"]]
    epilogue = _program_key(entry["epilogue"], saved=[], stats_per_image=False)
    prologues = [_program_key(each, parts=[], readers=1) for each in entry.get("prologues") or ()]
    key = [entry["device"], entry["cores"], problem, epilogue, *prologues]
    return json.dumps(key, sort_keys=True)


def _program_key(fields: Entry, **defaults: Any) -> Entry:
    """Returns an epilogue or a prologue without its roundings, which differ between releases."""
    program: Entry = {"operands": [], "steps": [], **defaults}
    program |= {part: value for part, value in fields.items() if value is not None}
    program["operands"] = [{"parts": []} | operand for operand in program["operands"]]
    for part in ("steps", "stats", "channel_sums", "gate"):
        if part in program:
            program[part] = [step for step in program[part] if step != "convert_element_type"]
    return program


def _without_defaults(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the fields that have their defaults, so that a new field changes no old key."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    missing = dataclasses.MISSING
    return {name: value for name, value in fields.items() if value != defaults.get(name, missing)}


def _plain(value: Any) -> Any:
    """Returns a value as JSON holds it."""
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        return _plain(_without_defaults(type(value), fields))
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return value.name if isinstance(value, np.dtype) else value
