"""What callers see of a schedule."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sluicegate.models.tasks import TaskId, TaskState


@dataclass(frozen=True, slots=True)
class ScheduleRun:
    """A tick's task, or one that was asked for by hand. `state` is null once it is pruned."""

    at: datetime
    task: TaskId
    state: TaskState | None


@dataclass(frozen=True, slots=True)
class SkippedTick:
    """`reason` is `last_run`, `capacity` or `late`. Later releases may add more."""

    at: datetime
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleStatus:
    """A stored schedule. `declared` says that it came from code. Durations are seconds.

    `held_by` is null, `last_run`, `capacity` or `undeclared`; later releases may add more.
    `next_at` is null while it is paused or undeclared, and in the past while its tick waits.
    `catch_up` is null if a late tick may run until the next is due.
    """

    name: str
    kind: str
    input: Any
    group: str | None
    cron: str | None
    timezone: str
    every: float | None
    catch_up: float | None
    declared: bool
    paused: bool
    held_by: str | None
    next_at: datetime | None
    last_run: ScheduleRun | None
    skipped: int
    last_skip: SkippedTick | None


@dataclass(frozen=True, slots=True)
class SchedulePage:
    """Schedules by name. `next_cursor` is null on the last page."""

    schedules: list[ScheduleStatus]
    next_cursor: str | None
