"""What an audit found."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """One problem. `count` is the number of samples, steps or ranks that `problem` describes.

    The kinds are missed, repeated, unequal_steps, wrong_len, same_order, inexact_resume, hang
    and crash.
    """

    kind: str
    count: int
    problem: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class Report:
    """A report is true if the loader is clean, so `assert evenfeed.audit(...)` is a test."""

    samples: int
    ranks: int
    steps: list[int]  # Each rank took this many steps in the first epoch.
    missed: int | None  # The worse of two epochs counts. It is None if no epoch finished.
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
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(lines)

    __repr__ = __str__  # A failed assert shows the repr.
