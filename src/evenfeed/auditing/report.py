"""What an audit found."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    kind: str  # missed, repeated, unequal_steps, wrong_len, same_order, inexact_resume, hang, crash
    count: int  # of samples, steps or ranks, as `problem` says
    problem: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class Report:
    """True if the loader is clean, so `assert evenfeed.audit(...)` is a test."""

    samples: int
    ranks: int
    steps: list[int]  # of each rank, in the first epoch
    missed: int | None  # in the worse of two epochs; None if no epoch finished
    repeated: int | None
    faults: list[Fault]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        lines = [f"{self.samples:,} samples on {self.ranks} rank(s); steps per rank: {self.steps}"]
        for fault in self.faults:
            lines += ["", f"FAULT: {fault.problem}"]
            lines += [textwrap.indent(f"Likely cause: {fault.cause}\nRemedy: {fault.remedy}", "  ")]
        if self.ok:
            lines += ["", "Clean: every sample came once an epoch, and the ranks were in step."]
        return "\n".join([*lines, *([""] if self.notes else []), *self.notes])

    __repr__ = __str__  # which is what a failed assert shows
