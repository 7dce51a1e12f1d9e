"""What the queries of schedules answer. Times are microseconds by the store's clock."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, json

from sluicegate.models.tasks import TaskDraft, TaskId, TaskState
from sluicegate.models.time import to_datetime
from sluicegate.store.commands import NewTask
from sluicegate.store.constants import SCHEDULE_KEY
from sluicegate.store.rows import Row


class StoredSchedule(Struct, frozen=True, gc=False):
    name: str
    version: str
    timing: str
    catch_up: int
    settled_at: int  # Every tick up to this time has been submitted or skipped.
    kind: str
    group: str | None
    is_named: int
    input: str
    begins_at: int  # Its times were defined then, so an earlier tick is not counted as skipped.
    ran: str  # A `TickHistory`, as JSON.

    @property
    def key(self) -> str:
        return SCHEDULE_KEY + self.name

    def task(self, task_id: TaskId) -> NewTask:
        draft = TaskDraft(self.kind, self.input, bool(self.is_named))
        return NewTask(task_id, draft, key=self.key, group=self.group)

    def id_of(self, tick: int) -> TaskId:
        return f"{self.name}@{to_datetime(tick).isoformat().replace('+00:00', 'Z')}"


class ScheduleRow(Struct, frozen=True, gc=False):
    """A schedule, and how it has fared."""

    schedule: StoredSchedule
    origin: Literal["set", "declared", "undeclared"]
    is_paused: int
    next_at: int | None  # It is unknown until a node has looked at the schedule.
    held_by: str | None
    last_at: int | None
    last_task: TaskId | None
    last_state: TaskState | None
    unfinished: TaskId | None  # This run has the schedule's key.
    skipped: int
    skipped_at: int | None
    skipped_for: str | None


class DueSchedules(Struct, frozen=True):
    now: int
    due: list[StoredSchedule]
    held: list[StoredSchedule]  # Their ticks have waited longest, and might now get through.
    are_held: int  # Some tick waits, even if it is not listed.
    due_at: int | None  # The next schedule falls due then.


def read_schedules(found: Iterable[Row]) -> list[ScheduleRow]:
    rows = (json.decode(document, type=ScheduleRow) for (document,) in found)
    return sorted(rows, key=lambda row: row.schedule.name)
