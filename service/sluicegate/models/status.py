"""What needs an operator's attention: plain values, with no I/O."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias

Severity: TypeAlias = Literal["warning", "critical"]
Subject: TypeAlias = Literal["service", "kind", "group", "quota", "schedule", "node"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Concern:
    """One thing that is wrong. `title` and `detail` are for people. More types may come."""

    severity: Severity
    type: str
    subject: Subject
    name: str | None
    tasks: int  # How many tasks it affects, where that is known.
    since: datetime | None
    title: str
    detail: str


@dataclass(frozen=True, slots=True)
class Status:
    """The concerns, worst first. `level` is the first one's severity, or "ok" if there is none."""

    now: datetime
    level: Literal["ok", "warning", "critical"]
    concerns: list[Concern]
