"""The options of a schedule, and what callers see of one."""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Annotated, Any, TypedDict

from sluicegate.models.options import LABEL, UNCHECKED, Constraint, Option, declared, seconds
from sluicegate.models.tasks import Duration, GroupName, TaskId, TaskState

# An expression may name its own zone, so `Timing` checks the two together.
_TIMING = Constraint(UNCHECKED.check, {"type": "string"})


class TickOptions(TypedDict, total=False):
    """What `@service.schedule` takes by keyword, after its cron expression."""

    timezone: Annotated[str | tzinfo, Option(_TIMING, "The time zone of cron.", default="UTC")]
    every: Annotated[
        Duration | None,
        Option(seconds(0.01), "In place of cron, an interval in seconds, counted from 1970."),
    ]
    catch_up: Annotated[
        Duration | None,
        Option(
            seconds(1), "How many seconds late a tick may be. By default, until the next is due."
        ),
    ]
    group: Annotated[GroupName | None, Option(LABEL, "The group of every run.")]


class ScheduleOptions(TickOptions, total=False):
    """What `set_schedule` takes beside the work."""

    cron: Annotated[str | None, Option(_TIMING, 'An expression, such as "0 9 * * mon-fri".')]


SCHEDULE_OPTIONS = declared(ScheduleOptions)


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
